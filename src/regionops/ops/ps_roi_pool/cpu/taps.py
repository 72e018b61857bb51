"""Turning an item into *taps*: along each axis, the cells that have a weight, with that weight."""

import functools
from typing import Any, NamedTuple

import numpy as np

from regionops.ops.common.cpu.jobs import channels_first, image_of, round_half_away, scaled_ends
from regionops.ops.common.cpu.taps import USUAL_TAPS, Reading, Real, Taps, merge_sample, rising_samples, room_for_a_bin
from regionops.ops.common.pooling import BROKEN, FARTHEST
from regionops.ops.ps_roi_pool.shapes import (
    ALIGNED,
    CELLS,
    DEFORMED,
    MXNET_CELLS,
    SMALLEST_MXNET_EXTENT,
    AnyOptions,
    DeformOptions,
    Rule,
)
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import helper, inlined, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.simd import Pointer, address, advance, keep_rolled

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
    table: Taps
    """For the rules that are not deformed, under which a row or column of bins shares its taps."""


class Band(NamedTuple):
    """One item's taps along one axis, in rising order of their cells, or room for them."""

    cells: Pointer
    weights: Pointer
    slopes: Pointer
    """The weights' derivatives by a shift in cells."""


def read_boxes(options: AnyOptions, boxes: HostArray, map_shape: tuple[int, ...]) -> tuple[Reading, HostArray]:
    """Also returns `Items.spans`. The `Reading` of deformed items has no taps."""
    rule, real, count = options.rule(), boxes.dtype.type, len(boxes)
    images, spans = np.empty(count, np.int32), np.empty((count, 2, 3), real)
    slots = 0 if rule.kind == DEFORMED else count * (rule.bin_rows + rule.bin_columns)
    starts, room, capacity = np.empty(slots + 1, np.int64), room_for_a_bin(map_shape), USUAL_TAPS * slots
    while True:
        table = Taps(starts, np.empty(capacity + room, np.int32), np.empty(capacity + room, real))
        needed, reads = _read_boxes(boxes, real(options.spatial_scale), rule, map_shape, images, spans, table, capacity)
        if needed <= capacity:
            copies = rule.group_rows * rule.group_columns * map_shape[0] * map_shape[2] * map_shape[3]
            return Reading(images, table, (rule.group_rows, rule.group_columns), reads, copies), spans
        capacity = needed


def items_of(options: AnyOptions, reading: Reading, spans: HostArray, offset: HostArray | None = None) -> Items:
    rule, real = options.rule(), spans.dtype.type
    offset = np.empty((0, 2, 1, 1), real) if offset is None else channels_first(offset, options.layout)
    parts = _parts((rule.bin_rows, rule.bin_columns), offset.shape[2:], spans.dtype)
    trans_std = real(options.trans_std if isinstance(options, DeformOptions) else 0)
    return Items(rule, reading.images, spans, offset, parts, trans_std, reading.taps)


@functools.lru_cache(maxsize=64)
def _parts(bins: tuple[int, int], parts: tuple[int, int], dtype: np.dtype[Any]) -> HostArray:
    # In floating point, as in the originals, where bin 13 of 22 reads part 12 of 22.
    sides, real = zip(bins, parts, strict=True), dtype.type
    fractions = [np.arange(count, dtype=real) / real(count) * real(most) for count, most in sides]
    return np.concatenate(fractions).astype(np.int64)


