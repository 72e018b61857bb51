"""The primitives of RoI align and precise RoI pooling, and their gradients."""

from typing import TYPE_CHECKING, Any

from regionops.core.namespace import Array
from regionops.core.op import Context, Op
from regionops.core.primitive import Primitive, lazy_backends
from regionops.ops.common.pooling import OPTIONS_SCHEMA
from regionops.ops.roi_align import shapes
from regionops.ops.roi_align.shapes import (
    AlignOptions,
    BackwardInputs,
    BoxBackwardInputs,
    GradBoxes,
    GradInput,
    GradInputs,
    Inputs,
    Outputs,
    PreciseOptions,
    PyramidBackwardInputs,
    PyramidInputs,
    PyramidOptions,
    SingleMapOptions,
)

if TYPE_CHECKING:
    from regionops.ops.roi_align import cpu, cuda, onnx, portable
else:
    cpu, cuda, onnx, portable = lazy_backends(__package__)

_BackwardBoxes = Primitive[SingleMapOptions, BoxBackwardInputs[Any], GradBoxes[Any]]

_PYRAMID_OPTIONS = (
    "int pooled_height, int pooled_width, float[] spatial_scales, str layout, int sampling_ratio, bool aligned, "
    "float canonical_scale, int canonical_level, str backend"
)


def _single_map_op(
    name: str, options_type: type[SingleMapOptions], options_schema: str
) -> tuple[Op[SingleMapOptions, Inputs[Any], Outputs[Any]], _BackwardBoxes]:
    """`roi_align` and `prroi_pool` differ only in their options."""
    forward = Primitive(
        schema=f"{name}(Tensor input, Tensor boxes, {options_schema}, str backend) -> Tensor",
        operator=name,
        types=(options_type, Inputs[Any], Outputs[Any]),
        infer=shapes.forward,
        cpu=lambda: cpu.forward.forward,
        cuda=lambda: cuda.forward.forward,
        portable=lambda: portable.forward,
        onnx=lambda: onnx.forward,
    )
    backward_input = Primitive(
        schema=f"_{name}_map_gradient(Tensor gradient, Tensor boxes, {options_schema}, "
        "str backend, SymInt[] shape, bool channels_last) -> Tensor",
        operator=name,
        types=(options_type, BackwardInputs[Any], GradInput[Any]),
        infer=shapes.backward_input,
        cpu=lambda: cpu.backward_input.backward_input,
        cuda=lambda: cuda.backward_input.backward_input,
        portable=lambda: portable.backward_input,
    )
    backward_boxes = Primitive(
        schema=f"_{name}_box_gradient(Tensor gradient, Tensor input, Tensor boxes, {options_schema}, str backend) -> "
        "Tensor",
        operator=name,
        types=(options_type, BoxBackwardInputs[Any], GradBoxes[Any]),
        infer=shapes.backward_boxes,
        cpu=lambda: cpu.backward_boxes.backward_boxes,
        cuda=lambda: cuda.backward_boxes.backward_boxes,
        portable=lambda: portable.backward_boxes,
    )

    def differentiable(options: SingleMapOptions) -> Inputs[bool]:
        return Inputs(input=True, boxes=isinstance(options, PreciseOptions) or options.box_grad)

    def save(needs_grad: Inputs[bool], x: Inputs[Array], y: Outputs[Array]) -> tuple[Array, ...]:
        return x.input if needs_grad.boxes else None, x.boxes

    def backward(ctx: Context[SingleMapOptions, Inputs[Any]], grad_output: Array) -> Inputs[Array]:
        input, boxes = ctx.saved
        grad_input = grad_boxes = None
        if ctx.needs_grad.input:
            (grad_input,) = ctx.call(backward_input, ctx.options, BackwardInputs(grad_output, boxes, ctx.specs.input))
        if ctx.needs_grad.boxes:
            (grad_boxes,) = ctx.call(backward_boxes, ctx.options, BoxBackwardInputs(grad_output, input, boxes))
        return Inputs(grad_input, grad_boxes)

    return Op(forward, differentiable, save, backward), backward_boxes


ROI_ALIGN, _ = _single_map_op(
    "roi_align", AlignOptions, f"{OPTIONS_SCHEMA}, int sampling_ratio, bool aligned, bool box_grad"
)
PRROI_POOL, PRROI_POOL_BACKWARD_BOXES = _single_map_op("prroi_pool", PreciseOptions, OPTIONS_SCHEMA)

PYRAMID_FORWARD = Primitive(
    schema=f"multiscale_roi_align(Tensor[] inputs, Tensor boxes, {_PYRAMID_OPTIONS}) -> Tensor",
    operator="multiscale_roi_align",
    types=(PyramidOptions, PyramidInputs[Any], Outputs[Any]),
    infer=shapes.pyramid_forward,
    cpu=lambda: cpu.forward.forward,
    cuda=lambda: cuda.forward.forward,
    portable=lambda: portable.forward,
    onnx=lambda: onnx.forward,
)
PYRAMID_BACKWARD = Primitive(
    schema=f"_multiscale_roi_align_map_gradient(Tensor gradient, Tensor boxes, {_PYRAMID_OPTIONS}, SymInt[] shapes, "
    "bool[] channels_last) -> Tensor[]",
    operator="multiscale_roi_align",
    types=(PyramidOptions, PyramidBackwardInputs[Any], GradInputs[Any]),
    infer=shapes.pyramid_backward,
    cpu=lambda: cpu.backward_input.backward_input,
    cuda=lambda: cuda.backward_input.backward_input,
    portable=lambda: portable.pyramid_backward,
)


def _pyramid_differentiable(options: PyramidOptions) -> PyramidInputs[bool]:
    return PyramidInputs(inputs=(True,) * len(options.spatial_scales), boxes=False)


def _pyramid_save(needs_grad: PyramidInputs[bool], x: PyramidInputs[Array], y: Outputs[Array]) -> tuple[Array, ...]:
    return (x.boxes,)


def _pyramid_backward(ctx: Context[PyramidOptions, PyramidInputs[Any]], grad_output: Array) -> PyramidInputs[Array]:
    (boxes,) = ctx.saved
    grads = ctx.call(PYRAMID_BACKWARD, ctx.options, PyramidBackwardInputs(grad_output, boxes, ctx.specs.inputs))
    pairs = zip(grads.grad_inputs, ctx.needs_grad.inputs, strict=True)
    return PyramidInputs(inputs=tuple(grad if is_needed else None for grad, is_needed in pairs), boxes=None)


MULTISCALE_ROI_ALIGN = Op(PYRAMID_FORWARD, _pyramid_differentiable, _pyramid_save, _pyramid_backward)
