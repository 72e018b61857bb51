"""The `(K, 5)` boxes of a pooling operator as a kernel argument, and what becomes of invalid ones."""

import math
from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.common import pooling
from regionops.runtime.cuda.language import clip, jit
from regionops.runtime.cuda.recipe import Buffer, Scalar

PADDING = tl.constexpr(pooling.PADDING)
BROKEN = tl.constexpr(pooling.BROKEN)
FARTHEST = tl.constexpr(pooling.FARTHEST)
INFINITY = tl.constexpr(math.inf)


class Boxes(NamedTuple):
    data: Any  # (K, 5): image index, x1, y1, x2, y2
    num_boxes: Any
    box_stride: Any
    column_stride: Any
    scale: Any  # from the boxes' coordinates to pixels of the feature map


def as_boxes(buffer: Buffer, scale: float) -> Boxes:
    box_stride, column_stride = (Scalar(stride, "int64") for stride in buffer.strides)
    return Boxes(buffer, buffer.shape[0], box_stride, column_stride, Scalar(scale, buffer.dtype))


@jit
def load_box(boxes: Boxes, box: tl.tensor, images: tl.tensor) -> tl.tensor:
    """A box's image index, and its top, left, bottom and right in pixels.

    A box that is not finite or names no image gets zeros, and a negative index: `PADDING` or `BROKEN`.
    """
    box_ptr = boxes.data + box * boxes.box_stride
    index = tl.load(box_ptr)
    left, top = tl.load(box_ptr + boxes.column_stride), tl.load(box_ptr + 2 * boxes.column_stride)
    right, bottom = tl.load(box_ptr + 3 * boxes.column_stride), tl.load(box_ptr + 4 * boxes.column_stride)
    valid = (index >= 0) & (index < images) & (index == tl.floor(index))
    valid &= (tl.abs(left) < INFINITY) & (tl.abs(top) < INFINITY)
    valid &= (tl.abs(right) < INFINITY) & (tl.abs(bottom) < INFINITY)
    image = tl.where(valid, index, tl.where(index == PADDING, PADDING, BROKEN)).to(tl.int32)
    top, left = _in_pixels(top, boxes.scale, valid), _in_pixels(left, boxes.scale, valid)
    return image, top, left, _in_pixels(bottom, boxes.scale, valid), _in_pixels(right, boxes.scale, valid)


@jit
def _in_pixels(coordinate: tl.tensor, scale: tl.tensor, valid: tl.tensor) -> tl.tensor:
    return clip(tl.where(valid, coordinate, 0) * scale, -FARTHEST, FARTHEST)


@jit
def nan_if_broken(values: tl.tensor, image: tl.tensor) -> tl.tensor:
    return tl.where(image == BROKEN, float("nan"), values)


@jit
def round_half_away(value: tl.tensor) -> tl.tensor:
    whole = tl.floor(tl.abs(value))
    whole = tl.where(tl.abs(value) - whole >= 0.5, whole + 1, whole)
    return tl.where(value < 0, -whole, whole)
