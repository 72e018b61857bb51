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

from regionops.core.op import AnyOp
from regionops.core.primitive import AnyPrimitive
from regionops.frameworks.settings import fall_back
from regionops.frameworks.torch import execution, flops
from regionops.frameworks.torch.namespace import NAMESPACE
from regionops.frameworks.torch.versions import ONNX_UNAVAILABLE_REASON, any_requires_grad, is_in_onnx_export
from regionops.runtime.spec import Specs

Execute = Callable[[AnyPrimitive, Any, str, Sequence[Tensor], Specs], Sequence[Tensor]]
"""Computes a kernel's outputs and attaches no gradient."""


def is_in_torchscript_onnx_export() -> bool:
    """Whether `torch.onnx.export(..., dynamo=False)` is tracing. Only that exporter calls a function's `symbolic`."""
    return not torch.compiler.is_compiling() and torch._C._is_tracing() and is_in_onnx_export()


def dispatch(
    primitive: AnyPrimitive, options: Any, backend: str, tensors: Sequence[Tensor], specs: Specs
) -> Sequence[Tensor]:
    """Call a primitive through the dispatcher, where tracers, modes and tensor subclasses see it."""
    if is_in_torchscript_onnx_export():
        advice = f"use dynamo=True; {ONNX_UNAVAILABLE_REASON}" if ONNX_UNAVAILABLE_REASON else "use dynamo=True"
        raise NotImplementedError(f"{primitive.operator}: cannot be exported to ONNX with dynamo=False; {advice}")
    if primitive.flops is not None and not torch.compiler.is_compiling():
        flops.register_with_running_counters(primitive)
    arrays = primitive.inputs.group([*tensors, *specs])
    layout: tuple[Any, ...] = ()
    if primitive.inputs.ends_in_specs:
        arrays = arrays[:-1]
        sizes, formats = [size for spec in specs for size in spec.shape], [spec.channels_last for spec in specs]
        layout = sizes, formats if primitive.inputs.is_list[-1] else formats[0]
    outputs = getattr(torch.ops.regionops, primitive.name).default(*arrays, *options, backend, *layout)
    return tuple(outputs) if isinstance(outputs, (list, tuple)) else (outputs,)


def apply(op: AnyOp, options: Any, backend: str, tensors: Sequence[Tensor], execute: Execute) -> Sequence[Tensor]:
    if needs_stock_operations(tensors):
        return apply_stock(op, options, backend, tensors)
    if _records_gradient(tensors):
        pairs = zip(tensors, op.is_differentiable(options), strict=True)
        tensors = [tensor.detach() if tensor.requires_grad and not varies else tensor for tensor, varies in pairs]
        if any_requires_grad(*tensors):
            outputs: Sequence[Tensor] = _record_operation((op, options, backend, execute), *tensors)
            return outputs
    return execute(op.forward, options, backend, tensors, ())


def apply_backward(
    primitive: AnyPrimitive, options: Any, backend: str, tensors: Sequence[Tensor], specs: Specs, execute: Execute
) -> Sequence[Tensor]:
    """Run a backward primitive, whose outputs may be differentiated in their turn."""
    if needs_stock_operations(tensors):
        return _run_stock(primitive, options, backend, tensors, specs)
    if _records_gradient(tensors):
        outputs: Sequence[Tensor] = _Gradient.apply((primitive, options, backend, specs, execute), *tensors)
        return outputs
    return execute(primitive, options, backend, tensors, specs)


def evaluate(
    primitive: AnyPrimitive, options: Any, backend: str, tensors: Sequence[Tensor], execute: Execute
) -> Sequence[Tensor]:
    """Run a primitive for which all tensors are constants."""
    constants = [tensor.detach() for tensor in tensors]
    if not torch.compiler.is_compiling() and needs_stock_operations(constants):
        return _run_stock(primitive, options, backend, constants, ())
    return execute(primitive, options, backend, constants, ())


def needs_stock_operations(tensors: Sequence[Tensor]) -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is at work."""
    if torch._C._are_functorch_transforms_active():
        return True
    return forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(t).tangent is not None for t in tensors)


def apply_stock(op: AnyOp, options: Any, backend: str, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    pairs = zip(tensors, op.is_differentiable(options), strict=True)
    return _run_stock(op.forward, options, backend, [each if varies else each.detach() for each, varies in pairs], ())


def _run_stock(
    primitive: AnyPrimitive, options: Any, backend: str, tensors: Sequence[Tensor], specs: Specs
) -> Sequence[Tensor]:
    execution.output_specs(primitive, options, tensors, specs)
    fall_back(primitive.operator, backend, "torch.func and forward-mode derivatives need the portable path")
    return primitive.run_portable(options, NAMESPACE, tensors, specs)


def _records_gradient(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any_requires_grad(*tensors)


class _Operation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[AnyOp, Any, str, Execute], *tensors: Tensor) -> tuple[Tensor, ...]:
        op, options, backend, execute = ctx.call = call
        outputs = execute(op.training_forward, options, backend, tensors, ())
        ctx.save_for_backward(*op.saved_arrays(ctx.needs_input_grad[1:], tensors, outputs))
        ctx.specs = tuple(map(execution.spec_of, tensors))
        ctx.set_materialize_grads(False)
        return tuple(outputs[: op.output_count])

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if grad_output is None:
            return (None,) * len(ctx.needs_input_grad)
        op, options, backend, _execute = ctx.call
        run, needs_grad = partial(run_backward, backend), ctx.needs_input_grad[1:]
        return None, *op.gradients(run, options, needs_grad, ctx.specs, ctx.saved_tensors, grad_output)


def run_backward(
    backend: str, primitive: AnyPrimitive, options: Any, tensors: Sequence[Tensor], specs: Specs
) -> Sequence[Tensor]:
    """Run a backward primitive, whatever is tracing or differentiating it."""
    if execution.is_plain_eager(tensors):
        return apply_backward(primitive, options, backend, tensors, specs, execution.execute)
    if needs_stock_operations(tensors):
        return _run_stock(primitive, options, backend, tensors, specs)
    return dispatch(primitive, options, backend, tensors, specs)


def recorder(function: Any) -> Any:
    """Its `apply`, less the 5 µs that PyTorch 2.11 first spends on `torch.func`, which never gets this far."""
    base: Any = super(torch.autograd.Function, function)
    return base.apply


_record_operation = recorder(_Operation)


class _Gradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[AnyPrimitive, Any, str, Specs, Execute], *tensors: Tensor) -> tuple[Tensor, ...]:
        primitive, options, backend, specs, execute = ctx.call = call
        ctx.save_for_backward(*tensors)
        return tuple(execute(primitive, options, backend, tensors, specs))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        primitive, options, _, specs, _ = ctx.call
        needs_grad, go_on = ctx.needs_input_grad[1:], torch.is_grad_enabled()
        with torch.enable_grad():
            # Through fresh views, so that no path from one of these tensors to another is counted.
            tensors = [tensor.view_as(tensor) for tensor in ctx.saved_tensors]
            outputs = primitive.run_portable(options, NAMESPACE, tensors, specs)
        variables = [tensor for tensor, asked in zip(tensors, needs_grad, strict=True) if asked]
        pairs = [pair for pair in zip(outputs, gradients, strict=True) if pair[0].requires_grad]
        if not pairs:
            return (None,) * len(ctx.needs_input_grad)
        outputs, gradients = zip(*pairs, strict=True)
        found = iter(torch.autograd.grad(outputs, variables, gradients, create_graph=go_on, allow_unused=True))
        return None, *(next(found) if asked else None for asked in needs_grad)
