"""The primitives of position-sensitive pooling, and their gradients."""

from typing import TYPE_CHECKING, Any

from regionops.core.namespace import Array
from regionops.core.op import Context, Op
from regionops.core.primitive import Primitive, lazy_backends
from regionops.ops.common.pooling import OPTIONS_SCHEMA
from regionops.ops.ps_roi_pool import shapes
from regionops.ops.ps_roi_pool.shapes import (
    AlignOptions,
    AnyOptions,
    BackwardInputs,
    DeformAlignOptions,
    DeformBackwardInputs,
    DeformInputs,
    DeformOptions,
    GradInput,
    GradOffset,
    Inputs,
    MXNetOptions,
    OffsetBackwardInputs,
    OffsetOptions,
    Outputs,
    PoolOptions,
)

if TYPE_CHECKING:
    from regionops.ops.ps_roi_pool import cpu, cuda, onnx, portable
else:
    cpu, cuda, onnx, portable = lazy_backends(__package__)

_DEFORM_OPTIONS = f"{OPTIONS_SCHEMA}, int group_height, int group_width, int sample_per_part, float trans_std"


def _op_without_offset(
    name: str, operator: str, options_type: type[AnyOptions], options_schema: str
) -> Op[AnyOptions, Inputs[Any], Outputs[Any]]:
    forward = Primitive(
        schema=f"{name}(Tensor input, Tensor boxes, {options_schema}, str backend) -> Tensor",
        operator=operator,
        types=(options_type, Inputs[Any], Outputs[Any]),
        infer=shapes.forward,
        cpu=lambda: cpu.forward.forward,
        cuda=lambda: cuda.forward.forward,
        portable=lambda: portable.forward,
        onnx=lambda: onnx.forward,
    )
    backward_input = Primitive(
        schema=f"_{name.lstrip('_')}_map_gradient(Tensor gradient, Tensor boxes, {options_schema}, "
        "str backend, SymInt[] shape, bool channels_last) -> Tensor",
        operator=operator,
        types=(options_type, BackwardInputs[Any], GradInput[Any]),
        infer=shapes.backward_input,
        cpu=lambda: cpu.backward_input.backward_input,
        cuda=lambda: cuda.backward_input.backward_input,
        portable=lambda: portable.backward_input,
    )

    def save(needs_grad: Inputs[bool], x: Inputs[Array], y: Outputs[Array]) -> tuple[Array, ...]:
        return (x.boxes,)

    def backward(ctx: Context[AnyOptions, Inputs[Any]], grad_output: Array) -> Inputs[Array]:
        (boxes,) = ctx.saved
        (grad_input,) = ctx.call(backward_input, ctx.options, BackwardInputs(grad_output, boxes, ctx.specs.input))
        return Inputs(grad_input, boxes=None)

    return Op(forward, lambda options: Inputs(input=True, boxes=False), save, backward)


PS_ROI_POOL = _op_without_offset("ps_roi_pool", "ps_roi_pool", PoolOptions, OPTIONS_SCHEMA)
PS_ROI_ALIGN = _op_without_offset("ps_roi_align", "ps_roi_align", AlignOptions, f"{OPTIONS_SCHEMA}, int sampling_ratio")
MXNET_PS_ROI_POOL = _op_without_offset(
    "_mxnet_ps_roi_pool", "PSROIPooling", MXNetOptions, f"{OPTIONS_SCHEMA}, int group_size"
)


def _op_with_offset(
    name: str, operator: str, options_type: type[OffsetOptions], options_schema: str
) -> Op[OffsetOptions, DeformInputs[Any], Outputs[Any]]:
    arguments, private = f"Tensor boxes, Tensor offset, {options_schema}, str backend", f"_{name.lstrip('_')}"
    forward = Primitive(
        schema=f"{name}(Tensor input, {arguments}) -> Tensor",
        operator=operator,
        types=(options_type, DeformInputs[Any], Outputs[Any]),
        infer=shapes.forward,
        cpu=lambda: cpu.forward.forward,
        cuda=lambda: cuda.forward.forward,
        portable=lambda: portable.forward,
    )
    backward_input = Primitive(
        schema=f"{private}_map_gradient(Tensor gradient, {arguments}, SymInt[] shape, bool channels_last) -> Tensor",
        operator=operator,
        types=(options_type, DeformBackwardInputs[Any], GradInput[Any]),
        infer=shapes.backward_input,
        cpu=lambda: cpu.backward_input.backward_input,
        cuda=lambda: cuda.backward_input.backward_input,
        portable=lambda: portable.backward_input,
    )
    backward_offset = Primitive(
        schema=f"{private}_offset_gradient(Tensor gradient, Tensor input, {arguments}) -> Tensor",
        operator=operator,
        types=(options_type, OffsetBackwardInputs[Any], GradOffset[Any]),
        infer=shapes.backward_offset,
        cpu=lambda: cpu.backward_offset.backward_offset,
        cuda=lambda: cuda.backward_offset.backward_offset,
        portable=lambda: portable.backward_offset,
    )

    def save(needs_grad: DeformInputs[bool], x: DeformInputs[Array], y: Outputs[Array]) -> tuple[Array, ...]:
        return x.input if needs_grad.offset else None, x.boxes, x.offset

    def backward(ctx: Context[OffsetOptions, DeformInputs[Any]], grad_output: Array) -> DeformInputs[Array]:
        input, boxes, offset = ctx.saved
        grad_input = grad_offset = None
        if ctx.needs_grad.input:
            inputs = DeformBackwardInputs(grad_output, boxes, offset, ctx.specs.input)
            (grad_input,) = ctx.call(backward_input, ctx.options, inputs)
        if ctx.needs_grad.offset:
            offset_inputs = OffsetBackwardInputs(grad_output, input, boxes, offset)
            (grad_offset,) = ctx.call(backward_offset, ctx.options, offset_inputs)
        return DeformInputs(grad_input, None, grad_offset)

    return Op(forward, lambda options: DeformInputs(True, False, True), save, backward)


DEFORM_PS_ROI_POOL = _op_with_offset("deform_ps_roi_pool", "deform_ps_roi_pool", DeformOptions, _DEFORM_OPTIONS)
MMCV_DEFORM_ROI_POOL = _op_with_offset(
    "_mmcv_deform_roi_pool",
    "deform_roi_pool",
    DeformAlignOptions,
    f"{OPTIONS_SCHEMA}, int sampling_ratio, float trans_std",
)
