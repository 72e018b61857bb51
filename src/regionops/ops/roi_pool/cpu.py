"""RoI pool on the CPU, one vector of channels at a time."""

from typing import Any

import numpy as np

from regionops.ops.regions.arguments import BROKEN
from regionops.ops.regions.cpu import (
    Groups,
    Regions,
    channels_first,
    image_of,
    job_of,
    round_half_away,
    rows_of,
    run_jobs,
    scaled_ends,
)
from regionops.ops.roi_pool.api import PoolOptions
from regionops.runtime.cpu import simd, slabs
from regionops.runtime.cpu.interrupts import checkpoint
from regionops.runtime.cpu.jit import Constant, helper, inlined, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.simd import Vector, address, advance, load, store, where_greater, where_nan
from regionops.runtime.cpu.slabs import Slab, Window

_NO_WINNERS = np.empty((0, 0, 0, 0), np.int32)


def forward(options: PoolOptions, threads: int, input: HostArray, boxes: HostArray, pooled: HostArray) -> None:
    forward_with_winners(options, threads, input, boxes, pooled, _NO_WINNERS)


def forward_with_winners(
    options: PoolOptions, threads: int, input: HostArray, boxes: HostArray, pooled: HostArray, winners: HostArray
) -> None:
    maps, pooled = channels_first(input, options.layout), channels_first(pooled, options.layout)
    regions, edges = _find_edges(options, boxes, maps.shape)
    winners = channels_first(winners, "NHWC")
    run_jobs(take_maxima, threads, regions, regions.order(), maps, pooled, edges, winners, extra_tiles=(np.int32,))


def map_gradient(
    options: PoolOptions, threads: int, gradient: HostArray, boxes: HostArray, winners: HostArray, result: HostArray
) -> None:
    maps, gradient = channels_first(result, options.layout), channels_first(gradient, options.layout)
    regions, _ = _find_edges(options, boxes, maps.shape)
    winners = channels_first(winners, "NHWC")
    run_jobs(
        reward_winners,
        threads,
        regions,
        regions.order(),
        maps,
        gradient,
        winners,
        writes_maps=True,
        extra_tiles=(np.int32,),
    )


def _find_edges(options: PoolOptions, boxes: HostArray, map_shape: tuple[int, ...]) -> tuple[Regions, HostArray]:
    """For each box's row bins and then its column bins: the first cell, and the one after the last."""
    bins = options.pooled_height, options.pooled_width
    regions, edges = Regions.empty(len(boxes)), np.zeros((len(boxes), sum(bins), 2), np.int32)
    _fill_edges(boxes, boxes.dtype.type(options.spatial_scale), bins, map_shape, regions, edges)
    return regions, edges


@kernel
def _fill_edges(
    boxes: HostArray, scale: Any, bins: tuple[int, int], shape: tuple[int, ...], regions: Regions, edges: HostArray
) -> None:
    real = boxes.dtype.type
    for box in range(len(boxes)):
        regions.images[box] = image_of(boxes, box, shape[0])
        for axis in range(2 if regions.images[box] >= 0 else 0):
            start, end = scaled_ends(boxes, box, axis, scale)
            start, end = round_half_away(start), round_half_away(end)
            bin_size = max(end - start + real(1), real(1)) / real(bins[axis])
            slot, length = axis * bins[0], shape[2 + axis]
            for bin in range(bins[axis]):
                edges[box, slot + bin, 0] = min(max(np.floor(real(bin) * bin_size) + start, 0), length)
                edges[box, slot + bin, 1] = min(max(np.ceil(real(bin + 1) * bin_size) + start, 0), length)
            regions.reach[box, axis, 0] = edges[box, slot, 0]
            regions.reach[box, axis, 1] = edges[box, slot + bins[axis] - 1, 1]


@kernel
def take_maxima(
    first: int,
    last: int,
    groups: Groups,
    block: Constant,
    space: HostArray,
    tile: HostArray,
    winner_tile: HostArray,
    maps: HostArray,
    pooled: HostArray,
    edges: HostArray,
    winners: HostArray,
) -> None:
    lanes = block.value
    _, channels, bin_rows, bin_columns = pooled.shape
    all_bins = Window(0, 0, bin_rows, bin_columns)
    zero, nobody = simd.zeros(address(space), lanes), simd.full(simd.zeros(address(winner_tile), lanes), -1)
    for number in range(first, last):
        slab, start, stop = job_of(number, groups, space, channels, lanes)
        loaded, has_nan = 0, False
        empty = simd.full(zero, np.nan) if slab.image == BROKEN else zero
        for position in range(start, stop):
            checkpoint()
            box = groups.order[position]
            box_top, box_bottom = rows_of(groups, box, slab)
            unseen = max(loaded, box_top)
            loaded = slabs.load_rows(maps, slab, loaded, box_top, box_bottom)
            # One look at each row spares every bin the test for NaN.
            has_nan |= _has_nan(slab, unseen, loaded)
            rows = advance(address(edges), box * (bin_rows + bin_columns) * 2)
            columns = advance(rows, bin_rows * 2)
            for bin_row in range(bin_rows):
                top, bottom = rows[2 * bin_row], rows[2 * bin_row + 1]
                for bin_column in range(bin_columns):
                    bin = bin_row * bin_columns + bin_column
                    slabs.prefetch_part(pooled, box, slab.channel, bin, lanes)
                    left, right = columns[2 * bin_column], columns[2 * bin_column + 1]
                    cells = Window(top, left, bottom - top, right - left)
                    best, winner = empty, nobody
                    if top < bottom and left < right:
                        best = _maximum(slab, cells, zero)
                        if len(winners):
                            winner = _first_holder(slab, cells, maps.shape[3], best, nobody)
                        if has_nan:
                            best, winner = _nans_win(slab, cells, maps.shape[3], best, winner)
                    store(address(tile), bin * lanes, best)
                    if len(winners):
                        slabs.prefetch_part(winners, box, slab.channel, bin, lanes)
                        store(address(winner_tile), bin * lanes, winner)
            slabs.unpack(address(tile), lanes, pooled, box, slab.channel, all_bins)
            if len(winners):
                slabs.unpack(address(winner_tile), lanes, winners, box, slab.channel, all_bins)


