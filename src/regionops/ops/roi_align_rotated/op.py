"""The primitives of `roi_align_rotated`, and its gradient."""

from typing import TYPE_CHECKING, Any

from regionops.core.namespace import Array
from regionops.core.op import Context, Op
from regionops.core.primitive import Primitive, lazy_backends
from regionops.ops.common.pooling import OPTIONS_SCHEMA
from regionops.ops.common.rotated import ANGLE_SCHEMA
from regionops.ops.roi_align_rotated import shapes
from regionops.ops.roi_align_rotated.shapes import (
    NAME,
    BackwardInputs,
    Grads,
    Inputs,
    MaxBackwardInputs,
    MaxOutputs,
    Options,
    Outputs,
)

if TYPE_CHECKING:
    from regionops.ops.roi_align_rotated import cpu, cuda, onnx, portable
else:
    cpu, cuda, onnx, portable = lazy_backends(__package__)

_OPTIONS = f"{OPTIONS_SCHEMA}, int sampling_ratio, bool aligned, {ANGLE_SCHEMA}, str backend"
_INPUT_SPEC = "SymInt[] shape, bool channels_last"

FORWARD = Primitive(
    schema=f"roi_align_rotated(Tensor input, Tensor boxes, {_OPTIONS}) -> Tensor",
    operator=NAME,
    types=(Options, Inputs[Any], Outputs[Any]),
    infer=shapes.forward,
    cpu=lambda: cpu.forward.forward,
    cuda=lambda: cuda.forward.forward,
    portable=lambda: portable.mean.forward,
    onnx=lambda: onnx.forward,
)
BACKWARD = Primitive(
    schema=f"_roi_align_rotated_backward(Tensor grad_output, Tensor boxes, {_OPTIONS}, {_INPUT_SPEC}) -> Tensor",
    operator=NAME,
    types=(Options, BackwardInputs[Any], Grads[Any]),
    infer=shapes.backward,
    cpu=lambda: cpu.backward.backward,
    cuda=lambda: cuda.backward.backward,
    portable=lambda: portable.mean.backward,
)

# mmcv's own autograd function calls these two, so they have no `Op`.
MAX_FORWARD = Primitive(
    schema=f"_mmcv_max_roi_align(Tensor input, Tensor boxes, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    operator="roi_align",
    types=(Options, Inputs[Any], MaxOutputs[Any]),
    infer=shapes.max_forward,
    cpu=lambda: cpu.maximum.forward,
    cuda=lambda: cuda.forward.max_forward,
    portable=lambda: portable.maximum.forward,
)
MAX_BACKWARD = Primitive(
    schema="_mmcv_max_roi_align_backward(Tensor grad_output, Tensor boxes, Tensor argmax_y, Tensor argmax_x, "
    f"{_OPTIONS}, {_INPUT_SPEC}) -> Tensor",
    operator="roi_align",
    types=(Options, MaxBackwardInputs[Any], Grads[Any]),
    infer=shapes.max_backward,
    cpu=lambda: cpu.maximum.backward,
    cuda=lambda: cuda.backward.backward,
    portable=lambda: portable.maximum.backward,
)


def _differentiable(options: Options) -> Inputs[bool]:
    return Inputs(input=True, boxes=False)


def _save(needs_grad: Inputs[bool], x: Inputs[Array], y: Outputs[Array]) -> tuple[Array, ...]:
    return (x.boxes,)


def _backward(ctx: Context[Options, Inputs[Any]], grad_output: Array) -> Inputs[Array]:
    grads = ctx.call(BACKWARD, ctx.options, BackwardInputs(grad_output, ctx.saved[0], ctx.specs.input))
    return Inputs(input=grads.grad_input, boxes=None)


ROI_ALIGN_ROTATED = Op(FORWARD, _differentiable, _save, _backward)
