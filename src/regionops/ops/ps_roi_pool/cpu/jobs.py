"""Cutting position-sensitive pooling into jobs for the CPU's threads.

A job is one image, class, position and block of output channels. It holds those planes of the maps in a packed buffer,
where a pixel is one vector. If that gives too few jobs, each is split: by its boxes, or by its rows if it writes the
maps. No two jobs write to the same element, and no sum depends on the number of splits.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from regionops.ops.common.cpu.axis_weights import BinWeights, max_entries_per_bin
from regionops.ops.common.cpu.jobs import SCRATCH_BYTES
from regionops.ops.ps_roi_pool.cpu.axis_weights import BIN_SIZE, Items
from regionops.ops.ps_roi_pool.shapes import Rule
from regionops.runtime.cpu import threads
from regionops.runtime.cpu.jit import Constant, helper, inlined
from regionops.runtime.cpu.memory import HostArray, aligned_empty
from regionops.runtime.cpu.packing import Window
from regionops.runtime.cpu.simd import Pointer, address, advance
from regionops.runtime.spec import ceil_divide

# The pixels that a typical item reads, for judging how many threads pay.
_PIXELS_PER_ITEM = 8
# Packing a pixel costs this many times more in an item's small window than in a whole plane.
_ITEM_PACKING_COST = 6


class Jobs(NamedTuple):
    order: HostArray  # (K,): the boxes' indices, sorted by image
    indptr: HostArray  # (N + 1,): where each image's boxes start in `order`
    classes: int
    class_channels: int
    num_splits: int


class Job(NamedTuple):
    image: int
    class_: int
    position: int
    block: int
    channels: slice  # of the output. Arrays are cut to these before a copy, which then cannot reach the next class
    bin_rows: tuple[int, int]  # with `bin_columns`, the ranges of the bins that have this position
    bin_columns: tuple[int, int]
    split: int


class Scratch(NamedTuple):
    """One thread's packed buffer, and its room for one item's weights."""

    packed: HostArray  # (pixels, lanes)
    indices: HostArray  # (2, entries): for the rows, then for the columns
    values: HostArray  # (4, entries): the rows' weights and their derivatives, then the columns'


def run_jobs(
    work: Callable[..., None],
    thread_count: int,
    items: Items,
    maps: HostArray,
    staging: HostArray,
    *arguments: Any,
    writes_maps: bool = False,
) -> None:
    """Call `work(first, last, jobs, lanes, scratch, items, planes, staging, *arguments)` for ranges of jobs.

    `planes` is the `(N, C, H, W)` maps viewed as `(positions, N, output channels, H, W)`.
    """
    images, channels, height, width = maps.shape
    (classes, blocks, *_, lanes), dtype = staging.shape, staging.dtype
    positions = items.rule.group_rows * items.rule.group_columns
    outputs = channels // positions
    # Splitting an axis never copies.
    planes = maps.reshape(images, outputs, positions, height, width).transpose(2, 0, 1, 3, 4)

    count = images * classes * positions * blocks
    thread_count = threads.useful_count(thread_count, maps.size + _PIXELS_PER_ITEM * staging.size)
    num_splits = ceil_divide(thread_count, max(count, 1))
    order = np.argsort(items.images, kind="stable")
    indptr = np.searchsorted(items.images[order], np.arange(images + 1))
    jobs = Jobs(order, indptr, classes, outputs // classes, num_splits)

    pixels = (ceil_divide(height, num_splits) if writes_maps else height) * width
    affordable = max(maps.nbytes, SCRATCH_BYTES) // max(pixels * lanes * dtype.itemsize, 1)
    entries = max_entries_per_bin(maps.shape)

    def worker(turns: threads.JobRanges) -> None:
        packed = aligned_empty((pixels, lanes), dtype)
        scratch = Scratch(packed, np.empty((2, entries), np.int32), np.empty((4, entries), dtype))
        for first, last in turns:
            work(first, last, jobs, Constant(lanes), scratch, items, planes, staging, *arguments)

    threads.parallel_for(worker, count * num_splits, max(min(thread_count, affordable), 1))


@helper
def job_of(index: int, jobs: Jobs, rule: Rule, lanes: int) -> Job:
    rest, position = divmod(index, rule.group_rows * rule.group_columns)
    rest, block = divmod(rest, (jobs.class_channels + lanes - 1) // lanes)
    rest, class_ = divmod(rest, jobs.classes)
    image, split = divmod(rest, jobs.num_splits)
    bin_rows = _bins_of(position // rule.group_columns, rule.group_rows, rule.bin_rows)
    bin_columns = _bins_of(position % rule.group_columns, rule.group_columns, rule.bin_columns)
    channel = class_ * jobs.class_channels + block * lanes
    channels = slice(channel, min(channel + lanes, (class_ + 1) * jobs.class_channels))
    return Job(image, class_, position, block, channels, bin_rows, bin_columns, split)


@inlined
def split_of(start: int, stop: int, jobs: Jobs, job: Job) -> tuple[int, int]:
    """The job's part of a range of boxes or rows."""
    size = stop - start
    return start + size * job.split // jobs.num_splits, start + size * (job.split + 1) // jobs.num_splits


@helper
def reads_little(items: Items, job: Job, boxes: HostArray, whole: Window) -> bool:
    """Whether packing each item's pixels is cheaper than packing whole planes, as for a few boxes on a large map."""
    budget = whole.rows * whole.columns / _ITEM_PACKING_COST
    bins = (job.bin_rows[1] - job.bin_rows[0]) * (job.bin_columns[1] - job.bin_columns[0])
    for box in boxes:
        budget -= bins * (abs(items.spans[box, 0, BIN_SIZE]) + 2) * (abs(items.spans[box, 1, BIN_SIZE]) + 2)
        if budget < 0:
            return False
    return True


@inlined
def row_in(packed: Pointer, window: Window, row: int, lanes: int) -> Pointer:
    """Where the map's pixel `(row, 0)` would be in a packed window."""
    return advance(packed, ((row - window.top) * window.columns - window.left) * lanes)


@inlined
def room_in(scratch: Scratch) -> tuple[BinWeights, BinWeights]:
    size, indices, values = scratch.indices.shape[1], address(scratch.indices), address(scratch.values)
    wy = BinWeights(indices, values, advance(values, size))
    return wy, BinWeights(advance(indices, size), advance(values, 2 * size), advance(values, 3 * size))


@inlined
def _bins_of(position: int, positions: int, bins: int) -> tuple[int, int]:
    """Along one axis, the range of bins for which `bin * positions // bins` is this position."""
    return (position * bins + positions - 1) // positions, ((position + 1) * bins + positions - 1) // positions
