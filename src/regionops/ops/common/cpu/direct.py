"""Averaging and its gradient straight on the maps, for calls that touch too little of them to pay for a slab.

The sums run in the order of the slab kernels', so the choice between the two changes no bit.
"""

import functools
from typing import NamedTuple

import numpy as np

from regionops.ops.common.cpu import strategy
from regionops.ops.common.cpu.jobs import run_in_parallel
from regionops.ops.common.cpu.strategy import Way
from regionops.ops.common.cpu.taps import Reading, Taps
from regionops.ops.common.pooling import BROKEN
from regionops.runtime.cpu import simd, threads
from regionops.runtime.cpu.clearing import clear
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import Constant, inlined, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.moves import TRANSPOSE_SIDE
from regionops.runtime.cpu.simd import address, advance, gather, multiply_add, scatter
from regionops.runtime.spec import ceil_divide

_ONE_LANE, _FOUR_LANES = Constant(1), Constant(4)

# In cells copied to a slab: the cost in place of reading one, of adding to one and of a bin; the Python around slabs.
# Of 252 cases with 1 to 1024 boxes and 3 to 256 channels, seven lost over a fifth by these, and at most 1.9×.
_READ_COST, _ADD_COST, _BIN_COST = 2, 4, 8
_SLAB_OVERHEAD = 100_000
_SCALAR_COPY_COST = 4  # with too few channels to transpose


def average(
    thread_count: int, maps: HostArray, pooled: HostArray, reading: Reading, order: HostArray, through_slabs: Way
) -> None:
    """Fill the rows `order` of `pooled`."""

    def in_place(part: slice) -> None:
        boxes, planes = order[part], _planes(pooled.shape[2:], reading.grid)
        arguments = boxes, _lanes(pooled), maps, pooled, reading.images, reading.taps, planes
        run_in_parallel(average_in_place, len(boxes), _threads_for(thread_count, reading, pooled), *arguments)

    _take_the_quicker(in_place, through_slabs, _READ_COST * reading.reads, reading.copies, pooled)


def spread(
    thread_count: int, maps: HostArray, gradient: HostArray, reading: Reading, order: HostArray, through_slabs: Way
) -> None:
    """Fill the maps' gradient, taking the boxes in the `order` of `through_slabs`."""

    def in_place(part: slice) -> None:
        clear(maps, thread_count)
        lanes, planes = _lanes(gradient), _planes(gradient.shape[2:], reading.grid)
        arguments = order[part], lanes, maps, gradient, reading.images, reading.taps, planes
        blocks = ceil_divide(gradient.shape[1], lanes.value)
        run_in_parallel(spread_in_place, blocks, _threads_for(thread_count, reading, gradient), *arguments)

    if maps.itemsize == 2:  # too short to hold running sums
        through_slabs(strategy.ALL)
    else:
        _take_the_quicker(in_place, through_slabs, _ADD_COST * reading.reads, maps.size / gradient.shape[1], gradient)


def _take_the_quicker(in_place: Way, through_slabs: Way, cost: float, copies: float, pooled: HostArray) -> None:
    """The `cost` of the first and the `copies` of the second are for one channel."""
    if _lanes(pooled) is _ONE_LANE:  # a slab would have no vectors to gain from
        in_place(strategy.ALL)
        return
    channels = pooled.shape[1]
    is_sparse = cost < copies * (_SCALAR_COPY_COST if channels < TRANSPOSE_SIDE else 1) + _SLAB_OVERHEAD / channels
    strategy.take_the_quicker(in_place, through_slabs, is_sparse, pooled)


def _lanes(pooled: HostArray) -> Constant:
    return _FOUR_LANES if pooled.shape[1] >= 3 else _ONE_LANE


def _threads_for(thread_count: int, reading: Reading, pooled: HostArray) -> int:
    return threads.worth_using(
        thread_count, int(_READ_COST * reading.reads) * pooled.shape[1] + _BIN_COST * pooled.size
    )


