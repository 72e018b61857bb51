"""The primitives of `roi_pool`, and its gradient."""

from typing import TYPE_CHECKING, Any

from regionops.core.namespace import Array
from regionops.core.op import Context, Op
from regionops.core.primitive import Primitive, lazy_backends
from regionops.ops.common.pooling import OPTIONS_SCHEMA
from regionops.ops.roi_pool import shapes
from regionops.ops.roi_pool.shapes import BackwardInputs, Grads, Inputs, Outputs, OutputsWithArgmax, PoolOptions

if TYPE_CHECKING:
    from regionops.ops.roi_pool import cpu, cuda, onnx, portable
else:
    cpu, cuda, onnx, portable = lazy_backends(__package__)

FORWARD = Primitive(
    schema=f"roi_pool(Tensor input, Tensor boxes, {OPTIONS_SCHEMA}, str backend) -> Tensor",
    operator="roi_pool",
    types=(PoolOptions, Inputs[Any], Outputs[Any]),
    infer=shapes.forward,
    cpu=lambda: cpu.forward.forward,
    cuda=lambda: cuda.forward.forward,
    portable=lambda: portable.forward,
    onnx=lambda: onnx.forward,
)
FORWARD_WITH_ARGMAX = Primitive(
    schema=f"roi_pool_with_winners(Tensor input, Tensor boxes, {OPTIONS_SCHEMA}, str backend) -> (Tensor, Tensor)",
    operator="roi_pool",
    types=(PoolOptions, Inputs[Any], OutputsWithArgmax[Any]),
    infer=shapes.forward_with_argmax,
    cpu=lambda: cpu.forward.forward_with_argmax,
    cuda=lambda: cuda.forward.forward_with_argmax,
    portable=lambda: portable.forward_with_argmax,
    onnx=lambda: onnx.forward_with_argmax,
)
BACKWARD = Primitive(
    schema=f"_roi_pool_map_gradient(Tensor gradient, Tensor boxes, Tensor winners, {OPTIONS_SCHEMA}, str backend, "
    "SymInt[] shape, bool channels_last) -> Tensor",
    operator="roi_pool",
    types=(PoolOptions, BackwardInputs[Any], Grads[Any]),
    infer=shapes.backward,
    cpu=lambda: cpu.backward.backward,
    cuda=lambda: cuda.backward.backward,
    portable=lambda: portable.backward,
)


def _save(needs_grad: Inputs[bool], x: Inputs[Array], y: OutputsWithArgmax[Array]) -> tuple[Array, ...]:
    return x.boxes, y.argmax


def _backward(ctx: Context[PoolOptions, Inputs[Any]], grad_output: Array) -> Inputs[Array]:
    boxes, argmax = ctx.saved
    grads = ctx.call(BACKWARD, ctx.options, BackwardInputs(grad_output, boxes, argmax, ctx.specs.input))
    return Inputs(input=grads.grad_input, boxes=None)


def _differentiable(options: PoolOptions) -> Inputs[bool]:
    return Inputs(input=True, boxes=False)


ROI_POOL = Op(FORWARD, _differentiable, _save, _backward, training=FORWARD_WITH_ARGMAX)
ROI_POOL_WITH_ARGMAX = Op(FORWARD_WITH_ARGMAX, _differentiable, _save, _backward)
