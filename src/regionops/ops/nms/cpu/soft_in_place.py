"""Soft NMS as CenterNet has it: in place, on float32 rows that start with `(x1, y1, x2, y2, score)`.

The best box is swapped to the front, and a dropped one is overwritten with the last that remains.
"""

import math
from typing import NamedTuple

import numpy as np

from regionops.ops.common.cpu.iou import iou, read_box
from regionops.ops.nms.shapes import GAUSSIAN, LINEAR, Decay
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import inlined, kernel
from regionops.runtime.cpu.memory import HostArray

_SCORE = 4


@kernel
def rescore(rows: HostArray, decay: Decay, columns: int, merges: bool, exponent: np.float32) -> int:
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
def _weight(decay: Decay, overlap: np.float32) -> np.float32:
    if decay.method == GAUSSIAN:
        return np.float32(math.exp(np.float64(-(overlap * overlap) / decay.sigma)))
    if overlap > decay.iou_threshold:
        return np.float32(1 - overlap if decay.method == LINEAR else 0)
    return np.float32(1)


@inlined
def _swap(rows: HostArray, one: int, other: int, start: int, stop: int) -> None:
    for column in range(start, stop):
        rows[one, column], rows[other, column] = rows[other, column], rows[one, column]


class _WeightedSum(NamedTuple):
    x: float
    y: float
    weight: float


@inlined
def _add(total: _WeightedSum, rows: HostArray, slot: int, corner: int, share: np.float32) -> _WeightedSum:
    """Corner 0 is the top left, and 1 the bottom right."""
    x, y, weight = rows[slot, 2 * corner], rows[slot, 2 * corner + 1], np.float64(share) * rows[slot, 5 + corner]
    return _WeightedSum(total.x + weight * x, total.y + weight * y, total.weight + weight)
