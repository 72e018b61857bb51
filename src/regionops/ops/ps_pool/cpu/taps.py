"""Turning an item into *taps*: along each axis, the cells that have a weight, with that weight."""

from typing import Any, NamedTuple

import numpy as np

from regionops.ops.ps_pool.options import (
    ALIGNED,
    CELLS,
    DEFORMED,
    MXNET_CELLS,
    SMALLEST_MXNET_EXTENT,
    DeformOptions,
    PositionSensitive,
    Rule,
)
from regionops.ops.regions.arguments import BROKEN, FARTHEST
from regionops.ops.regions.cpu import channels_first, image_of, round_half_away, scaled_ends
from regionops.runtime.cpu.jit import helper, inlined, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.simd import Pointer

Real = Any
"""A float32 or float64. Geometry stays in the boxes' type, so literals are converted before they meet it."""

# What `Items.spans` holds, in cells.
START, EXTENT, BIN_SIZE = 0, 1, 2


class Items(NamedTuple):
    """All that places the items."""

    rule: Rule
    images: HostArray
    """`(K,)`: each box's image, or `PADDING` or `BROKEN`."""
    spans: HostArray
    """`(K, 2, 3)`: for each box's rows and columns."""
    offset: HostArray
    """`(K, 2 * classes, part rows, part columns)`. Only the deformed rule reads it."""
    parts: HostArray
    """Each row of bins' part, then each column's."""
    trans_std: Real


class Taps(NamedTuple):
    """Room for one item's taps along one axis, in rising order of their cells."""

    cells: Pointer
    weights: Pointer
    slopes: Pointer
    """The weights' derivatives by a shift in cells."""


def find_items(options: PositionSensitive, boxes: HostArray, offset: HostArray | None, image_count: int) -> Items:
    rule, real = options.rule(), boxes.dtype.type
    offset = np.empty((0, 2, 1, 1), real) if offset is None else channels_first(offset, options.layout)
    # In floating point, as in the originals, where bin 13 of 22 reads part 12 of 22.
    sides = zip((rule.bin_rows, rule.bin_columns), offset.shape[2:], strict=True)
    parts = np.concatenate([np.arange(bins, dtype=real) / real(bins) * real(count) for bins, count in sides])
    trans_std = real(options.trans_std if isinstance(options, DeformOptions) else 0)
    images, spans = np.empty(len(boxes), np.int32), np.empty((len(boxes), 2, 3), real)
    items = Items(rule, images, spans, offset, parts.astype(np.int64), trans_std)
    _read_boxes(boxes, real(options.spatial_scale), image_count, items)
    return items


@kernel
def _read_boxes(boxes: HostArray, scale: Real, image_count: int, items: Items) -> None:
    real, rule = boxes.dtype.type, items.rule
    for box in range(len(boxes)):
        items.images[box] = image_of(boxes, box, image_count)
        for axis in range(2):
            start, extent = _span(rule.kind, boxes, box, axis, scale)
            items.spans[box, axis, START], items.spans[box, axis, EXTENT] = start, extent
            items.spans[box, axis, BIN_SIZE] = extent / real(rule.bin_columns if axis else rule.bin_rows)


@helper
def _span(kind: int, boxes: HostArray, box: int, axis: int, scale: Real) -> tuple[Real, Real]:
    """Where a box starts, and its extent."""
    real = boxes.dtype.type
    if kind in (CELLS, ALIGNED):
        start, end = scaled_ends(boxes, box, axis, scale)
    else:
        start, end = scaled_ends(boxes, box, axis, real(1))
        start, end = round_half_away(start) * scale, (round_half_away(end) + real(1)) * scale
        start, end = min(max(start, real(-FARTHEST)), real(FARTHEST)), min(max(end, real(-FARTHEST)), real(FARTHEST))
    if kind == CELLS:
        return round_half_away(start), max(round_half_away(end) - round_half_away(start), real(1))
    if kind != MXNET_CELLS:
        start, end = start - real(0.5), end - real(0.5)
    return start, end - start if kind == ALIGNED else max(end - start, real(SMALLEST_MXNET_EXTENT))


