"""CenterNet's compiled module `external.nms`.

The soft forms work in place on float32 rows that start with `(x1, y1, x2, y2, score)`, and return `[0, …, kept - 1]`.
CenterNet ignores that list and reads the whole array, so the rows left behind the kept ones are part of the result.
`regionops.soft_nms` has no such rows, and other rules for ties and for low scores. So the rows are moved here, by the
overlaps of `box_iou`.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from regionops.compat._arrays import check_rows
from regionops.compat.cython_nms import nms
from regionops.ops.box_iou.api import box_iou
from regionops.ops.common.arguments import integer, number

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
    check_rows("soft_nms", "boxes", boxes, "float32", 5)
    return _rescore(boxes, _decay("soft_nms", sigma, Nt, threshold, method))


def soft_nms_39(
    boxes: _Floats, sigma: float = 0.5, Nt: float = 0.3, threshold: float = 0.001, method: int = 0
) -> list[int]:
    """`soft_nms` of `(N, 39 or more)` rows, whose 17 keypoints stay with each kept box."""
    check_rows("soft_nms_39", "boxes", boxes, "float32", 39)
    return _rescore(boxes, _decay("soft_nms_39", sigma, Nt, threshold, method), columns=39)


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
    return _rescore(boxes, decay, merge_exponent=number(name, "weight_exp", weight_exp))


class _Decay(NamedTuple):
    sigma: np.float32
    iou_threshold: np.float32
    min_score: np.float32
    method: int

    def weights(self, overlaps: _Floats) -> _Floats:
        if self.method == _GAUSSIAN:
            return np.exp(-(overlaps * overlaps) / self.sigma, dtype=np.float64).astype(np.float32)
        lowered = 1 - overlaps if self.method == _LINEAR else np.zeros_like(overlaps)
        return np.where(overlaps > self.iou_threshold, lowered, np.float32(1))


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


def _rescore(boxes: _Floats, decay: _Decay, columns: int = 5, merge_exponent: float | None = None) -> list[int]:
    first, end = 0, len(boxes)
    while first < end:
        rows = boxes[first:end]
        best = int(rows[:, _SCORE].argmax())
        rows[[0, best], :columns] = rows[[best, 0], :columns]
        others = rows[1:]
        overlaps = box_iou(rows[:1, :4], others[:, :4], pixel_offset=1)[0]
        (touched,) = np.nonzero(overlaps > 0)
        weights = decay.weights(overlaps[touched])
        scores = others[:, _SCORE].copy()
        scores[touched] *= weights
        corners = others[touched, :4]
        slots, remaining = _drop(others[:, :columns], scores, touched[scores[touched] < decay.min_score])
        if merge_exponent is not None:
            shares = (1 - weights[:, None]) ** np.float32(merge_exponent) * others[slots[touched], 5:7]
            _merge(rows[0], corners, shares)
        first, end = first + 1, first + 1 + remaining
    return list(range(end))


def _drop(rows: _Floats, scores: _Floats, dropped: NDArray[np.intp]) -> tuple[NDArray[np.intp], int]:
    """Give the rows their new scores, and fill the dropped ones' slots from the end.

    Returns the slot in which each row was rescored, and the number that remain. A row from the end is copied before it
    is rescored, so the copy that stays behind has the old score. Columns after the score are swapped, not copied.
    """
    slots, end, to_drop = np.arange(len(rows)), len(rows), set(dropped.tolist())
    for slot in dropped.tolist():
        row = slot
        while slot < end and row in to_drop:
            rows[slot, _SCORE] = scores[row]
            row = end = end - 1
            rows[slot, :5] = rows[row, :5]
            rows[[slot, row], 5:] = rows[[row, slot], 5:]
            slots[row], scores[slot] = slot, scores[row]
    rows[:end, _SCORE] = scores[:end]
    return slots, end


def _merge(pick: _Floats, corners: _Floats, shares: _Floats) -> None:
    """`shares` are the `(n, 2)` weights of the top left and bottom right of the `(n, 4)` `corners`."""
    weights = np.vstack([pick[5:7], shares]).repeat(2, axis=1)
    total = weights.sum(0)
    if not total.all():
        raise ZeroDivisionError("soft_nms_merge: the scores of a merged corner sum to 0")
    pick[:4] = (np.vstack([pick[:4], corners]) * weights).sum(0) / total