@kernel
def _read_boxes(
    boxes: HostArray,
    scale: Real,
    rule: Rule,
    shape: tuple[int, ...],
    images: HostArray,
    spans: HostArray,
    table: Taps,
    capacity: int,
) -> tuple[int, float]:
    """Returns the number of taps, of which those beyond `capacity` are only counted, and the cells that are read."""
    real = boxes.dtype.type
    tap = slot = 0
    reads = 0.0
    for box in range(len(boxes)):
        poll_interrupt()
        images[box] = image_of(boxes, box, shape[0])
        read = 1.0
        for axis in range(2):
            start, extent = _span(rule.kind, boxes, box, axis, scale)
            bins, before = rule.bin_columns if axis else rule.bin_rows, tap
            size = extent / real(bins)
            spans[box, axis, START], spans[box, axis, EXTENT], spans[box, axis, BIN_SIZE] = start, extent, size
            for bin in range(0 if rule.kind == DEFORMED else bins):
                table.starts[slot] = tap
                slot += 1
                if images[box] >= 0:
                    tap += _rigid_taps(rule, start, size, bin, shape[2 + axis], _band_at(table, min(tap, capacity)))
            read *= tap - before
        reads += read
    table.starts[slot] = tap
    return tap, reads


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
    items: Items, box: int, class_: int, row: int, column: int, sides: tuple[int, int], room: tuple[Band, Band]
) -> tuple[Band, int, Band, int]:
    """An item's taps and their number, down and then across. Both numbers are `BROKEN` if its offset is NaN."""
    rule, spans, (down, across) = items.rule, items.spans, room
    if rule.kind != DEFORMED:
        rows = advance(address(items.table.starts), box * (rule.bin_rows + rule.bin_columns) + row)
        columns = advance(rows, rule.bin_rows - row + column)
        down, across = _band_at(items.table, rows[0]), _band_at(items.table, columns[0])
        return down, rows[1] - rows[0], across, columns[1] - columns[0]
    part_row, part_column = items.parts[row], items.parts[rule.bin_rows + column]
    shift_x = items.trans_std * items.offset[box, 2 * class_, part_row, part_column]
    shift_y = items.trans_std * items.offset[box, 2 * class_ + 1, part_row, part_column]
    if np.isnan(shift_x) or np.isnan(shift_y):
        return down, BROKEN, across, BROKEN
    height, width = spans[box, 0, BIN_SIZE], spans[box, 1, BIN_SIZE]
    top = np.float32(row) * height + spans[box, 0, START] + shift_y * spans[box, 0, EXTENT]
    left = np.float32(column) * width + spans[box, 1, START] + shift_x * spans[box, 1, EXTENT]
    row_count = _deformed_samples(top, height, rule.samples, sides[0], down)
    return down, row_count, across, _deformed_samples(left, width, rule.samples, sides[1], across)


@inlined
def _band_at(table: Taps, tap: int) -> Band:
    """Nothing asks for the slopes of rigid taps."""
    weights = advance(address(table.weights), tap)
    return Band(advance(address(table.cells), tap), weights, weights)


@inlined
def _rigid_taps(rule: Rule, origin: Real, size: Real, bin: int, length: int, taps: Band) -> int:
    before, through = np.float32(bin) * size, np.float32(bin + 1) * size
    if rule.kind == CELLS:
        return _whole_cells(np.floor(before) + origin, np.ceil(through) + origin, length - 1, taps)
    if rule.kind == MXNET_CELLS:
        return _whole_cells(np.floor(before + origin), np.ceil(through + origin), length, taps)
    return _aligned_samples(before + origin, size, rule.samples, length, taps)


@inlined
def _whole_cells(low: Real, high: Real, limit: int, taps: Band) -> int:
    zero, highest = np.float32(0), np.float32(limit)
    low, high = min(max(low, zero), highest), min(max(high, zero), highest)
    weight = np.float32(1) / (high - low)
    for tap in range(int(high - low)):
        keep_rolled()
        taps.cells[tap], taps.weights[tap] = int(low) + tap, weight
    return max(int(high - low), 0)


@inlined
def _aligned_samples(start: Real, size: Real, fixed: int, length: int, taps: Band) -> int:
    samples, number, step, steps = rising_samples(start, size, fixed, length)
    count, share = 0, np.float32(1) / samples
    for _ in range(steps):
        keep_rolled()
        position = start + (number + np.float32(0.5)) * size / samples
        if -1 <= position <= length and number < samples:
            tap, fraction = merge_sample(position, share, length, taps.cells, taps.weights, count)
            count = max(count, tap + 1 + (fraction > 0))
        number += step
    return count


@inlined
def _deformed_samples(start: Real, size: Real, samples: int, length: int, taps: Band) -> int:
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
def _add_sample(position: Real, share: Real, length: int, taps: Band, count: int) -> int:
    """Merge a sample and its slopes into `count` taps. Returns their new number."""
    tap, fraction = merge_sample(position, share, length, taps.cells, taps.weights, count)
    slope = share if fraction > 0 else np.float32(0)
    taps.slopes[count] = taps.slopes[count + 1] = 0
    taps.slopes[tap] -= slope
    taps.slopes[tap + 1] += slope
    return max(count, tap + 1 + (fraction > 0))