@helper
def _has_nan(slab: Slab, top: int, bottom: int) -> bool:
    found = False
    for row in range(top, bottom):
        values = advance(slabs.row_of(slab, row), slab.window.left * slab.lanes)
        for offset in range(slab.window.columns * slab.lanes):
            found |= values[offset] != values[offset]
    return found


@inlined
def _maximum(slab: Slab, cells: Window, like: Vector) -> Vector:
    """The largest of the values that are numbers."""
    best = simd.full(like, -np.inf)
    for row in range(cells.top, cells.top + cells.rows):
        line = slabs.row_of(slab, row)
        for column in range(cells.left, cells.left + cells.columns):
            values = load(line, column * slab.lanes, like)
            best = where_greater(values, best, values, best)
    return best


@inlined
def _first_holder(slab: Slab, cells: Window, width: int, best: Vector, winner: Vector) -> Vector:
    """The first cell that holds the largest value. A second pass is faster than one that runs out of registers."""
    for row in range(cells.top + cells.rows - 1, cells.top - 1, -1):
        line = slabs.row_of(slab, row)
        for column in range(cells.left + cells.columns - 1, cells.left - 1, -1):
            values = load(line, column * slab.lanes, best)
            winner = where_greater(best, values, winner, simd.full(winner, row * width + column))
    return winner


@inlined
def _nans_win(slab: Slab, cells: Window, width: int, best: Vector, winner: Vector) -> tuple[Vector, Vector]:
    for row in range(cells.top + cells.rows - 1, cells.top - 1, -1):
        line = slabs.row_of(slab, row)
        for column in range(cells.left + cells.columns - 1, cells.left - 1, -1):
            values = load(line, column * slab.lanes, best)
            winner = where_nan(values, simd.full(winner, row * width + column), winner)
            best = where_nan(values, values, best)
    return best, winner


@kernel
def reward_winners(
    first: int,
    last: int,
    groups: Groups,
    block: Constant,
    space: HostArray,
    tile: HostArray,
    winner_tile: HostArray,
    maps: HostArray,
    gradient: HostArray,
    winners: HostArray,
) -> None:
    lanes = block.value
    _, channels, bin_rows, bin_columns = gradient.shape
    all_bins = Window(0, 0, bin_rows, bin_columns)
    totals, upstream, chosen = address(space), address(tile), address(winner_tile)
    for number in range(first, last):
        slab, start, stop = job_of(number, groups, space, channels, lanes)
        flushed, width = slab.window.top, slab.window.columns
        for position in range(start, stop):
            checkpoint()
            box, following = groups.order[position], groups.order[min(position + 1, stop - 1)]
            top, bottom = rows_of(groups, box, slab)
            if top == bottom:
                continue
            if bottom > flushed + slab.capacity:
                slabs.flush_rows(slab, maps, flushed, top)
                flushed = top
            slabs.pack(gradient, box, slab.channel, all_bins, upstream, lanes)
            slabs.pack(winners, box, slab.channel, all_bins, chosen, lanes)
            # The box's rows are one run of cells in the map. In the slab, the run may wrap around once.
            first_cell, cell_count = top * width, np.uint64((bottom - top) * width)
            ring = slab.capacity * width
            shift = (top - slab.window.top) % slab.capacity * width
            for bin in range(bin_rows * bin_columns):
                slabs.prefetch_part(gradient, following, slab.channel, bin, lanes)
                slabs.prefetch_part(winners, following, slab.channel, bin, lanes)
                for lane in range(lanes):
                    cell = chosen[bin * lanes + lane] - first_cell
                    if np.uint64(cell) < cell_count:  # as unsigned, earlier cells and -1 are too large
                        place = cell + shift if cell + shift < ring else cell + shift - ring
                        totals[place * lanes + lane] += upstream[bin * lanes + lane]
        slabs.flush_rows(slab, maps, flushed, slab.window.top + slab.window.rows)
