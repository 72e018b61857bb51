"""Turning boxes into weights on the GPU: one sample at a time, or as a table of every bin's band."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.common.cuda.arrays import Boxes, as_boxes
from regionops.ops.common.cuda.tile_index import Bands, TileIndex, Tiles, index_axis, index_image
from regionops.ops.roi_align.cuda.levels import as_coarser, load_box_and_level, sides_of
from regionops.ops.roi_align.shapes import NEARBY_SAMPLES, AnyOptions, Rule
from regionops.runtime.cuda.language import clip, divide, jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Constant, Recipe, Scalar, as_constants
from regionops.runtime.spec import ceil_divide, next_power_of_two

_BLOCK_CELLS = 4
_NEARBY_SAMPLES = tl.constexpr(NEARBY_SAMPLES)


class Weights(NamedTuple):
    """The weight of `cell` in a bin is `table[box * box_stride + origins[entry] + cell]`, inside the bin's band.

    If there are slopes, the derivatives by the box's two coordinates follow, each `plane_stride` further on.
    """

    bands: Bands
    origins: Any
    table: Any
    box_stride: Any
    plane_stride: Any


def tabulate(
    recipe: Recipe,
    options: AnyOptions,
    boxes: Buffer,
    pyramid: Sequence[Buffer],
    pooled: Buffer,
    with_slopes: bool = False,
    tiles: Tiles | None = None,
) -> Weights:
    """With `tiles`, their bands and their index are filled too."""
    images, _, height, width = pyramid[0].shape
    count, _, bin_rows, bin_columns = pooled.shape
    plane = 2 * max(sum(maps.shape[2:]) for maps in pyramid) + 4 * (bin_rows + bin_columns)
    table = recipe.allocate((count, 3 if with_slopes else 1, plane), boxes.dtype)
    bands = tiles.bands if tiles else Bands.allocate(recipe, pooled)
    origins = recipe.allocate(bands.first.shape, "int32")
    weights = Weights(bands, origins, table, Scalar(table.strides[0], "int64"), plane)
    block_bins = min(next_power_of_two(max(bin_rows, bin_columns)), 32)
    recipe.launch(
        fill_weights, 2 * count + (images if tiles else 0), num_warps=ceil_divide(block_bins * _BLOCK_CELLS, 32)
    )(
        weights,
        tiles.index if tiles else Constant(0),
        as_boxes(boxes, options.levels()[0].scale),
        as_constants(options.rule()),
        images,
        height,
        width,
        as_coarser(options, pyramid),
        BIN_ROWS=bin_rows,
        BIN_COLUMNS=bin_columns,
        WITH_SLOPES=with_slopes,
        WITH_INDEX=tiles is not None,
        BLOCK_BINS=block_bins,
        BLOCK_CELLS=_BLOCK_CELLS,
    )
    return weights


@jit
def fill_weights(
    weights: Weights,
    index: TileIndex,
    boxes: Boxes,
    rule: Rule,
    images: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    coarser: tl.tuple,
    BIN_ROWS: tl.constexpr,
    BIN_COLUMNS: tl.constexpr,
    WITH_SLOPES: tl.constexpr,
    WITH_INDEX: tl.constexpr,
    BLOCK_BINS: tl.constexpr,
    BLOCK_CELLS: tl.constexpr,
) -> None:
    """One program fills in one axis of one box. With an index, the first ones have an image each."""
    pdl_wait()
    program = tl.program_id(0)
    if WITH_INDEX:
        if program < images:
            index_image(index, boxes, program)
            return
        program -= images
    box, is_rows = program // 2, program % 2 == 0
    level, image, top, left, bottom, right = load_box_and_level(boxes, box, images, coarser)
    height, width = sides_of(level, height, width, coarser)
    tl.store(weights.bands.images + box, tl.where(image < 0, image, level * images + image), is_rows)
    bins, length = tl.where(is_rows, BIN_ROWS, BIN_COLUMNS), tl.where(is_rows, height, width)
    start, size, stretches = divide_axis(rule, tl.where(is_rows, top, left), tl.where(is_rows, bottom, right), bins)
    samples = tl.ceil(size) if rule.samples == 0 else tl.full((), rule.samples, size.dtype)
    entries = box.to(tl.int64) * (BIN_ROWS + BIN_COLUMNS) + tl.where(is_rows, 0, BIN_ROWS)

    for first_bin in range(0, bins, BLOCK_BINS):
        bin = first_bin + tl.arange(0, BLOCK_BINS)[:, None]
        bin_start = start + bin * size
        first, stop = _band(rule, bin_start, size, samples, length)
        stop = tl.where((image >= 0) & (bin < bins), stop, 0)
        # Bands overlap their neighbours', so even and odd bins take separate lines, each moved on by two a bin.
        rank = tl.where(size < 0, bins - 1 - bin, bin)
        origin = tl.where(is_rows, 0, 2 * (height + 2 * BIN_ROWS)) + rank % 2 * (length + 2 * bins) + 2 * rank
        tl.store(weights.bands.first + entries + bin, first, bin < bins)
        tl.store(weights.bands.stop + entries + bin, stop, bin < bins)
        tl.store(weights.origins + entries + bin, origin, bin < bins)

        for step in range(0, tl.max(stop - first), BLOCK_CELLS):
            cell = first + step + tl.arange(0, BLOCK_CELLS)[None, :]
            if rule.precise:
                weight, by_shift, by_size = _integrated(bin_start, size, cell.to(size.dtype))
            else:
                weight, by_shift, by_size = _sampled(rule, bin_start, size, samples, length, cell.to(size.dtype))
            place = weights.table + box * weights.box_stride + origin + cell
            tl.store(place, weight, cell < stop)
            if WITH_SLOPES:
                by_end = tl.where(stretches, (bin * by_shift + by_size) / bins, 0)
                tl.store(place + weights.plane_stride, (by_shift - by_end) * boxes.scale, cell < stop)
                tl.store(place + 2 * weights.plane_stride, by_end * boxes.scale, cell < stop)
    if WITH_INDEX:
        index_axis(index, weights.bands, box, is_rows, entries, bins)


@jit
def load_band(weights: Weights, box: tl.tensor, entry: tl.tensor, mask: tl.tensor, ENTRIES: tl.constexpr) -> tl.tensor:
    """A bin's first cell and the one after its last, and a pointer to where the weight of cell 0 would be."""
    entry = box.to(tl.int64) * ENTRIES + entry
    first, stop = tl.load(weights.bands.first + entry, mask, 0), tl.load(weights.bands.stop + entry, mask, 0)
    return first, stop, weights.table + box * weights.box_stride + tl.load(weights.origins + entry, mask, 0)


