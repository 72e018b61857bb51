"""The intersection over union of upright boxes. `offset` is 1 if both ends count as inside a box, and otherwise 0."""

from typing import Any, NamedTuple

import numpy as np

from regionops.runtime.cpu.arithmetic import at_least, at_most
from regionops.runtime.cpu.jit import inlined
from regionops.runtime.cpu.memory import HostArray


class BoxWithArea(NamedTuple):
    """The fields are scalars, or SIMD vectors with a box in each lane."""

    x1: Any
    y1: Any
    x2: Any
    y2: Any
    area: Any


@inlined
def read_box(boxes: HostArray, index: int, offset: Any) -> BoxWithArea:
    row = np.uint64(index)
    return make_box(boxes[row, 0], boxes[row, 1], boxes[row, 2], boxes[row, 3], offset)


@inlined
def make_box(x1: Any, y1: Any, x2: Any, y2: Any, offset: Any) -> BoxWithArea:
    area = (x2 - x1 + offset) * (y2 - y1 + offset)
    return BoxWithArea(x1, y1, x2, y2, area + (area - area))  # an infinite area becomes NaN


@inlined
def intersection_area(box: BoxWithArea, other: BoxWithArea, offset: Any) -> Any:
    width = at_least(at_most(other.x2, box.x2) - at_least(other.x1, box.x1) + offset, 0)
    height = at_least(at_most(other.y2, box.y2) - at_least(other.y1, box.y1) + offset, 0)
    return width * height


@inlined
def iou(box: BoxWithArea, other: BoxWithArea, offset: Any) -> Any:
    intersection = intersection_area(box, other, offset)
    return intersection / (box.area + other.area - intersection)
