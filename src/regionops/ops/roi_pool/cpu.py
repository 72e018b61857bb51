"""RoI pool on the CPU, one vector of channels at a time."""

from typing import Any

import numpy as np

from regionops.ops.regions.arguments import BROKEN
from regionops.ops.regions.cpu import Groups, Regions, channels_first, image_of, job_of, run_jobs, scaled_ends
from regionops.ops.roi_pool.api import PoolOptions
from regionops.runtime.cpu import simd, slabs
from regionops.runtime.cpu.jit import Constant, helper, inlined, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.simd import (
    Pointer,
    Vector,
    address,
    advance,
    load,
    store,
    where_greater,
    where_nan,
)
from regionops.runtime.cpu.slabs import Window

_NO_WINNERS = np.empty((0, 0, 0, 0), np.int32)


def forward(
    options: PoolOptions, threads: int, input: HostArray, boxes: HostArray, pooled: HostArray
) -> None:
    forward_with_winners(options, threads, input, boxes, pooled, _NO_WINNERS)


def forward_with_winners(
    options: PoolOptions,
    threads: int,
    input: HostArray,
    boxes: HostArray,
    pooled: HostArray,
    winners: HostArray,
) -> None:
    maps, pooled = channels_first(input, options.layout), channels_first(pooled, options.layout)
    regions, edges = _find_edges(options, boxes, maps.shape)
    winners = channels_first(winners, "NHWC")
    run_jobs(take_maxima, threads, regions, maps, pooled, edges, winners, extra_tiles=(np.int32,))


def map_gradient(
    options: PoolOptions,
    threads: int,
    gradient: HostArray,
    boxes: HostArray,
    winners: HostArray,
    result: HostArray,
) -> None:
    maps, gradient = channels_first(result, options.layout), channels_first(gradient, options.layout)
    regions, _ = _find_edges(options, boxes, maps.shape)
    winners = channels_first(winners, "NHWC")
    run_jobs(
        reward_winners, threads, regions, maps, gradient, winners, writes_maps=True, extra_tiles=(np.int32,)
    )


def _find_edges(
    options: PoolOptions, boxes: HostArray, map_shape: tuple[int, ...]
) -> tuple[Regions, HostArray]:
    """For each box's row bins and then its column bins: the first cell, and the one after the last."""
    bins = options.pooled_height, options.pooled_width
    regions, edges = Regions.empty(len(boxes)), np.zeros((len(boxes), sum(bins), 2), np.int32)
    _fill_edges(boxes, boxes.dtype.type(options.spatial_scale), bins, map_shape, regions, edges)
    return regions, edges


@kernel
def _fill_edges(
    boxes: HostArray,
    scale: Any,
    bins: tuple[int, int],
    shape: tuple[int, ...],
    regions: Regions,
    edges: HostArray,
) -> None:
    real = boxes.dtype.type
    for box in range(len(boxes)):
        regions.images[box] = image_of(boxes, box, shape[0])
        for axis in range(2 if regions.images[box] >= 0 else 0):
            start, end = scaled_ends(boxes, box, axis, scale)
            start, end = _round_half_away(start), _round_half_away(end)
            bin_size = max(end - start + real(1), real(1)) / real(bins[axis])
            slot, length = axis * bins[0], shape[2 + axis]
            for bin in range(bins[axis]):
                edges[box, slot + bin, 0] = min(max(np.floor(real(bin) * bin_size) + start, 0), length)
                edges[box, slot + bin, 1] = min(max(np.ceil(real(bin + 1) * bin_size) + start, 0), length)
            regions.reach[box, axis, 0] = edges[box, slot, 0]
            regions.reach[box, axis, 1] = edges[box, slot + bins[axis] - 1, 1]


@helper
def _round_half_away(value: Any) -> Any:
    whole = np.floor(abs(value))
    whole = whole + np.float32(1) if abs(value) - whole >= 0.5 else whole
    return -whole if value < 0 else whole


