"""Averaging and its gradient straight on the maps, for calls that touch too little of them to pay for a slab.

The sums run in the order of the slab kernels', so the choice between the two changes no bit.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from regionops.ops.regions.arguments import BROKEN
from regionops.runtime.cpu import memory, simd, threads
from regionops.runtime.cpu.interrupts import checkpoint
from regionops.runtime.cpu.jit import Constant, inlined, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.simd import TRANSPOSE_SIDE, address, advance, gather, multiply_add, scatter
from regionops.runtime.spec import ceil_divide

_ONE_LANE, _FOUR_LANES = Constant(1), Constant(4)
_ALL, _NONE = slice(None), slice(0)

# In cells copied to a slab: the cost in place of reading one, of adding to one and of a bin; the Python around slabs.
# Of 100 cases with 1 to 256 boxes and 3 to 1029 channels, these chose the quicker way in 88, and lost at most 2×.
_READ_COST, _ADD_COST, _BIN_COST = 2, 4, 8
_SLAB_OVERHEAD = 100_000
_SCALAR_COPY_COST = 4  # with too few channels to transpose

_compiled: set[object] = set()


class Taps(NamedTuple):
    """For each bin and axis, the cells that have a weight, with that weight."""

    starts: HostArray
    """Where each bin's taps start, and lastly their total. Each box has its row bins, then its column bins."""
    cells: HostArray
    weights: HostArray
    slopes: HostArray
    """If asked for, `(taps, 2)`: each weight's derivative by the box's two coordinates on its axis."""


class Reading(NamedTuple):
    """What a call reads of one map."""

    images: HostArray
    """`(K,)`: each box's image, or `PADDING` or `BROKEN`."""
    taps: Taps
    grid: tuple[int, int]
    """The rows and columns of positions, each of which has channels of its own."""
    reads: float
    """The cells that the bins of one channel of the result read."""
    copies: float
    """The cells that the slabs of its forward pass would hold."""


Way = Callable[[slice], None]
"""Does the work for a slice of the boxes: all of them, or none so that its kernels compile."""


def average(
    thread_count: int,
    maps: HostArray,
    pooled: HostArray,
    reading: Reading,
    order: HostArray,
    long_row: int,
    through_slabs: Way,
) -> None:
    """Fill the rows `order` of `pooled`. A bin's rows of more than `long_row` taps are summed apart."""

    def in_place(part: slice) -> None:
        def worker(turns: threads.Turns) -> None:
            for first, last in turns:
                average_in_place(order[first:last], lanes, maps, pooled, reading.images, reading.taps, planes, long_row)

        lanes, planes = _lanes(pooled), _planes(pooled.shape[2:], reading.grid)
        threads.share(worker, len(order[part]), _threads_for(thread_count, reading, pooled))

    _take_the_quicker(in_place, through_slabs, _READ_COST * reading.reads, reading.copies, pooled)


def spread(
    thread_count: int, maps: HostArray, gradient: HostArray, reading: Reading, order: HostArray, through_slabs: Way
) -> None:
    """Fill the maps' gradient, taking the boxes in the `order` of `through_slabs`."""

    def in_place(part: slice) -> None:
        def worker(turns: threads.Turns) -> None:
            for first, last in turns:
                spread_in_place(first, last, order[part], lanes, maps, gradient, reading.images, reading.taps, planes)

        memory.clear(maps, thread_count)
        lanes, planes = _lanes(gradient), _planes(gradient.shape[2:], reading.grid)
        blocks = ceil_divide(gradient.shape[1], lanes.value)
        threads.share(worker, blocks, _threads_for(thread_count, reading, gradient))

    if maps.itemsize == 2:  # too short to hold running sums
        through_slabs(_ALL)
    else:
        _take_the_quicker(in_place, through_slabs, _ADD_COST * reading.reads, maps.size / gradient.shape[1], gradient)


def _take_the_quicker(in_place: Way, through_slabs: Way, cost: float, copies: float, pooled: HostArray) -> None:
    """The `cost` of the first and the `copies` of the second are for one channel."""
    if _lanes(pooled) is _ONE_LANE:  # a slab would have no vectors to gain from
        in_place(_ALL)
        return
    channels = pooled.shape[1]
    is_sparse = cost < copies * (_SCALAR_COPY_COST if channels < TRANSPOSE_SIDE else 1) + _SLAB_OVERHEAD / channels
    chosen, other = (in_place, through_slabs) if is_sparse else (through_slabs, in_place)
    # Other boxes must not have to wait for a compiler.
    if (variant := (through_slabs.__code__, pooled.dtype, channels)) not in _compiled:
        other(_NONE)
        _compiled.add(variant)
    chosen(_ALL)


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
    order: HostArray,
    block: Constant,
    maps: HostArray,
    pooled: HostArray,
    images: HostArray,
    taps: Taps,
    planes: HostArray,
    long_row: int,
) -> None:
    lanes, (_, channels, bin_rows, bin_columns) = block.value, pooled.shape
    source, target = _steps(maps, maps.shape[1] // channels), _steps(pooled, 1)
    cells, weights = address(taps.cells), address(taps.weights)
    row_planes, column_planes = address(planes), advance(address(planes), bin_rows)
    zero = simd.zeros(weights, lanes)
    for box in order:
        initial = simd.full(zero, np.nan) if images[box] == BROKEN else zero
        row_taps = advance(address(taps.starts), box * (bin_rows + bin_columns))
        column_taps = advance(row_taps, bin_rows)
        for channel in range(0, channels, lanes):
            checkpoint()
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
                        if right - left > long_row:
                            row_total = zero
                            for across in range(left, right):
                                values = gather(row, cells[across] * source.column, source.channel, present, zero)
                                row_total = multiply_add(weights[across], values, row_total)
                            total = multiply_add(weights[down], row_total, total)
                            continue
                        for across in range(left, right):
                            values = gather(row, cells[across] * source.column, source.channel, present, zero)
                            total = multiply_add(weights[down] * weights[across], values, total)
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
            checkpoint()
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
    (image, plane, row, column), size = array.strides, array.itemsize
    return _Steps(image // size, positions * (plane // size), plane // size, row // size, column // size)
