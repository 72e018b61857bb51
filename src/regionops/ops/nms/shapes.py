"""What the frameworks see of NMS: options, checks and result shapes.

Every kernel's results have a fixed shape: indices padded with -1, and their count.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from regionops.frameworks.contract import Kernel
from regionops.ops.checks import check_shape, check_type, is_absent, known
from regionops.runtime.spec import Spec

MAX_BOXES = 2**26  # in one image; five columns of them are still indexed by an int32
MAX_SOFT_PAIRS = 2**36  # of a pick and a box that it decays; about a minute's work
# A detector has a new number of boxes at every call, and planning a GPU call takes longer than running it.
BOX_STEP = 512

GEOMETRY_TYPES = ("float32", "float64")
COUNT_TYPES = ("int32", "int64")
CLASS_TYPES = (*COUNT_TYPES, *GEOMETRY_TYPES)
METHODS = ("linear", "gaussian")


class NmsOptions(NamedTuple):
    iou_threshold: float
    max_output: int | None
    score_threshold: float | None
    pixel_offset: int


class SoftOptions(NamedTuple):
    iou_threshold: float
    max_output: int | None
    score_threshold: float | None
    pixel_offset: int
    method: str
    sigma: float


def most_kept(options: NmsOptions | SoftOptions, boxes: int) -> int:
    return boxes if options.max_output is None else min(boxes, options.max_output)


def check_number(operator: str, argument: str, value: float | None) -> None:
    if value != value:  # torch.compile cannot trace `math.isnan` of a symbolic float
        raise ValueError(f"{operator}: {argument} must not be NaN")


def check_count(operator: str, argument: str, value: int | None) -> None:
    if value is not None and not 0 <= value <= MAX_BOXES:
        raise ValueError(f"{operator}: {argument} must be between 0 and {MAX_BOXES}, got {value}")


def check_box_count(operator: str, count: Any) -> None:
    if known(count) and count > MAX_BOXES:
        raise ValueError(f"{operator}: there may be at most {MAX_BOXES} boxes in an image, got {count}")


def check_rule(operator: str, iou_threshold: float, score_threshold: float | None, pixel_offset: int) -> None:
    check_number(operator, "iou_threshold", iou_threshold)
    check_number(operator, "score_threshold", score_threshold)
    if pixel_offset not in (0, 1):
        raise ValueError(f"{operator}: pixel_offset must be 0 or 1, got {pixel_offset}")


def _check(operator: str, options: NmsOptions | SoftOptions, boxes: Spec, scores: Spec, *axes: str) -> None:
    check_rule(operator, options.iou_threshold, options.score_threshold, options.pixel_offset)
    check_count(operator, "max_output", options.max_output)
    check_shape(operator, "boxes", boxes, *axes, 4)
    check_shape(operator, "scores", scores, *boxes.shape[:-1])
    check_type(operator, "boxes", boxes, *GEOMETRY_TYPES)
    check_type(operator, "scores", scores, *GEOMETRY_TYPES)
    check_box_count(operator, boxes.shape[-2])


def _check_classes(operator: str, idxs: Spec, boxes: Spec) -> None:
    check_shape(operator, "idxs", idxs, *boxes.shape[:-1])
    check_type(operator, "idxs", idxs, *CLASS_TYPES)


def _kept(operator: str, options: NmsOptions, boxes: Spec, scores: Spec, idxs: Spec | None = None) -> tuple[Spec, Spec]:
    _check(operator, options, boxes, scores, "n")
    if idxs is not None:
        _check_classes(operator, idxs, boxes)
    return Spec(boxes.shape[:1], "int64"), Spec((), "int64")


def _padded(options: NmsOptions, boxes: Spec, scores: Spec, idxs: Spec, counts: Spec) -> tuple[Spec, Spec]:
    operator = "padded_nms"
    _check(operator, options, boxes, scores, "B", "n")
    if options.max_output is None:
        raise TypeError(f"{operator}: max_output must be an integer, got None")
    if not is_absent(idxs.shape):
        _check_classes(operator, idxs, boxes)
    if not is_absent(counts.shape):
        check_shape(operator, "counts", counts, boxes.shape[0])
        check_type(operator, "counts", counts, *COUNT_TYPES)
    return Spec((boxes.shape[0], options.max_output), "int64"), Spec(boxes.shape[:1], "int64")


def _rescored(options: SoftOptions, boxes: Spec, scores: Spec) -> tuple[Spec, Spec, Spec]:
    operator = "soft_nms"
    _check(operator, options, boxes, scores, "n")
    if options.method not in METHODS:
        raise ValueError(f"{operator}: method must be 'linear' or 'gaussian', got {options.method!r}")
    if not 2.0**-120 <= options.sigma <= 2.0**120:
        raise ValueError(f"{operator}: sigma must be between 2^-120 and 2^120, got {options.sigma}")
    count = boxes.shape[0]
    if known(count) and count * most_kept(options, count) > MAX_SOFT_PAIRS:
        raise ValueError(
            f"{operator}: each pick decays every box, so with {count} boxes max_output may be at most "
            f"{MAX_SOFT_PAIRS // count}, got {options.max_output}"
        )
    return Spec((count,), "int64"), Spec((count,), scores.dtype), Spec((), "int64")


def _kernel(
    name: str, arrays: tuple[str, ...], options: type, results: Callable[..., Any], count: int = 2, row_step: int = 0
) -> Kernel:
    arrays = "boxes", "scores", *arrays
    return Kernel(
        name, name, "regionops.ops.nms", name, arrays, options, results, count, row_step=row_step, labels=("idxs",)
    )


NMS = _kernel("nms", (), NmsOptions, partial(_kept, "nms"), row_step=BOX_STEP)
BATCHED_NMS = _kernel("batched_nms", ("idxs",), NmsOptions, partial(_kept, "batched_nms"), row_step=BOX_STEP)
PADDED_NMS = _kernel("padded_nms", ("idxs", "counts"), NmsOptions, _padded)
SOFT_NMS = _kernel("soft_nms", (), SoftOptions, _rescored, 3)
