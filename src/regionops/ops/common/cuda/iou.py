"""The geometry of NMS."""

from typing import Any, NamedTuple

import triton.language as tl

from regionops.runtime.cuda.language import divide, jit


class Box(NamedTuple):
    x1: Any
    y1: Any
    x2: Any
    y2: Any


@jit
def load_box(first: tl.tensor, step: tl.tensor, mask: tl.tensor) -> Box:
    x1, y1 = tl.load(first, mask, 0.0), tl.load(first + step, mask, 0.0)
    return Box(x1, y1, tl.load(first + 2 * step, mask, 0.0), tl.load(first + 3 * step, mask, 0.0))


@jit
def area_of(box: Box, OFFSET: tl.constexpr) -> tl.tensor:
    area = _extent(box.x1, box.x2, OFFSET) * _extent(box.y1, box.y2, OFFSET)
    return area + (area - area)  # NaN if it is infinite


@jit
def shared_area(one: Box, other: Box, OFFSET: tl.constexpr) -> tl.tensor:
    width = _extent(tl.maximum(one.x1, other.x1), tl.minimum(one.x2, other.x2), OFFSET)
    height = _extent(tl.maximum(one.y1, other.y1), tl.minimum(one.y2, other.y2), OFFSET)
    return tl.maximum(width, 0.0) * tl.maximum(height, 0.0)


@jit
def iou(one: Box, other: Box, OFFSET: tl.constexpr) -> tl.tensor:
    shared = shared_area(one, other, OFFSET)
    return divide(shared, area_of(one, OFFSET) + area_of(other, OFFSET) - shared)


@jit
def _extent(start: tl.tensor, end: tl.tensor, OFFSET: tl.constexpr) -> tl.tensor:
    return end - start + OFFSET if OFFSET else end - start
