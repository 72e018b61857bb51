"""The primitives of `box_iou` and `box_iou_rotated`, and their gradients."""

from typing import TYPE_CHECKING, Any

from regionops.core.namespace import Array
from regionops.core.op import Context, Op
from regionops.core.primitive import AnyPrimitive, Primitive, lazy_backends
from regionops.ops.box_iou import shapes
from regionops.ops.box_iou.shapes import (
    BackwardInputs,
    Grads,
    Inputs,
    Outputs,
    RotatedBackwardOptions,
    RotatedOptions,
    UprightBackwardOptions,
    UprightOptions,
)
from regionops.ops.common.rotated import ANGLE_SCHEMA

if TYPE_CHECKING:
    from regionops.ops.box_iou import cpu, cuda, portable
else:
    cpu, cuda, _, portable = lazy_backends(__package__)

_UPRIGHT = "Tensor boxes1, Tensor boxes2, str mode, bool aligned, int pixel_offset"
_ROTATED = f"Tensor boxes1, Tensor boxes2, str mode, bool aligned, {ANGLE_SCHEMA}"

FORWARD = Primitive(
    schema=f"box_iou({_UPRIGHT}, str backend) -> Tensor",
    operator="box_iou",
    types=(UprightOptions, Inputs[Any], Outputs[Any]),
    infer=shapes.forward,
    cpu=lambda: cpu.forward.forward,
    cuda=lambda: cuda.forward.forward,
    portable=lambda: portable.upright.forward,
    onnx=lambda: portable.upright.forward,
)
BACKWARD = Primitive(
    schema=f"_box_iou_backward(Tensor grad_output, {_UPRIGHT}, bool of_boxes2, str backend) -> Tensor",
    operator="box_iou",
    types=(UprightBackwardOptions, BackwardInputs[Any], Grads[Any]),
    infer=shapes.backward,
    cpu=lambda: cpu.backward.backward,
    cuda=lambda: cuda.backward.backward,
    portable=lambda: portable.upright.backward,
)
ROTATED_FORWARD = Primitive(
    schema=f"box_iou_rotated({_ROTATED}, str backend) -> Tensor",
    operator="box_iou_rotated",
    types=(RotatedOptions, Inputs[Any], Outputs[Any]),
    infer=shapes.forward,
    cpu=lambda: cpu.forward_rotated.forward,
    cuda=lambda: cuda.forward_rotated.forward,
    portable=lambda: portable.rotated.forward,
    onnx=lambda: portable.rotated.forward,
)
ROTATED_BACKWARD = Primitive(
    schema=f"_box_iou_rotated_backward(Tensor grad_output, {_ROTATED}, bool of_boxes2, str backend) -> Tensor",
    operator="box_iou_rotated",
    types=(RotatedBackwardOptions, BackwardInputs[Any], Grads[Any]),
    infer=shapes.backward,
    cpu=lambda: cpu.backward_rotated.backward,
    cuda=lambda: cuda.backward_rotated.backward,
    portable=lambda: portable.rotated.backward,
)


def _op(forward: AnyPrimitive, backward: AnyPrimitive) -> Op[Any, Inputs[Any], Outputs[Any]]:
    def gradients(ctx: Context[Any, Inputs[Any]], grad_output: Array) -> Inputs[Array]:
        def gradient(of_boxes2: bool) -> Array:
            options = backward.types[0](*ctx.options, of_boxes2)
            return ctx.call(backward, options, BackwardInputs(grad_output, *ctx.saved)).grad_boxes

        needs = ctx.needs_grad
        return Inputs(gradient(False) if needs.boxes1 else None, gradient(True) if needs.boxes2 else None)

    return Op(forward, lambda options: Inputs(True, True), lambda needs_grad, x, y: (x.boxes1, x.boxes2), gradients)


BOX_IOU = _op(FORWARD, BACKWARD)
BOX_IOU_ROTATED = _op(ROTATED_FORWARD, ROTATED_BACKWARD)
