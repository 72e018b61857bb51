"""The intersection over union of upright boxes. `OFFSET` is 1 if both ends count as inside a box, and otherwise 0."""

from typing import Any, NamedTuple

import triton.language as tl

from regionops.runtime.cuda.language import divide, jit


class Box(NamedTuple):
    x1: Any
    y1: Any
    x2: Any
    y2: Any


@jit
def load_box(x1_ptr: tl.tensor, stride: tl.tensor, mask: tl.tensor) -> Box:
    x1, y1 = tl.load(x1_ptr, mask, 0.0), tl.load(x1_ptr + stride, mask, 0.0)
    x2, y2 = tl.load(x1_ptr + 2 * stride, mask, 0.0), tl.load(x1_ptr + 3 * stride, mask, 0.0)
    return Box(x1, y1, x2, y2)


@jit
def box_area(box: Box, OFFSET: tl.constexpr) -> tl.tensor:
    area = extent(box.x1, box.x2, OFFSET) * extent(box.y1, box.y2, OFFSET)
    return area + (area - area)  # an infinite area becomes NaN


@jit
def intersection_area(box: Box, other: Box, OFFSET: tl.constexpr) -> tl.tensor:
    width = extent(tl.maximum(box.x1, other.x1), tl.minimum(box.x2, other.x2), OFFSET)
    height = extent(tl.maximum(box.y1, other.y1), tl.minimum(box.y2, other.y2), OFFSET)
    return tl.maximum(width, 0.0) * tl.maximum(height, 0.0)


@jit
def iou(box: Box, other: Box, OFFSET: tl.constexpr) -> tl.tensor:
    intersection = intersection_area(box, other, OFFSET)
    return divide(intersection, box_area(box, OFFSET) + box_area(other, OFFSET) - intersection)


@jit
def extent(start: tl.tensor, end: tl.tensor, OFFSET: tl.constexpr) -> tl.tensor:
    return end - start + OFFSET if OFFSET else end - start
