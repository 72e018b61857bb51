"""Registering kernels as `torch.ops.regionops.*`, for TorchScript, `torch.compile` and `torch.export`.

`torch.library.custom_op` would be shorter, but takes over a second at the first call and imports Triton.
"""

from collections.abc import Callable, Sequence
from typing import Any, get_type_hints

import torch
from torch import Tensor

from regionops.frameworks.contract import Kernel, Operator, Options
from regionops.frameworks.torch import autograd, execution
from regionops.frameworks.torch.namespace import DTYPE_NAMES
from regionops.runtime.spec import Spec

_library: Any = torch.library.Library("regionops", "DEF")


def register(operators: Sequence[Operator]) -> None:
    for operator in operators:
        _define(operator.forward, operator)
    for kernel in dict.fromkeys(kernel for operator in operators for kernel in operator.backward_kernels):
        _define(kernel, None)


def _schema(kernel: Kernel) -> str:
    """Exported models store this, so it may only ever gain arguments with defaults at its end."""
    arguments = [f"Tensor {name}" for name in kernel.arrays]
    arguments += [f"{kind.__name__} {name}" for name, kind in get_type_hints(kernel.options).items()]
    arguments += ["str backend", *(["SymInt[] shape", "bool channels_last"] if kernel.takes_like else [])]
    return f"{kernel.name}({', '.join(arguments)}) -> ({', '.join(['Tensor'] * kernel.result_count)})"


def _define(kernel: Kernel, operator: Operator | None) -> None:
    def differentiate(
        kernel: Kernel, options: Options, backend: str, tensors: Sequence[Tensor], like: Spec | None
    ) -> Sequence[Tensor]:
        if operator is None:
            return autograd.apply_backward(kernel, options, backend, tensors, like, _dispatch_below_autograd)
        return autograd.apply(operator, options, backend, tensors, _dispatch_below_autograd)

    _library.define(_schema(kernel), tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(kernel.name, _implementation(kernel, execution.execute), "CompositeExplicitAutograd")
    _library.impl(kernel.name, _implementation(kernel, differentiate), "Autograd")
    torch.library.register_fake(f"regionops::{kernel.name}", _implementation(kernel, _fake), lib=_library)


def _implementation(kernel: Kernel, execute: autograd.Execute) -> Callable[..., Any]:
    """`execute`, taking the flat arguments of the schema."""
    options_start = len(kernel.arrays)
    options_stop = options_start + len(get_type_hints(kernel.options))

    def call(*arguments: Any) -> Any:
        tensors, options = arguments[:options_start], kernel.options(*arguments[options_start:options_stop])
        backend, *outline = arguments[options_stop:]
        if backend not in ("auto", "kernel", "portable"):
            raise ValueError(f"{kernel.operator}: backend must be 'auto', 'kernel' or 'portable', got {backend!r}")
        like = Spec(tuple(outline[0]), DTYPE_NAMES[tensors[0].dtype], outline[1]) if outline else None
        results = execute(kernel, options, backend, tensors, like)
        return results[0] if kernel.result_count == 1 else tuple(results)

    return call


def _dispatch_below_autograd(
    kernel: Kernel, options: Options, backend: str, tensors: Sequence[Tensor], like: Spec | None
) -> Sequence[Tensor]:
    with torch._C._AutoDispatchBelowAutograd():
        return autograd.dispatch(kernel, options, backend, tensors, like)


def _fake(
    kernel: Kernel, options: Options, backend: str, tensors: Sequence[Tensor], like: Spec | None
) -> Sequence[Tensor]:
    specs = execution.result_specs(kernel, options, tensors, like)
    return [execution.allocate(spec, tensors[0].device) for spec in specs]
