"""Reading boxes, and cutting the work into jobs, on the CPU.

A job is one *group* of boxes and one block of channels. It copies the group's window of the map into a slab, or
the reverse, and no two jobs write to the same place. No sum depends on how the groups were cut.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from regionops.ops.common.pooling import BROKEN, FARTHEST, PADDING
from regionops.runtime.cpu import threads
from regionops.runtime.cpu.jit import helper, inlined, kernel, unspecialised
from regionops.runtime.cpu.memory import HostArray, aligned_empty
from regionops.runtime.cpu.moves import WIDE_SIDE
from regionops.runtime.cpu.packing import PackedBuffer, Window
from regionops.runtime.cpu.simd import address
from regionops.runtime.spec import ceil_divide

# Copying a row costs about this many cells more than it holds: its ends take whole cache lines.
ROW_OVERHEAD = 16
# Reading a cache line of a slab takes about as long as writing this many results.
_READ_COST = 2
# At full price, ten boxes on 256×36×36 cells would get two threads, and take 0.48 ms instead of 0.20.
_COPY_COST = 0.5
# In cells. Anything smaller would be copied in runs too short for the processor's prefetching.
_SMALLEST_SLAB = 2048
# What all slabs together may take, however small the maps are.
SCRATCH_BYTES = 64 << 20


class Regions(NamedTuple):
    images: HostArray
    """`(K,)`: each box's image, or `PADDING` or `BROKEN`."""
    reach: HostArray
    """`(K, 2, 2)`: for rows and for columns, the first cell that a box reads and the one after the last."""

    @classmethod
    def empty(cls, count: int) -> "Regions":
        return cls(np.empty(count, np.int32), np.zeros((count, 2, 2), np.int32))

    def order(self) -> HostArray:
        """The boxes' numbers, sorted by image and top row, so that a slab moves down the map only once."""
        return np.lexsort((self.reach[:, 0, 0], self.images))


class Groups(NamedTuple):
    order: HostArray
    reach: HostArray
    table: HostArray
    """One row a group: its image, where it starts and stops in `order`, its window, and its slab's capacity."""


def channels_first(array: HostArray, layout: str) -> HostArray:
    return array if layout == "NCHW" else array.transpose(0, 3, 1, 2)


def sum_type(maps: HostArray) -> np.dtype[Any]:
    return np.dtype(np.float64 if maps.itemsize == 8 else np.float32)


def run_in_parallel(work: Callable[..., None], jobs: int, thread_count: int, *arguments: Any) -> None:
    """Call `work(first, last, *arguments)` for all jobs, which need no scratch."""
    if thread_count == 1:
        work(0, jobs, *arguments)
        return

    def worker(turns: threads.Turns) -> None:
        for first, last in turns:
            work(first, last, *arguments)

    threads.parallel_for(worker, jobs, thread_count)


def run_jobs(
    work: Callable[..., None],
    thread_count: int,
    regions: Regions,
    order: HostArray,
    maps: HostArray,
    tiles: HostArray,
    *arguments: Any,
    reads: float,
    lanes: int,
    scratch: Sequence[tuple[int, type]],
    writes_maps: bool = False,
) -> None:
    """Call `work(first, last, groups, space, *scratch arrays, maps, tiles, *arguments)` for all jobs.

    `maps` is `(N, C, H, W)` and `tiles` `(K, C, height, width)`. `space` is `(cells, lanes)`, has room for any
    group's slab, and starts as zeros if the jobs write the maps. `scratch` gives the size and type of each thread's
    other arrays. `order` is `regions.order()`, or the part of it to take. `reads` is the number of cells that the bins
    of one channel read.
    """
    dtype = sum_type(maps)
    blocks = ceil_divide(maps.shape[1], lanes)
    if thread_count > 1:
        copied = maps.size if writes_maps else min(maps.size, reads * maps.shape[1])
        thread_count = threads.worth_using(
            thread_count,
            len(order) * math.prod(tiles.shape[1:])
            + int(_COPY_COST * copied + _READ_COST * reads * ceil_divide(maps.shape[1], WIDE_SIDE)),
        )
    pieces = 1 if thread_count == 1 else ceil_divide(2 * thread_count, max(len(maps) * blocks, 1))

    table = np.empty((len(maps) * pieces if writes_maps else len(order), 8), np.int64)
    groups = Groups(order, regions.reach, table)
    if writes_maps:
        group_count, cells = _group_by_rows(regions.images, groups, maps.shape, pieces)
    else:
        group_count, cells = _group_by_boxes(regions.images, groups, pieces)

    # Boxes as tall as the map need slabs as large, and every thread has one.
    each = cells * lanes * dtype.itemsize + sum([size * np.dtype(kind).itemsize for size, kind in scratch])
    affordable = max(maps.nbytes, SCRATCH_BYTES) // max(each, 1)
    thread_count = max(min(thread_count, affordable), 1)

    def worker(turns: threads.Turns) -> None:
        space = aligned_empty((cells, lanes), dtype)
        if writes_maps:
            space.fill(0)
        arrays = [aligned_empty((size,), kind) for size, kind in scratch]
        for first, last in turns:
            work(first, last, groups, space, *arrays, maps, tiles, *arguments)

    threads.parallel_for(worker, group_count * blocks, thread_count)


