"""The primitives of NMS, which has no gradients."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from regionops.core.primitive import Primitive, lazy_backends
from regionops.ops.common.rotated import ANGLE_SCHEMA
from regionops.ops.nms import shapes
from regionops.ops.nms.shapes import (
    BOX_STEP,
    BatchedInputs,
    GreedyOptions,
    Inputs,
    NmsOptions,
    Outputs,
    PaddedInputs,
    RotatedOptions,
    SoftOptions,
    SoftOutputs,
)

if TYPE_CHECKING:
    from regionops.ops.nms import cpu, cuda, onnx, portable
else:
    cpu, cuda, onnx, portable = lazy_backends(__package__)

_THRESHOLDS = "float iou_threshold, int? max_output, float? score_threshold"
_OPTIONS = f"{_THRESHOLDS}, int pixel_offset"


class Greedy(NamedTuple):
    """The three forms of NMS for one kind of box."""

    plain: Primitive[GreedyOptions, Inputs[Any], Outputs[Any]]
    batched: Primitive[GreedyOptions, BatchedInputs[Any], Outputs[Any]]
    padded: Primitive[GreedyOptions, PaddedInputs[Any], Outputs[Any]]


def _greedy(name: str, options_type: type[GreedyOptions], options_schema: str) -> Greedy:
    """Upright and rotated boxes share every backend's functions, which tell them apart by the options' type."""
    rest, has_onnx = f"{options_schema}, str backend) -> (Tensor, Tensor)", options_type is NmsOptions
    plain = Primitive(
        schema=f"{name}(Tensor boxes, Tensor scores, {rest}",
        operator=name,
        types=(options_type, Inputs[Any], Outputs[Any]),
        infer=shapes.nms,
        cpu=lambda: cpu.forward.nms,
        cuda=lambda: cuda.forward.nms,
        portable=lambda: portable.nms,
        onnx=(lambda: onnx.nms) if has_onnx else None,
        row_step=BOX_STEP,
    )
    batched = Primitive(
        schema=f"batched_{name}(Tensor boxes, Tensor scores, Tensor idxs, {rest}",
        operator=f"batched_{name}",
        types=(options_type, BatchedInputs[Any], Outputs[Any]),
        infer=shapes.nms,
        cpu=lambda: cpu.forward.batched_nms,
        cuda=lambda: cuda.forward.batched_nms,
        portable=lambda: portable.batched_nms,
        onnx=(lambda: onnx.batched_nms) if has_onnx else None,
        row_step=BOX_STEP,
        labels=("idxs",),
    )
    padded = Primitive(
        schema=f"padded_{name}(Tensor boxes, Tensor scores, Tensor idxs, Tensor counts, {rest}",
        operator=f"padded_{name}",
        types=(options_type, PaddedInputs[Any], Outputs[Any]),
        infer=shapes.padded_nms,
        cpu=lambda: cpu.forward.padded_nms,
        cuda=lambda: cuda.forward.padded_nms,
        portable=lambda: portable.padded_nms,
        onnx=(lambda: onnx.padded_nms) if has_onnx else None,
        labels=("idxs",),
    )
    return Greedy(plain, batched, padded)


UPRIGHT = _greedy("nms", NmsOptions, _OPTIONS)
ROTATED = _greedy("nms_rotated", RotatedOptions, f"{_THRESHOLDS}, {ANGLE_SCHEMA}")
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


def soft_nms_in_place(
    rows: NDArray[np.float32], decay: shapes.Decay, columns: int, merge_exponent: float | None
) -> int:
    """No primitive, since no framework's arrays come here. See `cpu/soft_in_place.py`."""
    return cpu.soft_in_place.rescore(rows, decay, columns, merge_exponent is not None, np.float32(merge_exponent or 0))
