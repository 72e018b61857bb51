"""Averaging through slabs, one axis at a time.

A first pass sums each row that a box reads across each column of bins, into *lines*. A second sums those down each
row of bins. Either pass takes four sums at once, so a slab can be a single cache line wide, and then stays in cache.
"""

from typing import NamedTuple

import numpy as np

from regionops.ops.common.cpu.jobs import Groups, Regions, job_of, rows_of, run_jobs, sum_type
from regionops.ops.common.cpu.taps import Reading, Taps
from regionops.ops.common.pooling import BROKEN
from regionops.runtime.cpu import packing, simd
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import Constant, inlined, kernel
from regionops.runtime.cpu.memory import CACHE_LINE, HostArray
from regionops.runtime.cpu.packing import PackedBuffer, Window
from regionops.runtime.cpu.simd import Pointer, Vector, address, advance, keep_rolled, load, multiply_add, store

# With 16 lanes of float32 that is eight AVX2 registers. A slab of 64 lanes outgrows the second-level cache on a map 304
# cells wide, and then takes 9.8 ms instead of 6.5 to fill with 124 MB.
_TOGETHER = 4
_FEWEST_LANES = 8


class _Box(NamedTuple):
    """A box's taps, and the rows of the map that get a line."""

    row_taps: Pointer
    column_taps: Pointer
    cells: Pointer
    weights: Pointer
    top: int
    lines: int
    is_dense: bool
    """Whether each row from `top` on has a line. If samples lie far apart, each tap has one instead."""


def average(
    threads: int, regions: Regions, order: HostArray, maps: HostArray, pooled: HostArray, reading: Reading
) -> None:
    dtype, (_, channels, bin_rows, bin_columns) = sum_type(maps), pooled.shape
    lanes = _FEWEST_LANES if channels <= _FEWEST_LANES else CACHE_LINE // dtype.itemsize
    # Memory hands over cache lines in pairs, and in channels-last maps both belong to one cell.
    slab_lanes = 2 * lanes if channels > lanes and maps.strides[1] == maps.itemsize else lanes
    lines = _most_lines(regions.reach, reading.taps, bin_rows, bin_columns) + _TOGETHER
    scratch: list[tuple[int, type]] = [
        ((bin_rows * bin_columns + _TOGETHER) * lanes, dtype.type),
        (lines * _TOGETHER * lanes, dtype.type),
        (lines, np.int64),
    ]
    arguments = maps, pooled, reading.taps, Constant(lanes), Constant(_TOGETHER * lanes)
    run_jobs(average_bins, threads, regions, order, *arguments, reads=reading.reads, lanes=slab_lanes, scratch=scratch)


@kernel
def _most_lines(reach: HostArray, taps: Taps, bin_rows: int, bin_columns: int) -> int:
    most = 0
    for index in range(len(reach)):
        most = max(most, _box_of(taps, index, bin_rows, bin_columns, reach[index, 0, 0], reach[index, 0, 1]).lines)
    return most


@kernel
def average_bins(
    first: int,
    last: int,
    groups: Groups,
    space: HostArray,
    tile: HostArray,
    lines: HostArray,
    offsets: HostArray,
    maps: HostArray,
    pooled: HostArray,
    taps: Taps,
    block: Constant,
    blocks_together: Constant,
) -> None:
    lanes = block.value
    _, channels, bin_rows, bin_columns = pooled.shape
    all_bins = Window(0, 0, bin_rows, bin_columns)
    zero, zeros = simd.zeros(address(space), lanes), simd.zeros(address(space), blocks_together.value)
    # Columns beyond the last bin are summed too. Were they to hold subnormals, that would be slow.
    for offset in range(len(lines)):
        address(lines)[offset] = 0
    for number in range(first, last):
        slab, start, stop = job_of(number, groups, space, channels, space.shape[1])
        loaded = 0
        initial = simd.full(zeros, np.nan) if slab.image == BROKEN else zeros
        for position in range(start, stop):
            poll_interrupt()
            index = groups.order[position]
            top, bottom = rows_of(groups, index, slab)
            loaded = packing.load_rows(maps, slab, loaded, top, bottom)
            box = _box_of(taps, index, bin_rows, bin_columns, top, bottom)
            _locate_rows(box, slab, address(offsets))
            for lane in range(0, min(slab.lanes, channels - slab.channel), lanes):
                # From the right: the last columns may be too few, and then spill into the tile's next row.
                for left in range((bin_columns - 1) // _TOGETHER * _TOGETHER, -1, -_TOGETHER):
                    columns = left, min(left + _TOGETHER, bin_columns)
                    _sum_across(box, columns, slab, lane, address(offsets), address(lines), lanes, zero)
                    for row in range(bin_rows):
                        total = _sum_down(box, row, address(lines), lanes, initial)
                        store(address(tile), (row * bin_columns + left) * lanes, total)
                packing.unpack(address(tile), lanes, pooled, index, slab.channel + lane, all_bins)


@inlined
def _box_of(taps: Taps, index: int, bin_rows: int, bin_columns: int, top: int, bottom: int) -> _Box:
    row_taps = advance(address(taps.starts), index * (bin_rows + bin_columns))
    rows, count = bottom - top, row_taps[bin_rows] - row_taps[0]
    cells, weights = address(taps.cells), address(taps.weights)
    return _Box(row_taps, advance(row_taps, bin_rows), cells, weights, top, min(rows, count), rows <= count)


@inlined
def _locate_rows(box: _Box, slab: PackedBuffer, offsets: Pointer) -> None:
    """Where in the slab each line's row is. The last is repeated to fill its group."""
    for line in range(box.lines + _TOGETHER - 1 if box.lines else 0):
        keep_rolled()
        own = min(line, box.lines - 1)
        offsets[line] = packing.row_offset(slab, box.top + own if box.is_dense else box.cells[box.row_taps[0] + own])


@inlined
def _sum_across(
    box: _Box,
    columns: tuple[int, int],
    slab: PackedBuffer,
    lane: int,
    offsets: Pointer,
    lines: Pointer,
    lanes: int,
    zero: Vector,
) -> None:
    data, line_size = advance(slab.data, lane), _TOGETHER * lanes
    for line in range(0, box.lines, _TOGETHER):
        rows, sums = advance(offsets, line), advance(lines, line * line_size)
        sources = advance(data, rows[0]), advance(data, rows[1]), advance(data, rows[2]), advance(data, rows[3])
        for column in range(*columns):
            first = second = third = fourth = zero
            for tap in range(box.column_taps[column], box.column_taps[column + 1]):
                keep_rolled()
                weight, cell = box.weights[tap], box.cells[tap] * slab.lanes
                first = multiply_add(weight, load(sources[0], cell, zero), first)
                second = multiply_add(weight, load(sources[1], cell, zero), second)
                third = multiply_add(weight, load(sources[2], cell, zero), third)
                fourth = multiply_add(weight, load(sources[3], cell, zero), fourth)
            store(sums, 0, first)
            store(sums, line_size, second)
            store(sums, 2 * line_size, third)
            store(sums, 3 * line_size, fourth)
            sums = advance(sums, lanes)


@inlined
def _sum_down(box: _Box, row: int, lines: Pointer, lanes: int, total: Vector) -> Vector:
    for tap in range(box.row_taps[row], box.row_taps[row + 1]):
        keep_rolled()
        line = box.cells[tap] - box.top if box.is_dense else tap - box.row_taps[0]
        total = multiply_add(box.weights[tap], load(lines, line * _TOGETHER * lanes, total), total)
    return total