@inlined
def job_of(number: int, groups: Groups, space: HostArray, channels: int, lanes: int) -> tuple[PackedBuffer, int, int]:
    """A job's slab, and where its boxes start and stop in `groups.order`."""
    blocks = (channels + lanes - 1) // lanes
    table, group = groups.table, number // blocks
    window = Window(table[group, 3], table[group, 4], table[group, 5], table[group, 6])
    slab = PackedBuffer(address(space), int(lanes), table[group, 0], number % blocks * lanes, window, table[group, 7])
    return slab, table[group, 1], table[group, 2]


@inlined
def rows_of(groups: Groups, box: int, slab: PackedBuffer) -> tuple[int, int]:
    """The first of the window's rows that a box reads, and the one after the last."""
    top, bottom = slab.window.top, slab.window.top + slab.window.rows
    return min(max(groups.reach[box, 0, 0], top), bottom), min(max(groups.reach[box, 0, 1], top), bottom)


@helper
def image_of(boxes: HostArray, box: int, images: int) -> int:
    index = boxes[box, 0]
    if index == PADDING:
        return PADDING
    if not (0 <= index < images and index == np.floor(index)):
        return BROKEN
    for column in range(1, 5):
        if not math.isfinite(boxes[box, column]):
            return BROKEN
    return int(index)


@helper
def scaled_ends(boxes: HostArray, box: int, axis: int, scale: Any) -> tuple[Any, Any]:
    """A box's two ends in cells. Axis 0 is the rows, as in shapes, although boxes give x first."""
    farthest = boxes.dtype.type(FARTHEST)
    start, end = boxes[box, 2 - axis] * scale, boxes[box, 4 - axis] * scale
    return min(max(start, -farthest), farthest), min(max(end, -farthest), farthest)


@helper
def round_half_away(value: Any) -> Any:
    whole = np.floor(abs(value))
    whole = whole + np.float32(1) if abs(value) - whole >= 0.5 else whole
    return -whole if value < 0 else whole


@kernel
def _group_by_boxes(images: HostArray, groups: Groups, pieces: int) -> tuple[int, int]:
    """Groups that share out the boxes. Returns their number, and the cells in the largest slab."""
    order = groups.order
    count = cells = start = 0
    while start < len(order):
        image, stop, apart = images[order[start]], start, 0
        while stop < len(order) and images[order[stop]] == image:
            apart += _copy_cost(_window(groups, stop, stop + 1))
            stop += 1
        # A few boxes on a large map are cheaper to copy one by one.
        size = 1 if apart < _copy_cost(_window(groups, start, stop)) else -((start - stop) // pieces)
        for first in range(start, stop, size):
            last = min(first + size, stop)
            cells = max(cells, _set_group(groups, count, image, first, last, _window(groups, first, last)))
            count += 1
        start = stop
    return count, cells


@kernel
def _group_by_rows(images: HostArray, groups: Groups, shape: tuple[int, ...], pieces: int) -> tuple[int, int]:
    """Groups that share out the rows of the maps, each with all boxes of its image."""
    order, height, width = groups.order, shape[2], shape[3]
    count = cells = stop = 0
    for image in range(shape[0]):
        start = stop
        while start < len(order) and images[order[start]] < image:
            start += 1
        stop = start
        while stop < len(order) and images[order[stop]] == image:
            stop += 1
        for piece in range(pieces):
            top, bottom = height * piece // pieces, height * (piece + 1) // pieces
            cells = max(cells, _set_group(groups, count, image, start, stop, Window(top, 0, bottom - top, width)))
            count += 1
    return count, cells


@unspecialised
@helper
def _window(groups: Groups, start: int, stop: int) -> Window:
    """The smallest window that holds every cell that these boxes read."""
    reach = groups.reach
    top = left = 2**31
    bottom = right = 0
    for position in range(start, stop):
        box = groups.order[position]
        if reach[box, 0, 0] < reach[box, 0, 1] and reach[box, 1, 0] < reach[box, 1, 1]:
            top, bottom = min(top, reach[box, 0, 0]), max(bottom, reach[box, 0, 1])
            left, right = min(left, reach[box, 1, 0]), max(right, reach[box, 1, 1])
    top, left = min(top, bottom), min(left, right)
    return Window(top, left, bottom - top, right - left)


@helper
def _copy_cost(window: Window) -> int:
    return window.rows * (window.columns + ROW_OVERHEAD)


@unspecialised
@helper
def _set_group(groups: Groups, group: int, image: int, start: int, stop: int, window: Window) -> int:
    """Returns the cells in the group's slab, which holds the tallest box."""
    capacity = 1
    while capacity * max(window.columns, 1) < _SMALLEST_SLAB:
        capacity *= 2
    for position in range(start, stop):
        box = groups.order[position]
        while capacity < groups.reach[box, 0, 1] - groups.reach[box, 0, 0]:
            capacity *= 2
    table = groups.table
    table[group, 0], table[group, 1], table[group, 2], table[group, 7] = image, start, stop, capacity
    table[group, 3], table[group, 4], table[group, 5], table[group, 6] = window
    return min(capacity, window.rows) * window.columns