@inlined
def find_taps(
    items: Items, box: int, class_: int, row: int, column: int, sides: tuple[int, int], down: Taps, across: Taps
) -> tuple[int, int]:
    """Fill in an item's taps, and return their numbers. Both are `BROKEN` if its offset is NaN."""
    rule, spans = items.rule, items.spans
    shift_x = shift_y = items.trans_std
    if rule.kind == DEFORMED:
        part_row, part_column = items.parts[row], items.parts[rule.bin_rows + column]
        shift_x *= items.offset[box, 2 * class_, part_row, part_column]
        shift_y *= items.offset[box, 2 * class_ + 1, part_row, part_column]
        if np.isnan(shift_x) or np.isnan(shift_y):
            return BROKEN, BROKEN
    shift_y, shift_x = shift_y * spans[box, 0, EXTENT], shift_x * spans[box, 1, EXTENT]
    rows = _axis_taps(rule, spans[box, 0, START], spans[box, 0, BIN_SIZE], shift_y, row, sides[0], down)
    return rows, _axis_taps(rule, spans[box, 1, START], spans[box, 1, BIN_SIZE], shift_x, column, sides[1], across)


@inlined
def _axis_taps(rule: Rule, origin: Real, size: Real, shift: Real, bin: int, length: int, taps: Taps) -> int:
    before, through = np.float32(bin) * size, np.float32(bin + 1) * size
    if rule.kind == CELLS:
        return _whole_cells(np.floor(before) + origin, np.ceil(through) + origin, length - 1, taps)
    if rule.kind == MXNET_CELLS:
        return _whole_cells(np.floor(before + origin), np.ceil(through + origin), length, taps)
    if rule.kind == ALIGNED:
        return _aligned_samples(before + origin, size, rule.samples, length, taps)
    return _deformed_samples(before + origin + shift, size, rule.samples, length, taps)


@inlined
def _whole_cells(low: Real, high: Real, limit: int, taps: Taps) -> int:
    zero, highest = np.float32(0), np.float32(limit)
    low, high = min(max(low, zero), highest), min(max(high, zero), highest)
    weight = np.float32(1) / (high - low)
    for tap in range(int(high - low)):
        taps.cells[tap], taps.weights[tap] = int(low) + tap, weight
    return max(int(high - low), 0)


@inlined
def _aligned_samples(start: Real, size: Real, fixed: int, length: int, taps: Taps) -> int:
    zero, half, one = np.float32(0), np.float32(0.5), np.float32(1)
    samples = np.float32(fixed) if fixed else np.ceil(size)
    number, step, steps = zero * size, one, fixed
    if not fixed:
        # Adaptive samples lie over half a cell apart, so few are on the map however many the box has.
        steps = int(min(max(samples, zero), np.float32(2 * length + 5)))
        if start < -1:
            number = max(np.floor((-one - start) * (samples / size) - half), zero)
    elif size < 0:
        number, step = samples - one, -one
    count, share = 0, one / samples
    for _ in range(steps):
        position = start + (number + half) * size / samples
        if -1 <= position <= length and number < samples:
            count = _add_sample(position, share, length, taps, count)
        number += step
    return count


@inlined
def _deformed_samples(start: Real, size: Real, samples: int, length: int, taps: Taps) -> int:
    step, half = size / np.float32(samples), np.float32(0.5)
    count = accepted = 0
    for number in range(samples):
        accepted += -half <= start + np.float32(number) * step <= np.float32(length) - half
    share = (np.float32(0) * size + np.float32(1)) / np.float32(accepted)
    for number in range(samples):
        position = start + np.float32(number) * step
        if -half <= position <= np.float32(length) - half:
            count = _add_sample(position, share, length, taps, count)
    return count


@inlined
def _add_sample(position: Real, share: Real, length: int, taps: Taps, count: int) -> int:
    """Merge a sample, which lies no lower than the one before, into `count` taps. Returns their new number."""
    position = min(max(position, np.float32(0)), np.float32(length - 1))
    below = np.floor(position)
    cell, fraction = int(below), position - below
    tap = count - min(max(taps.cells[count - 1] + 1 - cell, 0), 2) if count else 0
    # Zeroing the two places after the last costs less than a branch on whether they are needed.
    for spare in count, count + 1:
        taps.weights[spare] = taps.slopes[spare] = 0
    slope = share if fraction > 0 else np.float32(0)
    taps.cells[tap], taps.cells[tap + 1] = cell, cell + 1
    taps.weights[tap] += (np.float32(1) - fraction) * share
    taps.weights[tap + 1] += fraction * share
    taps.slopes[tap] -= slope
    taps.slopes[tap + 1] += slope
    return max(count, tap + 1 + (fraction > 0))
