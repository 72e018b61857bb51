"""Registering kernels as `torch.ops.regionops.*`, for TorchScript, `torch.compile` and `torch.export`.

`torch.library.custom_op` would be shorter, but takes over a second at the first call and imports Triton.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any, get_type_hints

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from regionops.frameworks.contract import Kernel, Operator, Options
from regionops.frameworks.torch import autograd, execution, onnx
from regionops.frameworks.torch.namespace import DTYPE_NAMES
from regionops.runtime.loading import ctrl_c_deferred
from regionops.runtime.spec import Spec, Specs

_libraries: dict[str, torch.library.Library] = {}
"""By the name of the operator that each has registered. An operator lasts as long as its library does."""

_SCHEMA_TYPES: dict[object, str] = {
    int: "int",
    float: "float",
    bool: "bool",
    str: "str",
    int | None: "int?",
    float | None: "float?",
    tuple[float, ...]: "float[]",
}


def register(operators: Sequence[Operator | Kernel]) -> None:
    """A bare kernel is an operator for which all tensors are constants.

    Python runs an import again after Ctrl-C has stopped it, so this finishes its work, and then may be called again.
    """
    with ctrl_c_deferred():
        for operator in operators:
            if isinstance(operator, Kernel):
                _define(operator, _as_constant)
                continue
            _define(operator.forward, partial(_as_forward, operator))
            for kernel in operator.backward_kernels:
                _define(kernel, partial(autograd.apply_backward, execute=_dispatch_below_autograd))


def _schema(kernel: Kernel) -> str:
    """Exported models store this, so it may only ever gain arguments with defaults at its end."""
    arguments = [f"Tensor[] {name}" for name in kernel.per_level] + [f"Tensor {name}" for name in kernel.arrays]
    arguments += [f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in get_type_hints(kernel.options).items()]
    if kernel.result_count is None:
        return f"{kernel.name}({', '.join(arguments)}, str backend, SymInt[] shapes, bool[] channels_last) -> Tensor[]"
    arguments += ["str backend", *(["SymInt[] shape", "bool channels_last"] if kernel.takes_like else [])]
    return f"{kernel.name}({', '.join(arguments)}) -> ({', '.join(['Tensor'] * kernel.result_count)})"


def _define(kernel: Kernel, differentiate: autograd.Execute) -> None:
    if kernel.name in _libraries:
        return
    library = _libraries[kernel.name] = torch.library.Library("regionops", "FRAGMENT")
    library.define(_schema(kernel), tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(kernel.name, _implementation(kernel, execution.execute), "CompositeExplicitAutograd")
    library.impl(kernel.name, _implementation(kernel, differentiate), "Autograd")
    torch.library.register_fake(f"regionops::{kernel.name}", _implementation(kernel, _fake), lib=library)
    torch.library.register_vmap(f"regionops::{kernel.name}", partial(_member_by_member, kernel), lib=library)
    onnx.register(kernel, _implementation(kernel, onnx.expand), library)


def _implementation(kernel: Kernel, execute: autograd.Execute) -> Callable[..., Any]:
    """`execute`, taking the flat arguments of the schema."""
    lists_stop = len(kernel.per_level)
    options_start = lists_stop + len(kernel.arrays)
    options_stop = options_start + len(get_type_hints(kernel.options))

    def call(*arguments: Any) -> Any:
        lists, fields = arguments[:lists_stop], arguments[options_start:options_stop]
        if len({len(levels) for levels in lists}) > 1 or not all(map(len, lists)):
            raise ValueError(f"{kernel.operator}: {', '.join(kernel.per_level)} must have a tensor for each level")
        tensors = [*chain.from_iterable(zip(*lists, strict=True)), *arguments[lists_stop:options_start]]
        options = kernel.options(*[tuple(field) if isinstance(field, list) else field for field in fields])
        backend, *outline = arguments[options_stop:]
        if backend not in ("auto", "kernel", "portable"):
            raise ValueError(f"{kernel.operator}: backend must be 'auto', 'kernel' or 'portable', got {backend!r}")
        like = _specs(kernel, DTYPE_NAMES[tensors[0].dtype], *outline) if outline else ()
        results = execute(kernel, options, backend, tensors, like)
        if kernel.result_count is None:
            return list(results)
        return results[0] if kernel.result_count == 1 else tuple(results)

    return call


def _specs(kernel: Kernel, dtype: str, sizes: Sequence[int], channels_last: Any) -> Specs:
    """A pyramid's shapes come one after the other."""
    if kernel.result_count is not None:
        return (Spec(tuple(sizes), dtype, channels_last),)
    return tuple(Spec(tuple(sizes[4 * level : 4 * level + 4]), dtype, flag) for level, flag in enumerate(channels_last))


def _as_forward(
    operator: Operator, kernel: Kernel, options: Options, backend: str, tensors: Sequence[Tensor], like: Specs
) -> Sequence[Tensor]:
    return autograd.apply(operator, options, backend, tensors, _dispatch_below_autograd)


def _as_constant(
    kernel: Kernel, options: Options, backend: str, tensors: Sequence[Tensor], like: Specs
) -> Sequence[Tensor]:
    return autograd.evaluate(kernel, options, backend, tensors, _dispatch_below_autograd)


def _dispatch_below_autograd(
    kernel: Kernel, options: Options, backend: str, tensors: Sequence[Tensor], like: Specs
) -> Sequence[Tensor]:
    with torch._C._AutoDispatchBelowAutograd():
        return autograd.dispatch(kernel, options, backend, tensors, like)


def _member_by_member(kernel: Kernel, batch: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Any, int]:
    """The rule for `vmap`. PyTorch's own fallback does the same, but warns and cannot take a pyramid."""

    def member(argument: Any, axis: Any, number: int) -> Any:
        if isinstance(axis, list):
            return [member(*pair, number) for pair in zip(argument, axis, strict=True)]
        return argument if axis is None else argument.select(axis, number)

    operator = getattr(torch.ops.regionops, kernel.name).default
    results = [operator(*member(arguments, list(axes), number)) for number in range(batch.batch_size)]
    return tree_map(lambda *members: torch.stack(members), *results), 0


def _fake(kernel: Kernel, options: Options, backend: str, tensors: Sequence[Tensor], like: Specs) -> Sequence[Tensor]:
    specs = execution.result_specs(kernel, options, tensors, like)
    return [execution.allocate(spec, tensors[0].device) for spec in specs]
