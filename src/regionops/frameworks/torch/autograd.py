"""Attaching gradients.

First derivatives come from the backward kernels. All others, and everything under `torch.func`, are PyTorch's
own derivatives of the portable path.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from regionops.frameworks.contract import Kernel, Operator, Options
from regionops.frameworks.settings import fall_back
from regionops.frameworks.torch import execution, onnx
from regionops.frameworks.torch.namespace import NAMESPACE
from regionops.runtime.spec import Specs

Execute = Callable[[Kernel, Options, str, Sequence[Tensor], Specs], Sequence[Tensor]]
"""Computes a kernel's results and attaches no gradient."""


def dispatch(
    kernel: Kernel, options: Options, backend: str, tensors: Sequence[Tensor], like: Specs
) -> Sequence[Tensor]:
    """Call a kernel through the dispatcher, where tracers, modes and tensor subclasses see it."""
    if not torch.compiler.is_compiling() and torch._C._is_tracing() and onnx.is_exporting():
        raise NotImplementedError(f"{kernel.operator}: cannot be exported to ONNX with dynamo=False; use dynamo=True")
    outline: tuple[Any, ...] = (like[0].shape, like[0].channels_last) if like else ()
    if kernel.result_count is None:
        outline = [size for spec in like for size in spec.shape], [spec.channels_last for spec in like]
    kinds, fixed = len(kernel.per_level), len(tensors) - len(kernel.arrays)
    lists = [list(tensors[kind:fixed:kinds]) for kind in range(kinds)]
    results = getattr(torch.ops.regionops, kernel.name).default(*lists, *tensors[fixed:], *options, backend, *outline)
    return (results,) if kernel.result_count == 1 else tuple(results)


def apply(
    operator: Operator, options: Options, backend: str, tensors: Sequence[Tensor], execute: Execute
) -> Sequence[Tensor]:
    if needs_stock_operations(tensors):
        return apply_stock(operator, options, backend, tensors)
    if _records_gradient(tensors):
        pairs = zip(tensors, operator.differentiable(options), strict=True)
        tensors = [tensor.detach() if tensor.requires_grad and not varies else tensor for tensor, varies in pairs]
        if torch._C._any_requires_grad(*tensors):
            results: Sequence[Tensor] = _record_operation((operator, options, backend, execute), *tensors)
            return results
    return execute(operator.forward, options, backend, tensors, ())


def apply_backward(
    kernel: Kernel, options: Options, backend: str, tensors: Sequence[Tensor], like: Specs, execute: Execute
) -> Sequence[Tensor]:
    """Run a backward kernel, whose results may be differentiated in their turn."""
    if needs_stock_operations(tensors):
        return _run_stock(kernel, options, backend, tensors, like)
    if _records_gradient(tensors):
        results: Sequence[Tensor] = _Gradient.apply((kernel, options, backend, like, execute), *tensors)
        return results
    return execute(kernel, options, backend, tensors, like)


def evaluate(
    kernel: Kernel, options: Options, backend: str, tensors: Sequence[Tensor], execute: Execute
) -> Sequence[Tensor]:
    """Run a kernel for which all tensors are constants."""
    constants = [tensor.detach() for tensor in tensors]
    if not torch.compiler.is_compiling() and needs_stock_operations(constants):
        return _run_stock(kernel, options, backend, constants, ())
    return execute(kernel, options, backend, constants, ())


def needs_stock_operations(tensors: Sequence[Tensor]) -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is at work."""
    if torch._C._are_functorch_transforms_active():
        return True
    return forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(t).tangent is not None for t in tensors)


def apply_stock(operator: Operator, options: Options, backend: str, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    pairs = zip(tensors, operator.differentiable(options), strict=True)
    return _run_stock(
        operator.forward, options, backend, [each if varies else each.detach() for each, varies in pairs], ()
    )


def _run_stock(
    kernel: Kernel, options: Options, backend: str, tensors: Sequence[Tensor], like: Specs
) -> Sequence[Tensor]:
    execution.result_specs(kernel, options, tensors, like)
    fall_back(kernel.operator, backend, "torch.func and forward-mode derivatives need the portable path")
    return kernel.portable(options, NAMESPACE, *tensors, *like)


def _records_gradient(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)


class _Operation(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: tuple[Operator, Options, str, Execute], *tensors: Tensor) -> tuple[Tensor, ...]:
        operator, options, backend, execute = context.call = call
        results = execute(operator.training, options, backend, tensors, ())
        kept = operator.keep(context.needs_input_grad[1:], tensors, results)
        context.save_for_backward(*kept.values())
        context.names, context.specs = list(kept), tuple(map(execution.spec_of, tensors))
        context.set_materialize_grads(False)
        return tuple(results[: operator.forward.result_count])

    @staticmethod
    def backward(context: Any, gradient: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * len(context.needs_input_grad)
        operator, options, backend, _execute = context.call
        wanted, kept = context.needs_input_grad[1:], dict(zip(context.names, context.saved_tensors, strict=True))
        return None, *gradients(operator, options, backend, wanted, context.specs, gradient, kept)


def gradients(
    operator: Operator,
    options: Options,
    backend: str,
    wanted: Sequence[bool],
    specs: Specs,
    gradient: Tensor,
    kept: dict[str, Tensor],
) -> tuple[Tensor | None, ...]:
    """An operator's backward pass, whatever is tracing or differentiating it."""
    return operator.backward(partial(_run_backward, backend), options, wanted, specs, gradient, **kept)


def _run_backward(
    backend: str, kernel: Kernel, options: Options, *tensors: Tensor, like: Specs = ()
) -> Sequence[Tensor]:
    if execution.is_plain_eager(tensors):
        return apply_backward(kernel, options, backend, tensors, like, execution.execute)
    if needs_stock_operations(tensors):
        return _run_stock(kernel, options, backend, tensors, like)
    return dispatch(kernel, options, backend, tensors, like)


def recorder(function: Any) -> Any:
    """Its `apply`, less the 5 µs that PyTorch 2.11 first spends on `torch.func`, which never gets this far."""
    base: Any = super(torch.autograd.Function, function)
    return base.apply


_record_operation = recorder(_Operation)


class _Gradient(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, call: tuple[Kernel, Options, str, Specs, Execute], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        kernel, options, backend, like, execute = context.call = call
        context.save_for_backward(*tensors)
        return tuple(execute(kernel, options, backend, tensors, like))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        kernel, options, _, like, _ = context.call
        wanted, go_on = context.needs_input_grad[1:], torch.is_grad_enabled()
        with torch.enable_grad():
            # Through fresh views, so that no path from one of these tensors to another is counted.
            tensors = [tensor.view_as(tensor) for tensor in context.saved_tensors]
            results = kernel.portable(options, NAMESPACE, *tensors, *like)
        variables = [tensor for tensor, asked in zip(tensors, wanted, strict=True) if asked]
        pairs = [pair for pair in zip(results, gradients, strict=True) if pair[0].requires_grad]
        if not pairs:
            return (None,) * len(context.needs_input_grad)
        results, gradients = zip(*pairs, strict=True)
        found = iter(torch.autograd.grad(results, variables, gradients, create_graph=go_on, allow_unused=True))
        return None, *(next(found) if asked else None for asked in wanted)
