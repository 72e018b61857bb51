"""The options, inputs and outputs of NMS, with their checks.

Every primitive's outputs have a fixed shape: indices padded with -1, and their count.
"""

from typing import Generic, TypeVar

import numpy as np
from typing_extensions import NamedTuple

from regionops.core.check import Check
from regionops.core.sizes import known
from regionops.ops.common.arguments import is_absent
from regionops.ops.common.rotated import COLUMNS_HINT
from regionops.runtime.spec import Spec

T = TypeVar("T")

MAX_BOXES = 2**26  # in one image; five columns of them are still indexed by an int32
MAX_SOFT_PAIRS = 2**36  # of a pick and a box that it decays; about a minute's work
# A detector has a new number of boxes at every call, and planning a GPU call takes longer than running it.
BOX_STEP = 512
ROTATED_MARGIN = 2.0**-14  # of the threshold in pre-tests, and far above the error of a rotated IoU

GEOMETRY_TYPES = ("float32", "float64")
COUNT_TYPES = ("int32", "int64")
CLASS_TYPES = (*COUNT_TYPES, *GEOMETRY_TYPES)
METHODS = ("linear", "gaussian")
LINEAR, GAUSSIAN = 1, 2  # as CenterNet numbers them


class NmsOptions(NamedTuple):
    iou_threshold: float
    max_output: int | None
    score_threshold: float | None
    pixel_offset: int


class RotatedOptions(NamedTuple):
    iou_threshold: float
    max_output: int | None
    score_threshold: float | None
    degrees: bool
    clockwise: bool

    @property
    def pixel_offset(self) -> int:
        return 0


GreedyOptions = NmsOptions | RotatedOptions


class SoftOptions(NamedTuple):
    iou_threshold: float
    max_output: int | None
    score_threshold: float | None
    pixel_offset: int
    method: str
    sigma: float


class Decay(NamedTuple):
    """The options of soft NMS in place. Any `method` but `LINEAR` and `GAUSSIAN` sets scores to 0."""

    sigma: np.float32
    iou_threshold: np.float32
    min_score: np.float32
    method: int


class Inputs(NamedTuple, Generic[T]):
    boxes: T
    scores: T


class BatchedInputs(NamedTuple, Generic[T]):
    boxes: T
    scores: T
    idxs: T


class PaddedInputs(NamedTuple, Generic[T]):
    """`idxs` and `counts` have the shape `ABSENT` if there are none."""

    boxes: T
    scores: T
    idxs: T
    counts: T


class Outputs(NamedTuple, Generic[T]):
    indices: T
    counts: T


class SoftOutputs(NamedTuple, Generic[T]):
    indices: T
    scores: T
    counts: T


def nms(options: GreedyOptions, check: Check, x: Inputs[Spec] | BatchedInputs[Spec]) -> Outputs[Spec]:
    _check_boxes(options, check, x.boxes, x.scores, "n")
    if isinstance(x, BatchedInputs):
        _check_classes(check, x.idxs, x.boxes)
    return Outputs(Spec(x.boxes.shape[:1], "int64"), Spec((), "int64"))


def padded_nms(options: GreedyOptions, check: Check, x: PaddedInputs[Spec]) -> Outputs[Spec]:
    _check_boxes(options, check, x.boxes, x.scores, "B", "n")
    images = x.boxes.shape[0]
    if options.max_output is None:
        raise TypeError(f"{check.operator}: max_output must be an integer, got None")
    if not is_absent(x.idxs.shape):
        _check_classes(check, x.idxs, x.boxes)
    if not is_absent(x.counts.shape):
        check.shape("counts", x.counts, images)
        check.dtype("counts", x.counts, *COUNT_TYPES)
    return Outputs(Spec((images, options.max_output), "int64"), Spec((images,), "int64"))


def soft_nms(options: SoftOptions, check: Check, x: Inputs[Spec]) -> SoftOutputs[Spec]:
    _check_boxes(options, check, x.boxes, x.scores, "n")
    check.require(options.method in METHODS, "method must be 'linear' or 'gaussian'", repr(options.method))
    check.require(2.0**-120 <= options.sigma <= 2.0**120, "sigma must be between 2^-120 and 2^120", options.sigma)
    count = x.boxes.shape[0]
    if known(count) and count * max_kept(options, count) > MAX_SOFT_PAIRS:
        rule = f"each pick decays every box, so with {count} boxes max_output may be at most {MAX_SOFT_PAIRS // count}"
        check.fail(rule, options.max_output)
    return SoftOutputs(Spec((count,), "int64"), Spec((count,), x.scores.dtype), Spec((), "int64"))


def max_kept(options: GreedyOptions | SoftOptions, boxes: int) -> int:
    return boxes if options.max_output is None else min(boxes, options.max_output)


def check_number(check: Check, argument: str, value: float | None) -> None:
    if value != value:  # torch.compile cannot trace `math.isnan` of a symbolic float
        raise ValueError(f"{check.operator}: {argument} must not be NaN")


def check_count(check: Check, argument: str, value: int | None) -> None:
    if value is not None and not 0 <= value <= MAX_BOXES:
        check.fail(f"{argument} must be between 0 and {MAX_BOXES}", value)


def check_box_count(check: Check, count: int) -> None:
    check.at_most(MAX_BOXES, "boxes in an image", count)


def check_thresholds(check: Check, iou_threshold: float, score_threshold: float | None, pixel_offset: int) -> None:
    check_number(check, "iou_threshold", iou_threshold)
    check_number(check, "score_threshold", score_threshold)
    check.require(pixel_offset in (0, 1), "pixel_offset must be 0 or 1", pixel_offset)


def _check_boxes(options: GreedyOptions | SoftOptions, check: Check, boxes: Spec, scores: Spec, *axes: str) -> None:
    check_thresholds(check, options.iou_threshold, options.score_threshold, options.pixel_offset)
    check_count(check, "max_output", options.max_output)
    if isinstance(options, RotatedOptions):
        check.shape("boxes", boxes, *axes, 5, hint=COLUMNS_HINT)
    else:
        check.shape("boxes", boxes, *axes, 4)
    check.shape("scores", scores, *boxes.shape[:-1])
    check.dtype("boxes", boxes, *GEOMETRY_TYPES)
    check.dtype("scores", scores, *GEOMETRY_TYPES)
    check_box_count(check, boxes.shape[-2])


def _check_classes(check: Check, idxs: Spec, boxes: Spec) -> None:
    check.shape("idxs", idxs, *boxes.shape[:-1])
    check.dtype("idxs", idxs, *CLASS_TYPES)
