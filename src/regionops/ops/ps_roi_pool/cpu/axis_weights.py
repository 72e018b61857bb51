"""Turning an item (one bin of one box, for one class) into its weights `wy` and `wx`.

Without offsets, a row or column of bins shares its weights, which are computed beforehand as `AxisWeights`. With
offsets every item has its own, and the kernels compute them as they go.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from regionops.ops.common.cpu.axis_weights import USUAL_ENTRIES, AxisWeights, BinWeights, Plan, indptr_of, merge_sample
from regionops.ops.common.cpu.boxes import Real, image_of, round_half_away, scaled_ends
from regionops.ops.common.cpu.jobs import channels_first
from regionops.ops.common.pooling import BROKEN, FARTHEST
from regionops.ops.ps_roi_pool.shapes import (
    ALIGNED,
    MXNET_WHOLE_PIXELS,
    SMALLEST_MXNET_EXTENT,
    WHOLE_PIXELS,
    AnyOptions,
    OffsetOptions,
    Rule,
)
from regionops.ops.roi_align.cpu.axis_weights import rising_samples, sample_bin
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import helper, inlined, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.packing import Window
from regionops.runtime.cpu.simd import address, advance, no_unroll

# The last axis of `Items.spans`. All three are in pixels.
START, EXTENT, BIN_SIZE = 0, 1, 2


class Items(NamedTuple):
    """The geometry of all items of a call."""

    rule: Rule
    images: HostArray  # (K,): each box's image, or PADDING or BROKEN
    spans: HostArray  # (K, 2, 3): for each box's rows and columns
    offset: HostArray  # (K, 2 * classes, part rows, part columns), or empty
    parts: HostArray  # (bin_rows + bin_columns,): the part of each row of bins, then of each column of bins
    trans_std: Real
    weights: AxisWeights  # empty if there are offsets


def load_boxes(options: AnyOptions, boxes: HostArray, map_shape: tuple[int, ...]) -> tuple[Plan, HostArray]:
    """Returns the plan and `Items.spans`."""
    rule, real, count = options.rule(), boxes.dtype.type, len(boxes)
    images, spans = np.empty(count, np.int32), np.empty((count, 2, 3), real)
    slots = 0 if rule.has_offset else count * (rule.bin_rows + rule.bin_columns)
    scale, capacity = real(options.spatial_scale), USUAL_ENTRIES * slots
    while True:
        weights = AxisWeights.empty(slots, capacity, map_shape, real)
        needed, reads = _load_boxes(boxes, scale, rule, map_shape, images, spans, weights, capacity)
        if needed <= capacity:
            copies = rule.group_rows * rule.group_columns * map_shape[0] * map_shape[2] * map_shape[3]
            return Plan(images, weights, (rule.group_rows, rule.group_columns), reads, copies), spans
        capacity = needed


def items_of(
    options: AnyOptions, images: HostArray, spans: HostArray, weights: AxisWeights, offset: HostArray | None
) -> Items:
    rule, real = options.rule(), spans.dtype.type
    offset = np.empty((0, 2, 1, 1), real) if offset is None else channels_first(offset, options.layout)
    parts = _parts(rule, offset.shape[2:], spans.dtype)
    trans_std = real(options.trans_std if isinstance(options, OffsetOptions) else 0)
    return Items(rule, images, spans, offset, parts, trans_std, weights)


@functools.lru_cache(maxsize=64)
def _parts(rule: Rule, parts: tuple[int, int], dtype: np.dtype[Any]) -> HostArray:
    """`floor(bin / bins * parts)`, in floating point as in MXNet, where bin 13 of 22 reads part 12 of 22."""
    if rule.kind == ALIGNED:
        return np.concatenate([np.arange(rule.bin_rows), np.arange(rule.bin_columns)])
    axes, real = zip((rule.bin_rows, rule.bin_columns), parts, strict=True), dtype.type
    scaled = [np.arange(bin_count, dtype=real) / real(bin_count) * real(part_count) for bin_count, part_count in axes]
    return np.concatenate(scaled).astype(np.int64)


@kernel
def _load_boxes(
    boxes: HostArray,  # (K, 5)
    scale: Real,
    rule: Rule,
    shape: tuple[int, ...],  # (N, C, H, W)
    images: HostArray,  # (K,)
    spans: HostArray,  # (K, 2, 3)
    weights: AxisWeights,
    capacity: int,  # entries beyond this are only counted, and overwrite each other in the spare room after it
) -> tuple[int, float]:
    """One call fills `images`, `spans` and `weights` for all boxes. Returns the number of entries, and `Plan.reads`."""
    real = boxes.dtype.type
    entry = slot = 0
    reads = 0.0
    for box in range(len(boxes)):
        poll_interrupt()
        images[box] = image_of(boxes, box, shape[0])
        box_reads = 1.0
        for axis in range(2):
            start, extent = _span(rule.kind, boxes, box, axis, scale)
            bins, first_entry = rule.bin_columns if axis else rule.bin_rows, entry
            size = extent / real(bins)
            spans[box, axis, START], spans[box, axis, EXTENT], spans[box, axis, BIN_SIZE] = start, extent, size
            for bin in range(0 if rule.has_offset else bins):
                weights.indptr[slot] = entry
                slot += 1
                if images[box] >= 0:
                    out = _entries_at(weights, min(entry, capacity))
                    entry += _unshifted_bin(rule, start, size, bin, shape[2 + axis], out)
            box_reads *= entry - first_entry
        reads += box_reads
    weights.indptr[slot] = entry
    return entry, reads


@helper
def _span(kind: int, boxes: HostArray, box: int, axis: int, scale: Real) -> tuple[Real, Real]:
    """A box's start and extent on one axis, in pixels."""
    real = boxes.dtype.type
    if kind in (WHOLE_PIXELS, ALIGNED):
        start, end = scaled_ends(boxes, box, axis, scale)
    else:  # MXNet rounds before it scales
        start, end = scaled_ends(boxes, box, axis, real(1))
        start, end = round_half_away(start) * scale, (round_half_away(end) + real(1)) * scale
        start, end = min(max(start, real(-FARTHEST)), real(FARTHEST)), min(max(end, real(-FARTHEST)), real(FARTHEST))
    if kind == WHOLE_PIXELS:
        return round_half_away(start), max(round_half_away(end) - round_half_away(start), real(1))
    if kind != MXNET_WHOLE_PIXELS:
        start, end = start - real(0.5), end - real(0.5)
    return start, end - start if kind == ALIGNED else max(end - start, real(SMALLEST_MXNET_EXTENT))


