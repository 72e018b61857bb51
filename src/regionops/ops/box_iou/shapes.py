"""The options, inputs and outputs of `box_iou` and `box_iou_rotated`, with their checks."""

import math
from typing import Generic, TypeVar

from typing_extensions import NamedTuple

from regionops.core.check import Check
from regionops.ops.common.rotated import COLUMNS_HINT
from regionops.runtime.spec import Spec

T = TypeVar("T")

MODES = ("iou", "iof", "giou", "diou", "ciou")
IOU, IOF, GIOU, DIOU, CIOU = range(len(MODES))
ROTATED_MODES = MODES[:2]

EPSILON = 1e-7
ASPECT_WEIGHT = 4 / math.pi**2
MAX_BOXES = 2**30  # in either argument


class UprightOptions(NamedTuple):
    mode: str
    aligned: bool
    pixel_offset: int


class RotatedOptions(NamedTuple):
    mode: str
    aligned: bool
    degrees: bool
    clockwise: bool


class UprightBackwardOptions(NamedTuple):
    mode: str
    aligned: bool
    pixel_offset: int
    of_boxes2: bool


class RotatedBackwardOptions(NamedTuple):
    mode: str
    aligned: bool
    degrees: bool
    clockwise: bool
    of_boxes2: bool


BackwardOptions = UprightBackwardOptions | RotatedBackwardOptions
AnyOptions = UprightOptions | RotatedOptions | BackwardOptions


class Inputs(NamedTuple, Generic[T]):
    boxes1: T
    boxes2: T


class Outputs(NamedTuple, Generic[T]):
    output: T


class BackwardInputs(NamedTuple, Generic[T]):
    grad_output: T
    boxes1: T
    boxes2: T


class Grads(NamedTuple, Generic[T]):
    grad_boxes: T


def columns_and_hint(options: AnyOptions) -> tuple[int, str]:
    if isinstance(options, (UprightOptions, UprightBackwardOptions)):
        return 4, ", with rows of (x1, y1, x2, y2)"
    return 5, COLUMNS_HINT


def forward(options: AnyOptions, check: Check, x: Inputs[Spec]) -> Outputs[Spec]:
    if isinstance(options, (UprightOptions, UprightBackwardOptions)):
        check.require(options.mode in MODES, "mode must be 'iou', 'iof', 'giou', 'diou' or 'ciou'", repr(options.mode))
        check.require(options.pixel_offset in (0, 1), "pixel_offset must be 0 or 1", options.pixel_offset)
    else:
        check.require(options.mode in ROTATED_MODES, "mode must be 'iou' or 'iof'", repr(options.mode))
    (columns, hint), batch = columns_and_hint(options), x.boxes1.shape[:-2]
    check.shape("boxes1", x.boxes1, *batch, "N", columns, hint=hint)
    rows = x.boxes1.shape[-2]
    if options.aligned:
        check.shape("boxes2", x.boxes2, *batch, rows, columns, hint=f"{hint}, one for each of boxes1")
    else:
        check.shape("boxes2", x.boxes2, *batch, "M", columns, hint=hint)
    check.dtype("boxes1", x.boxes1, "float32", "float64")
    check.dtype("boxes2", x.boxes2, x.boxes1.dtype, hint=" like boxes1")
    check.at_most(MAX_BOXES, "boxes in boxes1", *batch, rows)
    check.at_most(MAX_BOXES, "boxes in boxes2", *x.boxes2.shape[:-1])
    return Outputs(Spec((*batch, rows) if options.aligned else (*batch, rows, x.boxes2.shape[-2]), x.boxes1.dtype))


def backward(options: BackwardOptions, check: Check, x: BackwardInputs[Spec]) -> Grads[Spec]:
    check.matches("grad_output", x.grad_output, forward(options, check, Inputs(x.boxes1, x.boxes2)).output)
    own = x.boxes2 if options.of_boxes2 else x.boxes1
    return Grads(Spec(own.shape, own.dtype))
