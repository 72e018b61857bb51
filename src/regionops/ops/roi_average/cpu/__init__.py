"""RoI align and precise RoI pooling on the CPU, one vector of channels at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from regionops.ops.regions.arguments import BROKEN, PADDING
from regionops.ops.regions.cpu import Groups, Regions, channels_first, in_place, job_of, rows_of, run_jobs
from regionops.ops.regions.cpu.in_place import Reading, Taps
from regionops.ops.roi_average.cpu.taps import find_taps
from regionops.ops.roi_average.options import Averaging, SingleMap
from regionops.runtime.cpu import simd, slabs
from regionops.runtime.cpu.interrupts import checkpoint
from regionops.runtime.cpu.jit import Constant, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.simd import address, advance, load, multiply_add, store
from regionops.runtime.cpu.slabs import Window
from regionops.runtime.spec import ceil_divide

# A bin's rows of more taps are summed apart, since one running sum of a million cells would lose two digits. A second
# sum does not fit in the registers, so short rows do without.
_LONG_ROW = 16


class _Level(NamedTuple):
    maps: HostArray
    regions: Regions
    reading: Reading
    order: HostArray
    """Of the boxes that belong to this level."""


def forward(options: Averaging, threads: int, *arrays: HostArray) -> None:
    *inputs, boxes, pooled = arrays
    for level in _levels(options, inputs, boxes):
        _average(threads, channels_first(pooled, options.layout), *level)


def _average(
    threads: int, pooled: HostArray, maps: HostArray, regions: Regions, reading: Reading, order: HostArray
) -> None:
    def through_slabs(part: slice) -> None:
        run_jobs(average_bins, threads, regions, order[part], maps, pooled, reading.taps)

    in_place.average(threads, maps, pooled, reading, order, _LONG_ROW, through_slabs)


def map_gradient(options: Averaging, threads: int, gradient: HostArray, boxes: HostArray, *results: HostArray) -> None:
    for level in _levels(options, results, boxes):
        _spread(threads, channels_first(gradient, options.layout), *level)


def _spread(
    threads: int, gradient: HostArray, maps: HostArray, regions: Regions, reading: Reading, order: HostArray
) -> None:
    def through_slabs(part: slice) -> None:
        run_jobs(spread_bins, threads, regions, order[part], maps, gradient, reading.taps, writes_maps=True)

    in_place.spread(threads, maps, gradient, reading, order, through_slabs)


def _levels(options: Averaging, pyramid: Sequence[HostArray], boxes: HostArray) -> Iterator[_Level]:
    levels = options.levels()
    if len(levels) > 1:
        with np.errstate(all="ignore"):
            areas = (boxes[:, 3] - boxes[:, 1]) * (boxes[:, 4] - boxes[:, 2])
        chosen = np.sum([areas >= boxes.dtype.type(level.least_area) for level in levels[1:]], 0)
    for number, level in enumerate(levels):
        maps = channels_first(pyramid[number], options.layout)
        own = boxes if len(levels) == 1 else np.where(chosen[:, None] == number, boxes, boxes.dtype.type(PADDING))
        regions, reading = find_taps(options, level.scale, own, maps.shape)
        order = regions.order()
        yield _Level(maps, regions, reading, order if len(levels) == 1 else order[chosen[order] == number])


def box_gradient(
    options: SingleMap, threads: int, gradient: HostArray, input: HostArray, boxes: HostArray, result: HostArray
) -> None:
    maps, gradient = channels_first(input, options.layout), channels_first(gradient, options.layout)
    regions, reading = find_taps(options, options.spatial_scale, boxes, maps.shape, with_slopes=True)
    lanes = slabs.lanes_for(maps.shape[1], boxes.itemsize)
    shares = np.zeros((ceil_divide(maps.shape[1], lanes), len(boxes), 5), boxes.dtype)
    # One register's worth of lanes, so that the seven running sums stay in registers.
    folded = Constant(min(lanes, 32 // boxes.itemsize))
    run_jobs(weigh_slopes, threads, regions, regions.order(), maps, gradient, reading.taps, folded, shares)
    with np.errstate(all="ignore"):
        shares.sum(axis=0, out=result)


@kernel
def average_bins(
    first: int,
    last: int,
    groups: Groups,
    block: Constant,
    space: HostArray,
    tile: HostArray,
    maps: HostArray,
    pooled: HostArray,
    taps: Taps,
) -> None:
    lanes = block.value
    _, channels, bin_rows, bin_columns = pooled.shape
    cells, weights = address(taps.cells), address(taps.weights)
    zero = simd.zeros(address(space), lanes)
    for number in range(first, last):
        slab, start, stop = job_of(number, groups, space, channels, lanes)
        loaded = 0
        initial = simd.full(zero, np.nan) if slab.image == BROKEN else zero
        for position in range(start, stop):
            checkpoint()
            box = groups.order[position]
            loaded = slabs.load_rows(maps, slab, loaded, *rows_of(groups, box, slab))
            row_taps = advance(address(taps.starts), box * (bin_rows + bin_columns))
            column_taps = advance(row_taps, bin_rows)
            for bin_row in range(bin_rows):
                for bin_column in range(bin_columns):
                    bin = bin_row * bin_columns + bin_column
                    slabs.prefetch_part(pooled, box, slab.channel, bin, lanes)
                    total = initial
                    for down in range(row_taps[bin_row], row_taps[bin_row + 1]):
                        row = slabs.row_of(slab, cells[down])
                        left, right = column_taps[bin_column], column_taps[bin_column + 1]
                        if right - left > _LONG_ROW:
                            row_total = zero
                            for across in range(left, right):
                                values = load(row, cells[across] * lanes, zero)
                                row_total = multiply_add(weights[across], values, row_total)
                            total = multiply_add(weights[down], row_total, total)
                            continue
                        for across in range(left, right):
                            values = load(row, cells[across] * lanes, zero)
                            total = multiply_add(weights[down] * weights[across], values, total)
                    store(address(tile), bin * lanes, total)
            slabs.unpack(address(tile), lanes, pooled, box, slab.channel, Window(0, 0, bin_rows, bin_columns))


@kernel
def spread_bins(
    first: int,
    last: int,
    groups: Groups,
    block: Constant,
    space: HostArray,
    tile: HostArray,
    maps: HostArray,
    gradient: HostArray,
    taps: Taps,
) -> None:
    lanes = block.value
    _, channels, bin_rows, bin_columns = gradient.shape
    cells, weights = address(taps.cells), address(taps.weights)
    zero = simd.zeros(address(space), lanes)
    for number in range(first, last):
        slab, start, stop = job_of(number, groups, space, channels, lanes)
        flushed = slab.window.top
        for position in range(start, stop):
            checkpoint()
            box, following = groups.order[position], groups.order[min(position + 1, stop - 1)]
            top, bottom = rows_of(groups, box, slab)
            if top == bottom:
                continue
            if bottom > flushed + slab.capacity:
                slabs.flush_rows(slab, maps, flushed, top)
                flushed = top
            slabs.pack(gradient, box, slab.channel, Window(0, 0, bin_rows, bin_columns), address(tile), lanes)
            row_taps = advance(address(taps.starts), box * (bin_rows + bin_columns))
            column_taps = advance(row_taps, bin_rows)
            for bin_row in range(bin_rows):
                for bin_column in range(bin_columns):
                    bin = bin_row * bin_columns + bin_column
                    slabs.prefetch_part(gradient, following, slab.channel, bin, lanes)
                    upstream = load(address(tile), bin * lanes, zero)
                    for down in range(row_taps[bin_row], row_taps[bin_row + 1]):
                        if not top <= cells[down] < bottom:
                            continue
                        row = slabs.row_of(slab, cells[down])
                        for across in range(column_taps[bin_column], column_taps[bin_column + 1]):
                            weight, cell = weights[down] * weights[across], cells[across] * lanes
                            store(row, cell, multiply_add(weight, upstream, load(row, cell, zero)))
        slabs.flush_rows(slab, maps, flushed, slab.window.top + slab.window.rows)


@kernel
def weigh_slopes(
    first: int,
    last: int,
    groups: Groups,
    block: Constant,
    space: HostArray,
    tile: HostArray,
    maps: HostArray,
    gradient: HostArray,
    taps: Taps,
    folded: Constant,
    shares: HostArray,
) -> None:
    """Each block of channels' share of each box's gradient."""
    lanes = block.value
    _, channels, bin_rows, bin_columns = gradient.shape
    cells, weights, slopes = address(taps.cells), address(taps.weights), address(taps.slopes)
    wide, zero = simd.zeros(address(space), lanes), simd.zeros(address(space), folded.value)
    for number in range(first, last):
        slab, start, stop = job_of(number, groups, space, channels, lanes)
        loaded = 0
        for position in range(start, stop):
            checkpoint()
            box, following = groups.order[position], groups.order[min(position + 1, stop - 1)]
            loaded = slabs.load_rows(maps, slab, loaded, *rows_of(groups, box, slab))
            slabs.pack(gradient, box, slab.channel, Window(0, 0, bin_rows, bin_columns), address(tile), lanes)
            row_taps = advance(address(taps.starts), box * (bin_rows + bin_columns))
            column_taps = advance(row_taps, bin_rows)
            left = top = right = bottom = zero
            for bin_row in range(bin_rows):
                for bin_column in range(bin_columns):
                    bin = bin_row * bin_columns + bin_column
                    slabs.prefetch_part(gradient, following, slab.channel, bin, lanes)
                    upstream = load(address(tile), bin * lanes, wide)
                    for down in range(row_taps[bin_row], row_taps[bin_row + 1]):
                        row = slabs.row_of(slab, cells[down])
                        weighted = by_left = by_right = zero
                        for across in range(column_taps[bin_column], column_taps[bin_column + 1]):
                            product = simd.folded_product(upstream, load(row, cells[across] * lanes, wide), zero)
                            weighted = multiply_add(weights[across], product, weighted)
                            by_left = multiply_add(slopes[2 * across], product, by_left)
                            by_right = multiply_add(slopes[2 * across + 1], product, by_right)
                        left = multiply_add(weights[down], by_left, left)
                        right = multiply_add(weights[down], by_right, right)
                        top = multiply_add(slopes[2 * down], weighted, top)
                        bottom = multiply_add(slopes[2 * down + 1], weighted, bottom)
            share = advance(address(shares), (slab.channel // lanes * shares.shape[1] + box) * 5)
            share[1], share[2] = simd.lane_sum(left), simd.lane_sum(top)
            share[3], share[4] = simd.lane_sum(right), simd.lane_sum(bottom)