@inlined
def item_weights(
    items: Items, box: int, class_: int, row: int, column: int, size: tuple[int, int], room: tuple[BinWeights, ...]
) -> tuple[BinWeights, int, BinWeights, int]:
    """`wy` and `wx` of the bin `(row, column)` on a map of this `size`, each followed by its number of entries.

    Shifted weights are written to `room`, with their derivatives by the shift. A NaN offset gives `BROKEN` entries.
    """
    rule, spans, (wy, wx) = items.rule, items.spans, room
    if not rule.has_offset:
        row_indptr, column_indptr = indptr_of(items.weights, box, rule.bin_rows, rule.bin_columns)
        i_range, j_range = advance(row_indptr, row), advance(column_indptr, column)
        wy, wx = _entries_at(items.weights, i_range[0]), _entries_at(items.weights, j_range[0])
        return wy, i_range[1] - i_range[0], wx, j_range[1] - j_range[0]
    part_row, part_column = items.parts[row], items.parts[rule.bin_rows + column]
    shift_x = items.trans_std * items.offset[box, 2 * class_, part_row, part_column]
    shift_y = items.trans_std * items.offset[box, 2 * class_ + 1, part_row, part_column]
    if np.isnan(shift_x) or np.isnan(shift_y):
        return wy, BROKEN, wx, BROKEN
    height, width = spans[box, 0, BIN_SIZE], spans[box, 1, BIN_SIZE]
    top = np.float32(row) * height + spans[box, 0, START] + shift_y * spans[box, 0, EXTENT]
    left = np.float32(column) * width + spans[box, 1, START] + shift_x * spans[box, 1, EXTENT]
    if rule.kind == ALIGNED:
        row_count = _shifted_aligned_bin(top, height, rule.samples, size[0], wy)
        return wy, row_count, wx, _shifted_aligned_bin(left, width, rule.samples, size[1], wx)
    row_count = _shifted_bin(top, height, rule.samples, size[0], wy)
    return wy, row_count, wx, _shifted_bin(left, width, rule.samples, size[1], wx)