@jit
def divide_axis(rule: Rule, start: tl.tensor, end: tl.tensor, bins: tl.tensor) -> tl.tensor:
    """Where the first bin starts, the bins' size, and whether that size follows the box's ends."""
    start, end = start - rule.offset, end - rule.offset
    return (start, divide(tl.maximum(end - start, rule.smallest_extent), bins), end - start >= rule.smallest_extent)


@jit
def place_samples(bin_start: tl.tensor, size: tl.tensor, length: tl.tensor, SAMPLES: tl.constexpr) -> tl.tensor:
    """For each of a bin's samples, in rising order: its position on the map, and 1 if it counts or else 0."""
    samples: tl.tuple = ()
    for rank in tl.static_range(SAMPLES):
        distance = tl.where(size < 0, SAMPLES - rank - 0.5, rank + 0.5).to(size.dtype) * size
        # Dividing by a power of two is exact either way, and multiplying is much cheaper.
        position = bin_start + (distance * (1 / SAMPLES) if SAMPLES & (SAMPLES - 1) == 0 else divide(distance, SAMPLES))
        samples += ((clip(position, 0, length - 1), ((position >= -1) & (position <= length)).to(size.dtype)),)
    return samples


@jit
def next_tap(samples: tl.tensor, tap: tl.tensor, previous: tl.tensor) -> tl.tensor:
    """The cell and weight of a bin's tap. Each sample brings two, and no cell comes twice, so the last may be idle."""
    own = samples[0][0]
    for rank in tl.static_range(1, len(samples)):
        own = tl.where(tap // 2 == rank, samples[rank][0], own)
    cell = tl.maximum(own.to(tl.int32) + tap % 2, previous + 1)
    weight = tl.zeros_like(own)
    for rank in tl.static_range(len(samples)):
        weight += tl.maximum(samples[rank][1] - tl.abs(samples[rank][0] - cell), 0)
    return cell, weight


@jit
def count_taps(size: tl.tensor, SAMPLES: tl.constexpr) -> tl.tensor:
    """How many taps a bin can need. Samples close together share cells; a quarter cell allows for rounding."""
    return tl.minimum(tl.abs(size) * ((SAMPLES - 1) / SAMPLES) + 3.25, 2 * SAMPLES).to(tl.int32)


@jit
def _read_at(position: tl.tensor, length: tl.tensor) -> tl.tensor:
    inside = clip(position, 0, length - 1)
    below = tl.floor(inside)
    return (position >= -1) & (position <= length), below, inside - below


@jit
def _band(rule: Rule, bin_start: tl.tensor, size: tl.tensor, samples: tl.tensor, length: tl.tensor) -> tl.tensor:
    if rule.precise:
        low, high = bin_start, bin_start + size
    else:
        first = bin_start + divide(0.5 * size, tl.maximum(samples, 1))
        last = bin_start + divide((samples - 1 + 0.5) * size, tl.maximum(samples, 1))
        # In a bin of over 2^64 cells the last position overflows, and the band would take in all later bins.
        low, high = tl.minimum(first, last), tl.minimum(tl.maximum(first, last), bin_start + tl.abs(size))
    stop = tl.where(samples > 0, tl.minimum(clip(high, 0, length).to(tl.int32) + 2, length), 0)
    return clip(low, 0, length - 1).to(tl.int32), tl.where((high >= -1) & (low <= length), stop, 0)


@jit
def _sampled(
    rule: Rule, bin_start: tl.tensor, size: tl.tensor, samples: tl.tensor, length: tl.tensor, cell: tl.tensor
) -> tl.tensor:
    """A cell's weight in a bin, and its derivatives by the bin's position and by the bin's size."""
    number, weight = tl.zeros_like(cell), tl.zeros_like(cell)
    by_shift, by_size = tl.zeros_like(cell), tl.zeros_like(cell)
    steps = rule.samples
    if rule.samples == 0:
        before = (cell - 1 - bin_start) * (samples / size) - 0.5
        number = tl.where(before > 0, tl.minimum(tl.floor(before), samples - 1), 0)
        steps = tl.minimum(samples, _NEARBY_SAMPLES).to(tl.int32)
    for _ in range(steps):
        position = bin_start + divide((number + 0.5) * size, samples)
        accepted, below, fraction = _read_at(position, length)
        counts = accepted & (number < samples) & (below <= cell) & (cell <= below + 1)
        weight += tl.where(counts, tl.where(cell == below, 1 - fraction, fraction), 0)
        slope = tl.where(counts & (position >= 0) & (position < length - 1), 2 * (cell - below) - 1, 0)
        by_shift += slope
        by_size += slope * ((number + 0.5) / samples)
        number += 1
    return divide(weight, samples), by_shift / samples, by_size / samples


@jit
def _integrated(bin_start: tl.tensor, size: tl.tensor, cell: tl.tensor) -> tl.tensor:
    """The mean over a bin of a cell's tent, and its derivatives by the bin's position and by the bin's size.

    It is summed from the bin's overlaps with the tent's two sides, which keeps its digits in a small bin.
    """
    start = bin_start - cell
    rising = clip(tl.minimum(-start, start + 1 + size), 0, tl.minimum(size, 1))
    falling = clip(tl.minimum(1 - start, start + size), 0, tl.minimum(size, 1))
    rising_from, falling_from = tl.maximum(start, -1), tl.maximum(start, 0)
    rising_share, falling_share = divide(rising, size), divide(falling, size)
    weight = rising_share * (1 + rising_from + 0.5 * rising) + falling_share * (1 - falling_from - 0.5 * falling)
    by_size = rising_share * (rising_from - start + 0.5 * rising)
    by_size -= falling_share * (falling_from - start + 0.5 * falling)
    return weight, rising_share - falling_share, divide(by_size, size)
