"""CenterNet's compiled module `external.nms`.

The soft forms work in place on float32 rows that start with `(x1, y1, x2, y2, score)`, and return `[0, …, kept - 1]`.
CenterNet ignores that list and reads the whole array, so the rows left behind the kept ones are part of the result.
`regionops.soft_nms` has no such rows, and other rules for ties and for low scores, so these have a kernel of their own.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from regionops.compat._arrays import check_rows
from regionops.compat.cython_nms import nms
from regionops.ops.common.arguments import integer, number
from regionops.ops.common.cpu.iou import iou, read_box
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import inlined, kernel

__all__ = ["nms", "soft_nms", "soft_nms_39", "soft_nms_merge"]

_Floats = NDArray[np.float32]

_LINEAR, _GAUSSIAN = 1, 2
_SCORE = 4


def soft_nms(
    boxes: _Floats, sigma: float = 0.5, Nt: float = 0.3, threshold: float = 0.001, method: int = 0
) -> list[int]:
    """Move the best box to the front, lower the scores of those that it intersects, and repeat with the rest.

    Args:
        boxes: `(N, 5 or more)`. Only the first five columns move.
        sigma: The width of the Gaussian.
        Nt: Only an IoU strictly above this lowers a score, unless the method is Gaussian.
        threshold: A box that intersects a pick and then scores less is overwritten with the last remaining one.
        method: 1 multiplies a score by `1 - IoU`, 2 by `exp(-IoU² / sigma)`, and any other by 0.
    """
    name = "soft_nms"
    check_rows(name, "boxes", boxes, "float32", 5)
    return _rescore(name, boxes, _decay(name, sigma, Nt, threshold, method))


def soft_nms_39(
    boxes: _Floats, sigma: float = 0.5, Nt: float = 0.3, threshold: float = 0.001, method: int = 0
) -> list[int]:
    """`soft_nms` of `(N, 39 or more)` rows, whose 17 keypoints stay with each kept box."""
    name = "soft_nms_39"
    check_rows(name, "boxes", boxes, "float32", 39)
    return _rescore(name, boxes, _decay(name, sigma, Nt, threshold, method), columns=39)


def soft_nms_merge(
    boxes: _Floats,
    sigma: float = 0.5,
    Nt: float = 0.3,
    threshold: float = 0.001,
    method: int = 0,
    weight_exp: float = 6,
) -> list[int]:
    """`soft_nms` of `(N, 7 or more)` rows, in which a pick's corners become a mean with those that it intersects.

    A box whose score is multiplied by `w` counts `(1 - w) ** weight_exp` times its corner's score: column 5 for the top
    left, and column 6 for the bottom right. As in the original, those two columns do not move with their boxes.
    """
    name = "soft_nms_merge"
    check_rows(name, "boxes", boxes, "float32", 7)
    decay = _decay(name, sigma, Nt, threshold, method)
    return _rescore(name, boxes, decay, merge_exponent=number(name, "weight_exp", weight_exp))


class _Decay(NamedTuple):
    sigma: np.float32
    iou_threshold: np.float32
    min_score: np.float32
    method: int


def _decay(operator: str, sigma: float, Nt: float, threshold: float, method: int) -> _Decay:
    decay = _Decay(
        np.float32(number(operator, "sigma", sigma)),
        np.float32(number(operator, "Nt", Nt)),
        np.float32(number(operator, "threshold", threshold)),
        integer(operator, "method", method),
    )
    if decay.method < 0:
        raise ValueError(f"{operator}: method must not be negative, got {method}")
    if decay.method == _GAUSSIAN and decay.sigma == 0:
        raise ValueError(f"{operator}: sigma must not be 0")
    return decay


def _rescore(
    operator: str, boxes: _Floats, decay: _Decay, columns: int = 5, merge_exponent: float | None = None
) -> list[int]:
    if not boxes.flags.writeable:
        raise ValueError(f"{operator}: boxes must be writable, since they are changed in place")
    if not len(boxes):
        return []
    rows = np.require(boxes, requirements=["ALIGNED"])
    kept = _rescore_kernel(rows, decay, columns, merge_exponent is not None, np.float32(merge_exponent or 0))
    boxes[...] = rows
    if kept < 0:
        raise ZeroDivisionError(f"{operator}: the scores of a merged corner sum to 0")
    return list(range(kept))


@kernel
def _rescore_kernel(rows: _Floats, decay: _Decay, columns: int, merges: bool, exponent: np.float32) -> int:
    """The first `columns` move with a box. Returns the number of boxes kept, or -1 if a mean has no weight."""
    one, first, end = np.float32(1), 0, len(rows)
    while first < end:
        poll_interrupt()
        best = first
        for slot in range(first + 1, end):
            best = slot if rows[slot, _SCORE] > rows[best, _SCORE] else best
        _swap(rows, first, best, 0, columns)
        pick, slot = read_box(rows, first, one), first + 1
        top_left = bottom_right = _WeightedSum(0.0, 0.0, 0.0)
        if merges:
            top_left, bottom_right = _add(top_left, rows, first, 0, one), _add(bottom_right, rows, first, 1, one)
        while slot < end:
            overlap = iou(pick, read_box(rows, slot, one), one)
            if overlap > 0:
                weight = _weight(decay, overlap)
                if merges:
                    share = (one - weight) ** exponent
                    top_left, bottom_right = (
                        _add(top_left, rows, slot, 0, share),
                        _add(bottom_right, rows, slot, 1, share),
                    )
                rows[slot, _SCORE] *= weight
                if rows[slot, _SCORE] < decay.min_score:
                    end -= 1
                    for column in range(5):
                        rows[slot, column] = rows[end, column]
                    _swap(rows, slot, end, 5, columns)
                    continue
            slot += 1
        if merges:
            if top_left.weight == 0 or bottom_right.weight == 0:
                return -1
            rows[first, 0], rows[first, 1] = top_left.x / top_left.weight, top_left.y / top_left.weight
            rows[first, 2], rows[first, 3] = bottom_right.x / bottom_right.weight, bottom_right.y / bottom_right.weight
        first += 1
    return end


@inlined
def _weight(decay: _Decay, overlap: np.float32) -> np.float32:
    if decay.method == _GAUSSIAN:
        return np.float32(math.exp(np.float64(-(overlap * overlap) / decay.sigma)))
    if overlap > decay.iou_threshold:
        return np.float32(1 - overlap if decay.method == _LINEAR else 0)
    return np.float32(1)


@inlined
def _swap(rows: _Floats, one: int, other: int, start: int, stop: int) -> None:
    for column in range(start, stop):
        rows[one, column], rows[other, column] = rows[other, column], rows[one, column]


class _WeightedSum(NamedTuple):
    x: float
    y: float
    weight: float


@inlined
def _add(total: _WeightedSum, rows: _Floats, slot: int, corner: int, share: np.float32) -> _WeightedSum:
    """Corner 0 is the top left, and 1 the bottom right."""
    x, y, weight = rows[slot, 2 * corner], rows[slot, 2 * corner + 1], np.float64(share) * rows[slot, 5 + corner]
    return _WeightedSum(total.x + weight * x, total.y + weight * y, total.weight + weight)