@functools.lru_cache(maxsize=64)
def _planes(bins: tuple[int, int], grid: tuple[int, int]) -> HostArray:
    """What each row of bins, and then each column, adds to the number of the maps' channel."""
    rows, columns = (np.arange(count) * positions // count for count, positions in zip(bins, grid, strict=True))
    return np.concatenate([rows * grid[1], columns])


@kernel
def average_in_place(
    first: int,
    last: int,
    order: HostArray,
    block: Constant,
    maps: HostArray,
    pooled: HostArray,
    images: HostArray,
    taps: Taps,
    planes: HostArray,
) -> None:
    lanes, (_, channels, bin_rows, bin_columns) = block.value, pooled.shape
    source, target = _steps(maps, maps.shape[1] // channels), _steps(pooled, 1)
    cells, weights = address(taps.cells), address(taps.weights)
    row_planes, column_planes = address(planes), advance(address(planes), bin_rows)
    zero = simd.zeros(weights, lanes)
    for box in order[first:last]:
        initial = simd.full(zero, np.nan) if images[box] == BROKEN else zero
        row_taps = advance(address(taps.starts), box * (bin_rows + bin_columns))
        column_taps = advance(row_taps, bin_rows)
        for channel in range(0, channels, lanes):
            poll_interrupt()
            present = channels - channel
            image = advance(address(maps), images[box] * source.image + channel * source.channel)
            bins = advance(address(pooled), box * target.image + channel * target.channel)
            for bin_row in range(bin_rows):
                for bin_column in range(bin_columns):
                    plane = advance(image, (row_planes[bin_row] + column_planes[bin_column]) * source.plane)
                    left, right = column_taps[bin_column], column_taps[bin_column + 1]
                    total = initial
                    for down in range(row_taps[bin_row], row_taps[bin_row + 1]):
                        row = advance(plane, cells[down] * source.row)
                        row_total = zero
                        for across in range(left, right):
                            simd.keep_rolled()
                            values = gather(row, cells[across] * source.column, source.channel, present, zero)
                            row_total = multiply_add(weights[across], values, row_total)
                        total = multiply_add(weights[down], row_total, total)
                    scatter(bins, bin_row * target.row + bin_column * target.column, target.channel, present, total)


@kernel
def spread_in_place(
    first: int,
    last: int,
    order: HostArray,
    block: Constant,
    maps: HostArray,
    gradient: HostArray,
    images: HostArray,
    taps: Taps,
    planes: HostArray,
) -> None:
    """A job is one block of channels."""
    lanes, (_, channels, bin_rows, bin_columns) = block.value, gradient.shape
    source, target = _steps(gradient, 1), _steps(maps, maps.shape[1] // channels)
    cells, weights = address(taps.cells), address(taps.weights)
    row_planes, column_planes = address(planes), advance(address(planes), bin_rows)
    zero = simd.zeros(weights, lanes)
    for box in order:
        row_taps = advance(address(taps.starts), box * (bin_rows + bin_columns))
        column_taps = advance(row_taps, bin_rows)
        for channel in range(first * lanes, last * lanes, lanes):
            poll_interrupt()
            present = channels - channel
            image = advance(address(maps), images[box] * target.image + channel * target.channel)
            bins = advance(address(gradient), box * source.image + channel * source.channel)
            for bin_row in range(bin_rows):
                for bin_column in range(bin_columns):
                    plane = advance(image, (row_planes[bin_row] + column_planes[bin_column]) * target.plane)
                    upstream = gather(
                        bins, bin_row * source.row + bin_column * source.column, source.channel, present, zero
                    )
                    for down in range(row_taps[bin_row], row_taps[bin_row + 1]):
                        for across in range(column_taps[bin_column], column_taps[bin_column + 1]):
                            simd.keep_rolled()
                            cell = cells[down] * target.row + cells[across] * target.column
                            total = gather(plane, cell, target.channel, present, zero)
                            total = multiply_add(weights[down] * weights[across], upstream, total)
                            scatter(plane, cell, target.channel, present, total)


class _Steps(NamedTuple):
    """In elements. From one channel of the result to the next, the maps have a plane for each position."""

    image: int
    channel: int
    plane: int
    row: int
    column: int


@inlined
def _steps(array: HostArray, positions: int) -> _Steps:
    image, plane, row, column = simd.steps_of(array)
    return _Steps(image, positions * plane, plane, row, column)
