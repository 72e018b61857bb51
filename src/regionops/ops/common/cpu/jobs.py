"""Cutting a pooling call into jobs for the CPU's threads.

A job is one group of boxes and one block of channels. A group belongs to one image, and has a window of that image
which the job moves through a packed buffer from top to bottom. When the maps are read, the groups divide the boxes
between them. When the maps are written, they divide the rows, and each visits all boxes of its image in the same order.
So no two jobs write to the same element, and no sum depends on the number of threads.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from regionops.ops.common.cpu.boxes import Rois
from regionops.runtime.cpu import threads
from regionops.runtime.cpu.jit import helper, inlined, kernel
from regionops.runtime.cpu.memory import HostArray, aligned_empty
from regionops.runtime.cpu.moves import WIDE_SIDE
from regionops.runtime.cpu.packing import PackedBuffer, Window, lanes_for
from regionops.runtime.cpu.simd import address
from regionops.runtime.spec import ceil_divide

# Copying a row costs about this many pixels more than it holds, since its ends take whole cache lines.
ROW_OVERHEAD = 16
# Reading a cache line of a packed buffer takes about as long as writing this many outputs.
_READ_COST = 2
# Packing counts for half. At 1, ten boxes on a 256×36×36 map would get two threads, and take 0.48 ms instead of 0.20.
_COPY_COST = 0.5
# A smaller packed buffer would be filled in runs too short for the processor's prefetching.
_MIN_PACKED_PIXELS = 2048
# All threads' scratch together may take as much memory as the maps, or this much if that is more.
SCRATCH_BYTES = 64 << 20

# The columns of `Groups.table`. A group's boxes are `order[start:stop]`, and the rest is as in `PackedBuffer`.
_IMAGE, _START, _STOP, _TOP, _LEFT, _ROWS, _COLUMNS, _CAPACITY = range(8)


class Groups(NamedTuple):
    order: HostArray  # `Rois.order()`, or a part of it
    support: HostArray  # `Rois.support`
    table: HostArray  # (groups, 8)


def channels_first(array: HostArray, layout: str) -> HostArray:
    return array if layout == "NCHW" else array.transpose(0, 3, 1, 2)


def accumulator_type(maps: HostArray) -> np.dtype[Any]:
    return np.dtype(np.float64 if maps.itemsize == 8 else np.float32)


def tile_layout(pooled: HostArray) -> tuple[int, int, type]:
    """The lanes, size and type of a tile: one box's bins for one block of channels, packed like the maps."""
    dtype, (_, channels, bin_rows, bin_columns) = accumulator_type(pooled), pooled.shape
    lanes = lanes_for(channels, dtype.itemsize)
    return lanes, bin_rows * bin_columns * lanes, dtype.type


def run_in_parallel(work: Callable[..., None], jobs: int, thread_count: int, *arguments: Any) -> None:
    """Call `work(first, last, *arguments)` for ranges that cover all jobs, which need no scratch."""
    if thread_count == 1:
        work(0, jobs, *arguments)
        return

    def worker(turns: threads.JobRanges) -> None:
        for first, last in turns:
            work(first, last, *arguments)

    threads.parallel_for(worker, jobs, thread_count)


def run_jobs(
    work: Callable[..., None],
    thread_count: int,
    rois: Rois,
    order: HostArray,  # `rois.order()`, or the part of it to run
    maps: HostArray,  # (N, C, H, W): input or grad_input
    pooled: HostArray,  # (K, C, bin_rows, bin_columns): output or grad_output
    *arguments: Any,
    reads: float,  # the number of pixels that the bins of one channel read
    lanes: int,
    scratch: Sequence[tuple[int, type]],  # the size and type of each further array that a thread needs
    writes_maps: bool = False,
) -> None:
    """Call `work(first, last, groups, storage, *scratch arrays, maps, pooled, *arguments)` for ranges of jobs.

    `storage` is `(pixels, lanes)`, has room for any group's packed buffer, and starts as zeros if `writes_maps`.
    """
    dtype = accumulator_type(maps)
    blocks = ceil_divide(maps.shape[1], lanes)
    if thread_count > 1:
        copied = maps.size if writes_maps else min(maps.size, reads * maps.shape[1])
        map_cost = int(_COPY_COST * copied + _READ_COST * reads * ceil_divide(maps.shape[1], WIDE_SIDE))
        thread_count = threads.useful_count(thread_count, len(order) * math.prod(pooled.shape[1:]) + map_cost)
    # Split each image into enough groups for two jobs per thread.
    num_splits = 1 if thread_count == 1 else ceil_divide(2 * thread_count, max(len(maps) * blocks, 1))

    table = np.empty((len(maps) * num_splits if writes_maps else len(order), 8), np.int64)
    groups = Groups(order, rois.support, table)
    if writes_maps:
        group_count, pixels = _group_by_rows(rois.images, groups, maps.shape, num_splits)
    else:
        group_count, pixels = _group_by_boxes(rois.images, groups, num_splits)

    # Boxes as tall as the map need packed buffers as large, and every thread has one.
    thread_bytes = pixels * lanes * dtype.itemsize + sum([size * np.dtype(kind).itemsize for size, kind in scratch])
    affordable = max(maps.nbytes, SCRATCH_BYTES) // max(thread_bytes, 1)
    thread_count = max(min(thread_count, affordable), 1)

    def worker(turns: threads.JobRanges) -> None:
        storage = aligned_empty((pixels, lanes), dtype)
        if writes_maps:
            storage.fill(0)
        arrays = [aligned_empty((size,), kind) for size, kind in scratch]
        for first, last in turns:
            work(first, last, groups, storage, *arrays, maps, pooled, *arguments)

    threads.parallel_for(worker, group_count * blocks, thread_count)


