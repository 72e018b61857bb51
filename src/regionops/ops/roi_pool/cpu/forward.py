"""Finding each bin's largest value and its cell, one vector of channels at a time."""

import numpy as np

from regionops.ops.common.cpu.jobs import Groups, channels_first, job_of, rows_of, run_jobs, sum_type
from regionops.ops.common.pooling import BROKEN
from regionops.ops.roi_pool.cpu.edges import cells_of, edges_of, find_edges
from regionops.ops.roi_pool.shapes import Inputs, Outputs, OutputsWithArgmax, PoolOptions
from regionops.runtime.cpu import packing, simd
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import Constant, helper, inlined, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.packing import PackedBuffer, Window
from regionops.runtime.cpu.simd import Vector, address, advance, load, store, where_greater, where_nan

# With few lanes, finding values and winners together is a third faster. With many it would run out of AVX2's registers.
_LANES_IN_ONE_PASS = 8


@kernel
def take_maxima(
    first: int,
    last: int,
    groups: Groups,
    space: HostArray,
    tile: HostArray,
    winner_tile: HostArray,
    maps: HostArray,
    pooled: HostArray,
    edges: HostArray,
    winners: HostArray,
    block: Constant,
) -> None:
    lanes = block.value
    _, channels, bin_rows, bin_columns = pooled.shape
    all_bins, width = Window(0, 0, bin_rows, bin_columns), maps.shape[3]
    zero, nobody = simd.zeros(address(space), lanes), simd.full(simd.zeros(address(winner_tile), lanes), -1)
    prefetches = lanes > 1 and not packing.is_streamed(pooled)
    for number in range(first, last):
        slab, start, stop = job_of(number, groups, space, channels, lanes)
        loaded, has_nan = 0, False
        empty = simd.full(zero, np.nan) if slab.image == BROKEN else zero
        for position in range(start, stop):
            poll_interrupt()
            box = groups.order[position]
            box_top, box_bottom = rows_of(groups, box, slab)
            unseen = max(loaded, box_top)
            loaded = packing.load_rows(maps, slab, loaded, box_top, box_bottom)
            # One look at each row spares every bin the test for NaN.
            has_nan |= _has_nan(slab, unseen, loaded)
            rows, columns = edges_of(edges, box, bin_rows)
            for bin_row in range(bin_rows):
                for bin_column in range(bin_columns):
                    bin = bin_row * bin_columns + bin_column
                    if prefetches:
                        packing.prefetch_part(pooled, box, slab.channel, bin, lanes)
                    cells = cells_of(rows, columns, bin_row, bin_column)
                    best, winner = empty, nobody
                    if cells.rows > 0 and cells.columns > 0:
                        if not len(winners):
                            best = _maximum(slab, cells, width, zero, nobody)[0]
                        elif lanes <= _LANES_IN_ONE_PASS:
                            best, winner = _maximum(slab, cells, width, zero, nobody)
                        else:
                            best = _maximum(slab, cells, width, zero, nobody)[0]
                            winner = _first_holder(slab, cells, width, best, nobody)
                        if has_nan:
                            best, winner = _nans_win(slab, cells, width, best, winner)
                    store(address(tile), bin * lanes, best)
                    if len(winners):
                        if prefetches:
                            packing.prefetch_part(winners, box, slab.channel, bin, lanes)
                        store(address(winner_tile), bin * lanes, winner)
            packing.unpack(address(tile), lanes, pooled, box, slab.channel, all_bins)
            if len(winners):
                packing.unpack(address(winner_tile), lanes, winners, box, slab.channel, all_bins)


@helper
def _has_nan(slab: PackedBuffer, top: int, bottom: int) -> bool:
    found = False
    for row in range(top, bottom):
        values = advance(packing.row_of(slab, row), slab.window.left * slab.lanes)
        for offset in range(slab.window.columns * slab.lanes):
            found |= values[offset] != values[offset]
    return found


@inlined
def _maximum(slab: PackedBuffer, cells: Window, width: int, like: Vector, like_winner: Vector) -> tuple[Vector, Vector]:
    """The largest of the values that are numbers, and its first cell. That costs nothing if it goes unused."""
    best, winner = simd.full(like, -np.inf), simd.full(like_winner, cells.top * width + cells.left)
    for row in range(cells.top, cells.top + cells.rows):
        line = packing.row_of(slab, row)
        for column in range(cells.left, cells.left + cells.columns):
            simd.keep_rolled()
            values = load(line, column * slab.lanes, like)
            winner = where_greater(values, best, simd.full(winner, row * width + column), winner)
            best = where_greater(values, best, values, best)
    return best, winner


@inlined
def _first_holder(slab: PackedBuffer, cells: Window, width: int, best: Vector, winner: Vector) -> Vector:
    """The first cell that holds the largest value."""
    for row in range(cells.top + cells.rows - 1, cells.top - 1, -1):
        line = packing.row_of(slab, row)
        for column in range(cells.left + cells.columns - 1, cells.left - 1, -1):
            simd.keep_rolled()
            values = load(line, column * slab.lanes, best)
            winner = where_greater(best, values, winner, simd.full(winner, row * width + column))
    return winner


@inlined
def _nans_win(slab: PackedBuffer, cells: Window, width: int, best: Vector, winner: Vector) -> tuple[Vector, Vector]:
    for row in range(cells.top + cells.rows - 1, cells.top - 1, -1):
        line = packing.row_of(slab, row)
        for column in range(cells.left + cells.columns - 1, cells.left - 1, -1):
            simd.keep_rolled()
            values = load(line, column * slab.lanes, best)
            winner = where_nan(values, simd.full(winner, row * width + column), winner)
            best = where_nan(values, values, best)
    return best, winner


_NO_WINNERS = np.empty((0, 0, 0, 0), np.int32)


def forward(options: PoolOptions, threads: int, x: Inputs[HostArray], out: Outputs[HostArray]) -> None:
    forward_with_argmax(options, threads, x, OutputsWithArgmax(out.output, _NO_WINNERS))


def forward_with_argmax(
    options: PoolOptions, threads: int, x: Inputs[HostArray], out: OutputsWithArgmax[HostArray]
) -> None:
    (input, boxes), (pooled, winners) = x, out
    maps, pooled = channels_first(input, options.layout), channels_first(pooled, options.layout)
    regions, edges, reads = find_edges(options, boxes, maps.shape)
    lanes, tiles = _lanes_and_tiles(pooled)
    arguments = maps, pooled, edges, channels_first(winners, "NHWC"), Constant(lanes)
    run_jobs(take_maxima, threads, regions, regions.order(), *arguments, reads=reads, lanes=lanes, scratch=tiles)


def _lanes_and_tiles(pooled: HostArray) -> tuple[int, list[tuple[int, type]]]:
    """A slab's lanes, and the sizes and types of the tiles for one box's values and winners."""
    dtype, (_, channels, rows, columns) = sum_type(pooled), pooled.shape
    lanes = packing.lanes_for(channels, dtype.itemsize)
    return lanes, [(rows * columns * lanes, dtype.type), (rows * columns * lanes, np.int32)]
