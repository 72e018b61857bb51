"""The geometry of NMS, for single boxes and for vectors of them."""

from typing import Any, NamedTuple

import numpy as np

from regionops.runtime.cpu.arithmetic import at_least, at_most
from regionops.runtime.cpu.jit import inlined
from regionops.runtime.cpu.memory import HostArray


class Box(NamedTuple):
    x1: Any
    y1: Any
    x2: Any
    y2: Any
    area: Any


@inlined
def read_box(boxes: HostArray, index: int, offset: Any) -> Box:
    row = np.uint64(index)
    return make_box(boxes[row, 0], boxes[row, 1], boxes[row, 2], boxes[row, 3], offset)


@inlined
def make_box(x1: Any, y1: Any, x2: Any, y2: Any, offset: Any) -> Box:
    """An area that is not finite becomes NaN."""
    area = (x2 - x1 + offset) * (y2 - y1 + offset)
    return Box(x1, y1, x2, y2, area + (area - area))


@inlined
def iou(box: Box, other: Box, offset: Any) -> Any:
    width = at_least(at_most(other.x2, box.x2) - at_least(other.x1, box.x1) + offset, 0)
    height = at_least(at_most(other.y2, box.y2) - at_least(other.y1, box.y1) + offset, 0)
    shared = width * height
    return shared / (box.area + other.area - shared)
