"""Averaging straight from channels-last maps, where a cell already is a row of vectors.

A slab would take a sliver of each cell, which memory delivers far more slowly than whole cells. The sums run in the
order of the slab kernel's, so the choice between the two changes no bit.
"""

import math

import numpy as np

from regionops.ops.common.cpu import strategy
from regionops.ops.common.cpu.jobs import SCRATCH_BYTES, Regions
from regionops.ops.common.cpu.strategy import Way
from regionops.ops.common.cpu.taps import Reading, Taps
from regionops.ops.common.pooling import BROKEN
from regionops.runtime.cpu import packing, simd, threads
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import Constant, inlined, kernel
from regionops.runtime.cpu.memory import HostArray, aligned_empty
from regionops.runtime.cpu.packing import Window
from regionops.runtime.cpu.simd import Pointer, Vector, address, advance, keep_rolled, load, multiply_add, store
from regionops.runtime.spec import ceil_divide

_VECTOR_BYTES = 256  # eight AVX2 registers
_VECTORS = 4  # of each cell at a time, which is a long enough run for the processor's prefetching
# Boxes are taken from left to right in bands of this many rows, so that they share cached cells. It gains a tenth.
_BAND = 24
# Slabs pay if their cells are read this often. At 3.5 times they took 22.6 ms against 13.8, and from 31 to 103 times
# neither way was ahead by over a third.
_READS_PER_COPY = 48


def suits(maps: HostArray) -> bool:
    """Half types are left to slabs, which convert each cell once."""
    size = maps.itemsize
    return size > 2 and maps.strides[1] == size != maps.strides[3] and maps.shape[1] * size >= _VECTOR_BYTES


def average(
    thread_count: int,
    maps: HostArray,
    pooled: HostArray,
    reading: Reading,
    regions: Regions,
    order: HostArray,
    through_slabs: Way,
) -> None:
    """Fill the rows `order` of `pooled`."""

    def in_place(part: slice) -> None:
        def worker(turns: threads.Turns) -> None:
            tiles = aligned_empty((vectors, *pooled.shape[2:], lanes), maps.dtype)
            for first, last in turns:
                average_whole_cells(
                    boxes[first:last], Constant(lanes), tiles, maps, pooled, regions.images, reading.taps
                )

        lanes, boxes = _VECTOR_BYTES // maps.itemsize, order[part]
        boxes = boxes[
            np.lexsort((regions.reach[boxes, 1, 0], regions.reach[boxes, 0, 0] // _BAND, regions.images[boxes]))
        ]
        vectors = min(ceil_divide(maps.shape[1], lanes), _VECTORS)
        affordable = max(maps.nbytes, SCRATCH_BYTES) // (vectors * math.prod(pooled.shape[2:]) * _VECTOR_BYTES)
        elements = pooled.size + int(reading.reads) * maps.shape[1] // _VECTORS
        threads.parallel_for(worker, len(boxes), threads.worth_using(max(min(thread_count, affordable), 1), elements))

    strategy.take_the_quicker(in_place, through_slabs, reading.reads < _READS_PER_COPY * reading.copies, pooled)


@kernel
def average_whole_cells(
    order: HostArray,
    block: Constant,
    tiles: HostArray,
    maps: HostArray,
    pooled: HostArray,
    images: HostArray,
    taps: Taps,
) -> None:
    """The last vector of channels overlaps the one before, if it would not be full."""
    lanes, (_, channels, bin_rows, bin_columns) = block.value, pooled.shape
    steps, tile_size = simd.steps_of(maps), bin_rows * bin_columns * lanes
    zero = simd.zeros(address(tiles), lanes)
    for box in order:
        image = advance(address(maps), images[box] * steps[0])
        initial = simd.full(zero, np.nan) if images[box] == BROKEN else zero
        row_taps = advance(address(taps.starts), box * (bin_rows + bin_columns))
        for first in range(0, channels, _VECTORS * lanes):
            poll_interrupt()
            vectors = min((channels - first + lanes - 1) // lanes, _VECTORS)
            for row in range(bin_rows):
                for column in range(bin_columns):
                    downs, acrosses = advance(row_taps, row), advance(row_taps, bin_rows + column)
                    place = advance(address(tiles), (row * bin_columns + column) * lanes)
                    for vector in range(vectors):
                        keep_rolled()
                        corner = advance(image, min(first + vector * lanes, channels - lanes))
                        store(place, vector * tile_size, _sum_bin(corner, steps, taps, downs, acrosses, initial))
            for vector in range(vectors):
                tile, channel = (
                    advance(address(tiles), vector * tile_size),
                    min(first + vector * lanes, channels - lanes),
                )
                packing.unpack(tile, lanes, pooled, box, channel, Window(0, 0, bin_rows, bin_columns))


@inlined
def _sum_bin(
    corner: Pointer, steps: tuple[int, ...], taps: Taps, downs: Pointer, acrosses: Pointer, total: Vector
) -> Vector:
    """`downs` and `acrosses` point to where the bin's taps start and stop."""
    cells, weights = address(taps.cells), address(taps.weights)
    for down in range(downs[0], downs[1]):
        row, row_total = advance(corner, cells[down] * steps[2]), simd.full(total, 0)
        for across in range(acrosses[0], acrosses[1]):
            keep_rolled()
            row_total = multiply_add(weights[across], load(row, cells[across] * steps[3], total), row_total)
        total = multiply_add(weights[down], row_total, total)
    return total
