"""Loading the boxes of a pooling operator on the CPU. Axis 0 is the rows, as in shapes, although boxes give x first."""

import math
from typing import Any, NamedTuple

import numpy as np

from regionops.ops.common.pooling import BROKEN, FARTHEST, PADDING
from regionops.runtime.cpu.jit import helper
from regionops.runtime.cpu.memory import HostArray

Real = Any
"""A float32 or float64. Geometry stays in the boxes' type, so literals are converted before they meet it."""


class Rois(NamedTuple):
    """Where the boxes lie on the maps."""

    images: HostArray  # (K,): each box's image, or PADDING or BROKEN
    support: HostArray  # (K, 2, 2): on each axis, the first pixel that a box reads and the one after the last

    @classmethod
    def empty(cls, count: int) -> "Rois":
        return cls(np.empty(count, np.int32), np.zeros((count, 2, 2), np.int32))

    def order(self) -> HostArray:
        """The boxes' indices, sorted by image and top row, so that a packed buffer moves down the map only once."""
        return np.lexsort((self.support[:, 0, 0], self.images))


@helper
def image_of(boxes: HostArray, box: int, image_count: int) -> int:
    index = boxes[box, 0]
    if index == PADDING:
        return PADDING
    if not (0 <= index < image_count and index == np.floor(index)):
        return BROKEN
    for column in range(1, boxes.shape[1]):
        if not math.isfinite(boxes[box, column]):
            return BROKEN
    return int(index)


@helper
def scaled_ends(boxes: HostArray, box: int, axis: int, scale: Real) -> tuple[Real, Real]:
    """A box's start and end on one axis, in pixels of the map."""
    farthest = boxes.dtype.type(FARTHEST)
    start, end = boxes[box, 2 - axis] * scale, boxes[box, 4 - axis] * scale
    return min(max(start, -farthest), farthest), min(max(end, -farthest), farthest)


@helper
def round_half_away(value: Real) -> Real:
    whole = np.floor(abs(value))
    whole = whole + np.float32(1) if abs(value) - whole >= 0.5 else whole
    return -whole if value < 0 else whole