@kernel
def take_maxima(
    first: int,
    last: int,
    groups: Groups,
    block: Constant,
    slab: HostArray,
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
    zero, nobody = simd.zeros(address(slab), lanes), simd.full(simd.zeros(address(winner_tile), lanes), -1)
    for number in range(first, last):
        image, start, stop, window, channel = job_of(number, groups, channels, lanes)
        slabs.pack(maps, image, channel, window, address(slab), lanes)
        # One look at the slab spares every bin the test for NaN.
        has_nan = _has_nan(address(slab), window.rows * window.columns * lanes)
        empty = simd.full(zero, np.nan) if image == BROKEN else zero
        for position in range(start, stop):
            box = groups.order[position]
            rows = advance(address(edges), box * (bin_rows + bin_columns) * 2)
            columns = advance(rows, bin_rows * 2)
            for bin_row in range(bin_rows):
                top, bottom = rows[2 * bin_row], rows[2 * bin_row + 1]
                for bin_column in range(bin_columns):
                    left, right = columns[2 * bin_column], columns[2 * bin_column + 1]
                    cells = Window(top, left, bottom - top, right - left)
                    best, winner = empty, nobody
                    if top < bottom and left < right:
                        if len(winners):
                            best, winner = _contest(
                                address(slab), window, cells, maps.shape[3], lanes, zero, nobody
                            )
                        else:
                            best = _maximum(address(slab), window, cells, lanes, zero)
                        if has_nan:
                            best, winner = _nans_win(
                                address(slab), window, cells, maps.shape[3], lanes, best, winner
                            )
                    offset = (bin_row * bin_columns + bin_column) * lanes
                    store(address(tile), offset, best)
                    if len(winners):
                        store(address(winner_tile), offset, winner)
            slabs.unpack(address(tile), lanes, pooled, box, channel, all_bins)
            if len(winners):
                slabs.unpack(address(winner_tile), lanes, winners, box, channel, all_bins)


@helper
def _has_nan(values: Pointer, count: int) -> bool:
    found = False
    for offset in range(count):
        found |= values[offset] != values[offset]
    return found


@inlined
def _maximum(slab: Pointer, window: Window, cells: Window, lanes: int, like: Vector) -> Vector:
    best = simd.full(like, -np.inf)
    for row in range(cells.top, cells.top + cells.rows):
        line = advance(slab, slabs.row_offset(window, row, lanes))
        for column in range(cells.left, cells.left + cells.columns):
            values = load(line, column * lanes, like)
            best = where_greater(values, best, values, best)
    return best


@inlined
def _contest(
    slab: Pointer, window: Window, cells: Window, width: int, lanes: int, like: Vector, index_like: Vector
) -> tuple[Vector, Vector]:
    """The largest value, and the first cell that holds it."""
    best, winner = simd.full(like, -np.inf), simd.full(index_like, cells.top * width + cells.left)
    for row in range(cells.top, cells.top + cells.rows):
        line = advance(slab, slabs.row_offset(window, row, lanes))
        for column in range(cells.left, cells.left + cells.columns):
            values = load(line, column * lanes, like)
            winner = where_greater(values, best, simd.full(winner, row * width + column), winner)
            best = where_greater(values, best, values, best)
    return best, winner


@inlined
def _nans_win(
    slab: Pointer, window: Window, cells: Window, width: int, lanes: int, best: Vector, winner: Vector
) -> tuple[Vector, Vector]:
    """Going backwards leaves the first NaN as the winner."""
    for row in range(cells.top + cells.rows - 1, cells.top - 1, -1):
        line = advance(slab, slabs.row_offset(window, row, lanes))
        for column in range(cells.left + cells.columns - 1, cells.left - 1, -1):
            values = load(line, column * lanes, best)
            winner = where_nan(values, simd.full(winner, row * width + column), winner)
            best = where_nan(values, values, best)
    return best, winner


@kernel
def reward_winners(
    first: int,
    last: int,
    groups: Groups,
    block: Constant,
    slab: HostArray,
    tile: HostArray,
    winner_tile: HostArray,
    maps: HostArray,
    gradient: HostArray,
    winners: HostArray,
) -> None:
    lanes = block.value
    _, channels, bin_rows, bin_columns = gradient.shape
    all_bins = Window(0, 0, bin_rows, bin_columns)
    totals, upstream, chosen = address(slab), address(tile), address(winner_tile)
    for number in range(first, last):
        image, start, stop, window, channel = job_of(number, groups, channels, lanes)
        slabs.clear(totals, window, lanes)
        first_cell, cell_count = window.top * window.columns, np.uint64(window.rows * window.columns)
        for position in range(start, stop):
            box = groups.order[position]
            slabs.pack(gradient, box, channel, all_bins, upstream, lanes)
            slabs.pack(winners, box, channel, all_bins, chosen, lanes)
            for bin in range(bin_rows * bin_columns):
                for lane in range(lanes):
                    cell = chosen[bin * lanes + lane] - first_cell
                    if np.uint64(cell) < cell_count:  # as unsigned, cells before the window are too large
                        totals[cell * lanes + lane] += upstream[bin * lanes + lane]
        slabs.unpack(totals, lanes, maps, image, channel, window)
