"""The primitives of NMS, which has no gradients."""

from typing import TYPE_CHECKING, Any

from regionops.core.primitive import Primitive, lazy_backends
from regionops.ops.nms import shapes
from regionops.ops.nms.shapes import (
    BOX_STEP,
    BatchedInputs,
    Inputs,
    NmsOptions,
    Outputs,
    PaddedInputs,
    SoftOptions,
    SoftOutputs,
)

if TYPE_CHECKING:
    from regionops.ops.nms import cpu, cuda, onnx, portable
else:
    cpu, cuda, onnx, portable = lazy_backends(__package__)

_OPTIONS = "float iou_threshold, int? max_output, float? score_threshold, int pixel_offset"

NMS = Primitive(
    schema=f"nms(Tensor boxes, Tensor scores, {_OPTIONS}, str backend) -> (Tensor, Tensor)",
    operator="nms",
    types=(NmsOptions, Inputs[Any], Outputs[Any]),
    infer=shapes.nms,
    cpu=lambda: cpu.forward.nms,
    cuda=lambda: cuda.forward.nms,
    portable=lambda: portable.nms,
    onnx=lambda: onnx.nms,
    row_step=BOX_STEP,
)
BATCHED_NMS = Primitive(
    schema=f"batched_nms(Tensor boxes, Tensor scores, Tensor idxs, {_OPTIONS}, str backend) -> (Tensor, Tensor)",
    operator="batched_nms",
    types=(NmsOptions, BatchedInputs[Any], Outputs[Any]),
    infer=shapes.nms,
    cpu=lambda: cpu.forward.batched_nms,
    cuda=lambda: cuda.forward.batched_nms,
    portable=lambda: portable.batched_nms,
    onnx=lambda: onnx.batched_nms,
    row_step=BOX_STEP,
    labels=("idxs",),
)
PADDED_NMS = Primitive(
    schema=f"padded_nms(Tensor boxes, Tensor scores, Tensor idxs, Tensor counts, {_OPTIONS}, str backend) -> (Tensor,"
    " Tensor)",
    operator="padded_nms",
    types=(NmsOptions, PaddedInputs[Any], Outputs[Any]),
    infer=shapes.padded_nms,
    cpu=lambda: cpu.forward.padded_nms,
    cuda=lambda: cuda.forward.padded_nms,
    portable=lambda: portable.padded_nms,
    onnx=lambda: onnx.padded_nms,
    labels=("idxs",),
)
SOFT_NMS = Primitive(
    schema=f"soft_nms(Tensor boxes, Tensor scores, {_OPTIONS}, str method, float sigma, str backend) -> (Tensor, "
    "Tensor, Tensor)",
    operator="soft_nms",
    types=(SoftOptions, Inputs[Any], SoftOutputs[Any]),
    infer=shapes.soft_nms,
    cpu=lambda: cpu.soft.soft_nms,
    cuda=lambda: cuda.soft.soft_nms,
    portable=lambda: portable.soft_nms,
)