@inlined
def support_of(wy: BinWeights, rows: int, wx: BinWeights, columns: int) -> Window:
    """The window that an item reads. It must have entries on both axes."""
    top, left = int(np.int64(wy.indices[0])), int(np.int64(wx.indices[0]))
    return Window(top, left, wy.indices[rows - 1] + 1 - top, wx.indices[columns - 1] + 1 - left)


@inlined
def _entries_at(weights: AxisWeights, entry: int) -> BinWeights:
    """Without offsets nothing uses the derivatives, so any pointer will do for them."""
    values = advance(address(weights.values), entry)
    return BinWeights(advance(address(weights.indices), entry), values, values)


@inlined
def _unshifted_bin(rule: Rule, box_start: Real, size: Real, bin: int, length: int, out: BinWeights) -> int:
    """Write a bin's entries along one axis, and return their number. So do the functions below."""
    low, high = np.float32(bin) * size, np.float32(bin + 1) * size
    if rule.kind == WHOLE_PIXELS:
        return _whole_pixels(np.floor(low) + box_start, np.ceil(high) + box_start, length - 1, out)
    if rule.kind == MXNET_WHOLE_PIXELS:
        return _whole_pixels(np.floor(low + box_start), np.ceil(high + box_start), length, out)
    return sample_bin(low + box_start, size, rule.samples, length, out, False)


@inlined
def _whole_pixels(low: Real, high: Real, limit: int, out: BinWeights) -> int:
    zero, highest = np.float32(0), np.float32(limit)
    low, high = min(max(low, zero), highest), min(max(high, zero), highest)
    weight = np.float32(1) / (high - low)
    for entry in range(int(high - low)):
        no_unroll()
        out.indices[entry], out.values[entry] = int(low) + entry, weight
    return max(int(high - low), 0)


@inlined
def _shifted_bin(start: Real, size: Real, samples: int, length: int, out: BinWeights) -> int:
    """Samples start at the bin's corner. Those over half a pixel off the map are left out of the mean."""
    step, half = size / np.float32(samples), np.float32(0.5)
    count = accepted = 0
    for sample in range(samples):
        accepted += -half <= start + np.float32(sample) * step <= np.float32(length) - half
    one = np.float32(0) * size + np.float32(1)  # in the type of the geometry
    inv_count = one / np.float32(accepted)
    for sample in range(samples):
        coordinate = start + np.float32(sample) * step
        if -half <= coordinate <= np.float32(length) - half:
            count = _add_sample(coordinate, inv_count, length, out, count, False)
    return count


@helper
def _shifted_aligned_bin(start: Real, size: Real, ratio: int, length: int, out: BinWeights) -> int:
    """The samples of `roi_align`. One that is not clamped to the map's edge moves with the bin."""
    samples, sample, step, steps = rising_samples(start, size, ratio, length)
    count = 0
    for _ in range(steps):
        no_unroll()
        coordinate = start + (sample + np.float32(0.5)) * size / samples
        if -1 <= coordinate <= length and sample < samples:
            count = _add_sample(coordinate, np.float32(1) / samples, length, out, count, 0 <= coordinate < length - 1)
        sample += step
    return count


@inlined
def _add_sample(coordinate: Real, inv_count: Real, length: int, out: BinWeights, count: int, moves: bool) -> int:
    """On a whole coordinate a sample has the forward difference if it `moves`, and else a derivative of zero."""
    entry, fraction = merge_sample(coordinate, inv_count, length, out, count)
    moves |= fraction > 0
    dweight_dshift = inv_count if moves else np.float32(0)
    out.derivatives[count] = out.derivatives[count + 1] = 0
    out.derivatives[entry] -= dweight_dshift
    out.derivatives[entry + 1] += dweight_dshift
    return max(count, entry + 1 + moves)
