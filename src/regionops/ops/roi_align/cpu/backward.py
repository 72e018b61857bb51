"""The gradients of averaging through slabs, one bin and one vector of channels at a time."""

import numpy as np

from regionops.ops.common.cpu.jobs import Groups, Regions, job_of, rows_of, run_jobs, sum_type
from regionops.ops.common.cpu.taps import Reading, Taps
from regionops.runtime.cpu import packing, simd
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import Constant, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.packing import Window
from regionops.runtime.cpu.simd import address, advance, load, multiply_add, store
from regionops.runtime.spec import ceil_divide


def spread(
    threads: int, regions: Regions, order: HostArray, maps: HostArray, gradient: HostArray, reading: Reading
) -> None:
    """Fill the maps' gradient."""
    lanes, tile = _lanes_and_tile(gradient)
    arguments = maps, gradient, reading.taps, Constant(lanes)
    run_jobs(
        spread_bins,
        threads,
        regions,
        order,
        *arguments,
        reads=reading.reads,
        lanes=lanes,
        scratch=[tile],
        writes_maps=True,
    )


def weigh(
    threads: int,
    regions: Regions,
    maps: HostArray,
    gradient: HostArray,
    reading: Reading,
    slopes: HostArray,
    result: HostArray,
) -> None:
    """Fill the boxes' gradient."""
    lanes, tile = _lanes_and_tile(gradient)
    shares = np.zeros((ceil_divide(maps.shape[1], lanes), *result.shape), slopes.dtype)
    # One register's worth of lanes, so that the seven running sums stay in registers.
    folded = Constant(min(lanes, 32 // slopes.itemsize))
    arguments = maps, gradient, reading.taps, slopes, Constant(lanes), folded, shares
    run_jobs(
        weigh_slopes, threads, regions, regions.order(), *arguments, reads=reading.reads, lanes=lanes, scratch=[tile]
    )
    with np.errstate(all="ignore"):
        shares.sum(axis=0, out=result)


def _lanes_and_tile(gradient: HostArray) -> tuple[int, tuple[int, type]]:
    """A slab's lanes, and the size and type of the tile for one box's gradient."""
    dtype, (_, channels, rows, columns) = sum_type(gradient), gradient.shape
    lanes = packing.lanes_for(channels, dtype.itemsize)
    return lanes, (rows * columns * lanes, dtype.type)


@kernel
def spread_bins(
    first: int,
    last: int,
    groups: Groups,
    space: HostArray,
    tile: HostArray,
    maps: HostArray,
    gradient: HostArray,
    taps: Taps,
    block: Constant,
) -> None:
    lanes = block.value
    _, channels, bin_rows, bin_columns = gradient.shape
    cells, weights = address(taps.cells), address(taps.weights)
    zero = simd.zeros(address(space), lanes)
    for number in range(first, last):
        slab, start, stop = job_of(number, groups, space, channels, lanes)
        flushed = slab.window.top
        for position in range(start, stop):
            poll_interrupt()
            box, following = groups.order[position], groups.order[min(position + 1, stop - 1)]
            top, bottom = rows_of(groups, box, slab)
            if top == bottom:
                continue
            if bottom > flushed + slab.capacity:
                packing.flush_rows(slab, maps, flushed, top)
                flushed = top
            packing.pack(gradient, box, slab.channel, Window(0, 0, bin_rows, bin_columns), address(tile), lanes)
            row_taps = advance(address(taps.starts), box * (bin_rows + bin_columns))
            column_taps = advance(row_taps, bin_rows)
            for bin_row in range(bin_rows):
                for bin_column in range(bin_columns):
                    bin = bin_row * bin_columns + bin_column
                    packing.prefetch_part(gradient, following, slab.channel, bin, lanes)
                    upstream = load(address(tile), bin * lanes, zero)
                    for down in range(row_taps[bin_row], row_taps[bin_row + 1]):
                        if not top <= cells[down] < bottom:
                            continue
                        row = packing.row_of(slab, cells[down])
                        for across in range(column_taps[bin_column], column_taps[bin_column + 1]):
                            simd.keep_rolled()
                            weight, cell = weights[down] * weights[across], cells[across] * lanes
                            store(row, cell, multiply_add(weight, upstream, load(row, cell, zero)))
        packing.flush_rows(slab, maps, flushed, slab.window.top + slab.window.rows)


@kernel
def weigh_slopes(
    first: int,
    last: int,
    groups: Groups,
    space: HostArray,
    tile: HostArray,
    maps: HostArray,
    gradient: HostArray,
    taps: Taps,
    tap_slopes: HostArray,
    block: Constant,
    folded: Constant,
    shares: HostArray,
) -> None:
    """Each block of channels' share of each box's gradient."""
    lanes = block.value
    _, channels, bin_rows, bin_columns = gradient.shape
    cells, weights, slopes = address(taps.cells), address(taps.weights), address(tap_slopes)
    wide, zero = simd.zeros(address(space), lanes), simd.zeros(address(space), folded.value)
    for number in range(first, last):
        slab, start, stop = job_of(number, groups, space, channels, lanes)
        loaded = 0
        for position in range(start, stop):
            poll_interrupt()
            box, following = groups.order[position], groups.order[min(position + 1, stop - 1)]
            loaded = packing.load_rows(maps, slab, loaded, *rows_of(groups, box, slab))
            packing.pack(gradient, box, slab.channel, Window(0, 0, bin_rows, bin_columns), address(tile), lanes)
            row_taps = advance(address(taps.starts), box * (bin_rows + bin_columns))
            column_taps = advance(row_taps, bin_rows)
            left = top = right = bottom = zero
            for bin_row in range(bin_rows):
                for bin_column in range(bin_columns):
                    bin = bin_row * bin_columns + bin_column
                    packing.prefetch_part(gradient, following, slab.channel, bin, lanes)
                    upstream = load(address(tile), bin * lanes, wide)
                    for down in range(row_taps[bin_row], row_taps[bin_row + 1]):
                        row = packing.row_of(slab, cells[down])
                        weighted = by_left = by_right = zero
                        for across in range(column_taps[bin_column], column_taps[bin_column + 1]):
                            simd.keep_rolled()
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