@inlined
def job_of(job: int, groups: Groups, storage: HostArray, channels: int, lanes: int) -> tuple[PackedBuffer, int, int]:
    """A job's packed buffer, and where its boxes start and stop in `groups.order`."""
    blocks = (channels + lanes - 1) // lanes
    table, group, channel = groups.table, job // blocks, job % blocks * lanes
    window = Window(table[group, _TOP], table[group, _LEFT], table[group, _ROWS], table[group, _COLUMNS])
    packed = PackedBuffer(address(storage), int(lanes), table[group, _IMAGE], channel, window, table[group, _CAPACITY])
    return packed, table[group, _START], table[group, _STOP]


@inlined
def rows_of(groups: Groups, box: int, packed: PackedBuffer) -> tuple[int, int]:
    """The first of the window's rows that a box reads, and the one after the last."""
    top, bottom = packed.window.top, packed.window.top + packed.window.rows
    return min(max(groups.support[box, 0, 0], top), bottom), min(max(groups.support[box, 0, 1], top), bottom)


@kernel
def _group_by_boxes(images: HostArray, groups: Groups, num_splits: int) -> tuple[int, int]:
    """Fill the table with groups that divide the boxes. Returns their number, and the pixels in the largest buffer."""
    order = groups.order
    count = pixels = start = 0
    while start < len(order):
        image, stop, separate_cost = images[order[start]], start, 0
        while stop < len(order) and images[order[stop]] == image:
            separate_cost += _copy_cost(_window(groups, stop, stop + 1))
            stop += 1
        # A few boxes on a large map are cheaper to pack one by one.
        is_sparse = separate_cost < _copy_cost(_window(groups, start, stop))
        size = 1 if is_sparse else (stop - start + num_splits - 1) // num_splits
        for first in range(start, stop, size):
            last = min(first + size, stop)
            pixels = max(pixels, _set_group(groups, count, image, first, last, _window(groups, first, last)))
            count += 1
        start = stop
    return count, pixels


@kernel
def _group_by_rows(images: HostArray, groups: Groups, shape: tuple[int, ...], num_splits: int) -> tuple[int, int]:
    """The same for groups that divide the rows of the `(N, C, H, W)` maps, each with all boxes of its image."""
    order, height, width = groups.order, shape[2], shape[3]
    count = pixels = stop = 0
    for image in range(shape[0]):
        start = stop
        while start < len(order) and images[order[start]] < image:
            start += 1
        stop = start
        while stop < len(order) and images[order[stop]] == image:
            stop += 1
        for split in range(num_splits):
            top, bottom = height * split // num_splits, height * (split + 1) // num_splits
            pixels = max(pixels, _set_group(groups, count, image, start, stop, Window(top, 0, bottom - top, width)))
            count += 1
    return count, pixels


@helper
def _window(groups: Groups, start: int, stop: int) -> Window:
    """The smallest window that holds every pixel that these boxes read."""
    support = groups.support
    top = left = 2**31
    bottom = right = 0
    for index in range(start, stop):
        box = groups.order[index]
        if support[box, 0, 0] < support[box, 0, 1] and support[box, 1, 0] < support[box, 1, 1]:
            top, bottom = min(top, support[box, 0, 0]), max(bottom, support[box, 0, 1])
            left, right = min(left, support[box, 1, 0]), max(right, support[box, 1, 1])
    top, left = min(top, bottom), min(left, right)
    return Window(top, left, bottom - top, right - left)


@helper
def _copy_cost(window: Window) -> int:
    return window.rows * (window.columns + ROW_OVERHEAD)


@helper
def _set_group(groups: Groups, group: int, image: int, start: int, stop: int, window: Window) -> int:
    """Returns the number of pixels in the group's packed buffer, which must hold its tallest box."""
    capacity = 1
    while capacity * max(window.columns, 1) < _MIN_PACKED_PIXELS:
        capacity *= 2
    for index in range(start, stop):
        box = groups.order[index]
        while capacity < groups.support[box, 0, 1] - groups.support[box, 0, 0]:
            capacity *= 2
    table = groups.table
    table[group, _IMAGE], table[group, _START], table[group, _STOP] = image, start, stop
    table[group, _TOP], table[group, _LEFT], table[group, _ROWS], table[group, _COLUMNS] = window
    table[group, _CAPACITY] = capacity
    return min(capacity, window.rows) * window.columns
