"""The backward pass of `box_iou`."""

import math

import numpy as np

from regionops.ops.box_iou.cpu.forward import Box, compare, read_box
from regionops.ops.box_iou.cpu.pairs import own_and_other, run_rows
from regionops.ops.box_iou.shapes import (
    ASPECT_WEIGHT,
    CIOU,
    DIOU,
    GIOU,
    IOF,
    MODES,
    BackwardInputs,
    Grads,
    UprightBackwardOptions,
)
from regionops.ops.common.cpu.boxes import Real
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import Constant, inlined, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.simd import address, advance

_Gradient = tuple[float, float, float, float]


def backward(
    options: UprightBackwardOptions, threads: int, x: BackwardInputs[HostArray], out: Grads[HostArray]
) -> None:
    grad_output, own, others = own_and_other(options, x)
    arrays = np.ascontiguousarray(own).reshape(-1), np.ascontiguousarray(others).reshape(-1), out.grad_boxes.reshape(-1)
    settings = own.dtype.type(options.pixel_offset), options.of_boxes2, Constant(MODES.index(options.mode))
    run_rows(box_iou_backward, threads, 16, grad_output, *arrays, *settings)


@kernel
def box_iou_backward(
    first: int,
    last: int,
    grad_output: HostArray,  # (B, own, others)
    own: HostArray,  # (B * own * 4,)
    others: HostArray,  # (B * others * 4,)
    grad_boxes: HostArray,  # like own
    offset: Real,
    of_boxes2: bool,
    mode: Constant,
) -> None:
    """A job is one own box. A matcher's `grad_output` is nearly all zeros, and those pairs are skipped."""
    _, rows, columns = grad_output.shape
    for row in range(first, last):
        poll_interrupt()
        image, box = row // rows, read_box(address(own), row, offset, mode)
        x1 = y1 = x2 = y2 = 0.0
        for column in range(columns):
            grad = grad_output[np.uint64(image), np.uint64(row - image * rows), np.uint64(column)]
            if grad == 0:
                continue
            other = read_box(address(others), image * columns + column, offset, mode)
            is_finite, slopes = _gradient(box, other, offset, of_boxes2, mode)
            if is_finite:
                x1, y1, x2, y2 = (
                    x1 + grad * slopes[0],
                    y1 + grad * slopes[1],
                    x2 + grad * slopes[2],
                    y2 + grad * slopes[3],
                )
        at = advance(address(grad_boxes), 4 * row)
        at[0], at[1], at[2], at[3] = x1, y1, x2, y2


@inlined
def _gradient(own: Box, other: Box, offset: Real, of_boxes2: bool, mode: Constant) -> tuple[bool, _Gradient]:
    """Whether the pair's result is finite, and its derivatives by the own box's corners."""
    pair = compare(other, own, offset, mode) if of_boxes2 else compare(own, other, offset, mode)
    a, b = own.corners, other.corners
    width, height = a.x2 - a.x1 + offset, a.y2 - a.y1 + offset
    overlap_width = min(a.x2, b.x2) - max(a.x1, b.x1) + offset
    overlap_height = min(a.y2, b.y2) - max(a.y1, b.y1) + offset

    by_area = -np.float64(pair.intersection) / pair.union / pair.union
    by_hull_width = by_hull_height = by_x = by_y = by_width = by_height = 0.0
    if mode.value == GIOU:
        hull = np.float64(pair.hull_width * pair.hull_height)
        by_area += 1 / hull
        by_hull_width, by_hull_height = -pair.union / hull / pair.hull_width, -pair.union / hull / pair.hull_height
    by_intersection = 1 / pair.union - by_area
    if mode.value == IOF:
        by_intersection, by_area = (1 / b.area, 0.0) if of_boxes2 else (1 / a.area, -np.float64(pair.result) / a.area)
    if mode.value >= DIOU:
        by_diagonal, direction = 2.0 * pair.distance / pair.diagonal / pair.diagonal, 1.0 if of_boxes2 else -1.0
        by_hull_width, by_hull_height = by_diagonal * pair.hull_width, by_diagonal * pair.hull_height
        by_x, by_y = direction * pair.dx / pair.diagonal, direction * pair.dy / pair.diagonal
    if mode.value == CIOU:
        factor = -2 * ASPECT_WEIGHT * pair.alpha * (own.aspect - other.aspect) / (width * width + height * height)
        by_width, by_height = factor * height, -factor * width

    across = by_width + by_area * height, by_intersection * max(overlap_height, 0) * (overlap_width > 0), by_hull_width
    down = by_height + by_area * width, by_intersection * max(overlap_width, 0) * (overlap_height > 0), by_hull_height
    x1, y1 = by_x - _outwards(a.x1 - b.x1, across), by_y - _outwards(a.y1 - b.y1, down)
    x2, y2 = by_x + _outwards(b.x2 - a.x2, across), by_y + _outwards(b.y2 - a.y2, down)
    return math.isfinite(pair.result), (x1, y1, x2, y2)


@inlined
def _outwards(inset: Real, by_lengths: tuple[float, float, float]) -> float:
    """Moving a side out lengthens its box, and the intersection if it lies inside the other's, or else the hull."""
    by_own, by_overlap, by_hull = by_lengths
    return by_own + (by_overlap if inset > 0 else by_hull if inset < 0 else 0.5 * (by_overlap + by_hull))
