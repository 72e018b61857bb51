"""The forward pass of `box_iou`. The loops have no branch, and the compiler vectorises them."""

import math
from typing import Any, NamedTuple

import numpy as np

from regionops.ops.box_iou.cpu.pairs import as_batch, run_rows
from regionops.ops.box_iou.shapes import (
    ASPECT_WEIGHT,
    CIOU,
    DIOU,
    EPSILON,
    GIOU,
    IOF,
    MODES,
    Inputs,
    Outputs,
    UprightOptions,
)
from regionops.ops.common.cpu.boxes import Real
from regionops.ops.common.cpu.iou import BoxWithArea, intersection_area, make_box
from regionops.runtime.cpu.arithmetic import as_type_of, at_least, at_most
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import Constant, inlined, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.simd import Pointer, address, advance, on_stack

_BLOCK = 512  # columns, which stay in the L1 cache
_BLOCK_SIZE = 6 * _BLOCK


class Box(NamedTuple):
    corners: BoxWithArea
    aspect: Any  # `atan(width / height)`, for CIoU alone


class Pair(NamedTuple):
    """The steps of the formulas. The compiler drops those that a mode does not use."""

    intersection: Real
    union: Real
    hull_width: Real
    hull_height: Real
    dx: Real  # from the second box's centre to the first one's
    dy: Real
    distance: Real  # squared
    diagonal: Real  # of the hull, squared
    alpha: Real
    result: Real


def forward(options: UprightOptions, threads: int, x: Inputs[HostArray], out: Outputs[HostArray]) -> None:
    boxes1, boxes2 = np.ascontiguousarray(x.boxes1).reshape(-1), np.ascontiguousarray(x.boxes2).reshape(-1)
    arguments = boxes1, boxes2, boxes1.dtype.type(options.pixel_offset), Constant(MODES.index(options.mode))
    if options.aligned:
        run_rows(box_iou_aligned, threads, 8, out.output.reshape(1, -1, 1), *arguments)
    else:
        run_rows(box_iou_pairwise, threads, 1, as_batch(out.output), *arguments)


@kernel
def box_iou_aligned(
    first: int, last: int, output: HostArray, boxes1: HostArray, boxes2: HostArray, offset: Real, mode: Constant
) -> None:
    """A job is one pair. All arrays are contiguous."""
    for row in range(first, last):
        box, other = read_box(address(boxes1), row, offset, mode), read_box(address(boxes2), row, offset, mode)
        address(output)[row] = compare(box, other, offset, mode).result


@kernel
def box_iou_pairwise(
    first: int,
    last: int,
    output: HostArray,  # (B, N, M), contiguous
    boxes1: HostArray,  # (B * N * 4,)
    boxes2: HostArray,  # (B * M * 4,)
    offset: Real,
    mode: Constant,
) -> None:
    """A job is one row. A block of the columns' boxes is transposed once for all of an image's rows."""
    _, rows, columns = output.shape
    block = on_stack(address(boxes2), _BLOCK_SIZE)
    for image in range(first // rows, (last - 1) // rows + 1):
        for start in range(0, columns, _BLOCK):
            count = min(columns - start, _BLOCK)
            for column in range(count):
                box, at = (
                    read_box(address(boxes2), image * columns + start + column, offset, mode),
                    advance(block, column),
                )
                at[0], at[_BLOCK], at[2 * _BLOCK], at[3 * _BLOCK], at[4 * _BLOCK] = box.corners
                at[5 * _BLOCK] = box.aspect
            for row in range(max(first, image * rows), min(last, (image + 1) * rows)):
                poll_interrupt()
                box, results = (
                    read_box(address(boxes1), row, offset, mode),
                    advance(address(output), row * columns + start),
                )
                for column in range(count):
                    at = advance(block, column)
                    corners = BoxWithArea(at[0], at[_BLOCK], at[2 * _BLOCK], at[3 * _BLOCK], at[4 * _BLOCK])
                    results[column] = compare(box, Box(corners, at[5 * _BLOCK]), offset, mode).result


@inlined
def read_box(boxes: Pointer, index: int, offset: Real, mode: Constant) -> Box:
    row = advance(boxes, 4 * index)
    ratio = (row[2] - row[0] + offset) / (row[3] - row[1] + offset)
    return Box(make_box(row[0], row[1], row[2], row[3], offset), math.atan(ratio) if mode.value == CIOU else offset)


@inlined
def compare(first: Box, second: Box, offset: Real, mode: Constant) -> Pair:
    """Every step rounds as torchvision's does."""
    box, other, half, epsilon = first.corners, second.corners, np.float32(0.5), as_type_of(EPSILON, offset)
    intersection = intersection_area(box, other, offset)
    union = box.area + other.area - intersection
    iou = intersection / union
    width = at_least(at_least(box.x2, other.x2) - at_most(box.x1, other.x1) + offset, 0)
    height = at_least(at_least(box.y2, other.y2) - at_most(box.y1, other.y1) + offset, 0)
    dx = half * (box.x1 + box.x2) - half * (other.x1 + other.x2)
    dy = half * (box.y1 + box.y2) - half * (other.y1 + other.y2)
    distance, diagonal = dx * dx + dy * dy, width * width + height * height + epsilon
    v = as_type_of(ASPECT_WEIGHT, offset) * ((first.aspect - second.aspect) * (first.aspect - second.aspect))
    alpha = v / (np.float32(1) - iou + v + epsilon)

    result = iou
    if mode.value == IOF:
        result = intersection / (box.area + (other.area - other.area))
    elif mode.value == GIOU:
        result = iou - (width * height - union) / (width * height)
    elif mode.value == DIOU:
        result = iou - distance / diagonal
    elif mode.value == CIOU:
        result = iou - distance / diagonal - alpha * v
    return Pair(intersection, union, width, height, dx, dy, distance, diagonal, alpha, result)
