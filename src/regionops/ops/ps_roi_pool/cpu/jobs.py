"""Cutting the work into jobs.

A job is one image, class, position and block of output channels. It holds those planes in a slab, where a cell is
one vector. If that gives too few jobs, each is cut into pieces: of its boxes, or of its rows if it writes the maps.
No two jobs write to the same place, and no sum depends on the cuts.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from regionops.ops.common.cpu.jobs import SCRATCH_BYTES
from regionops.ops.common.cpu.taps import room_for_a_bin
from regionops.ops.ps_roi_pool.cpu.taps import BIN_SIZE, Band, Items
from regionops.ops.ps_roi_pool.shapes import Rule
from regionops.runtime.cpu import threads
from regionops.runtime.cpu.jit import Constant, helper, inlined
from regionops.runtime.cpu.memory import HostArray, aligned_empty
from regionops.runtime.cpu.packing import Window
from regionops.runtime.cpu.simd import Pointer, address, advance
from regionops.runtime.spec import ceil_divide

# Cells that a typical item reads, for judging how many threads pay.
_CELLS_PER_ITEM = 8
# How many times dearer a cell is to copy in an item's window than in a whole plane.
_PIECEMEAL_COST = 6


class Jobs(NamedTuple):
    order: HostArray
    """The boxes' numbers, sorted by image."""
    starts: HostArray
    """Where each image's boxes start in `order`, and lastly where they end."""
    classes: int
    class_channels: int
    pieces: int


class Job(NamedTuple):
    image: int
    class_: int
    position: int
    block: int
    channels: slice
    """Of the output. Arrays are cut to these before a copy, so that it cannot stray into the next class."""
    rows: tuple[int, int]
    """With `columns`, the ranges of the bins that have this position."""
    columns: tuple[int, int]
    piece: int


class Scratch(NamedTuple):
    """One thread's."""

    slab: HostArray
    cells: HostArray
    numbers: HostArray
    """With `cells`, room for one item's taps."""


def run_jobs(
    work: Callable[..., None],
    thread_count: int,
    items: Items,
    maps: HostArray,
    stage: HostArray,
    *arguments: Any,
    writes_maps: bool = False,
) -> None:
    """Call `work(first, last, jobs, lanes, scratch, items, planes, stage, *arguments)` for all jobs.

    `planes` is the `(N, C, H, W)` maps as `(positions, N, output channels, H, W)`.
    """
    (images, channels, height, width), (classes, blocks, *_, lanes), dtype = maps.shape, stage.shape, stage.dtype
    positions = items.rule.group_rows * items.rule.group_columns
    outputs = channels // positions
    # Splitting an axis never copies.
    planes = maps.reshape(images, outputs, positions, height, width).transpose(2, 0, 1, 3, 4)

    count = images * classes * positions * blocks
    thread_count = threads.worth_using(thread_count, maps.size + _CELLS_PER_ITEM * stage.size)
    pieces = ceil_divide(thread_count, max(count, 1))
    order = np.argsort(items.images, kind="stable")
    jobs = Jobs(order, np.searchsorted(items.images[order], np.arange(images + 1)), classes, outputs // classes, pieces)

    cells = (ceil_divide(height, pieces) if writes_maps else height) * width
    affordable = max(maps.nbytes, SCRATCH_BYTES) // max(cells * lanes * dtype.itemsize, 1)
    taps = room_for_a_bin(maps.shape)

    def worker(turns: threads.Turns) -> None:
        scratch = Scratch(
            aligned_empty((cells, lanes), dtype), np.empty((2, taps), np.int32), np.empty((4, taps), dtype)
        )
        for first, last in turns:
            work(first, last, jobs, Constant(lanes), scratch, items, planes, stage, *arguments)

    threads.parallel_for(worker, count * pieces, max(min(thread_count, affordable), 1))


@helper
def job_of(number: int, jobs: Jobs, rule: Rule, lanes: int) -> Job:
    rest, position = divmod(number, rule.group_rows * rule.group_columns)
    rest, block = divmod(rest, (jobs.class_channels + lanes - 1) // lanes)
    rest, class_ = divmod(rest, jobs.classes)
    image, piece = divmod(rest, jobs.pieces)
    rows = _bins_of(position // rule.group_columns, rule.group_rows, rule.bin_rows)
    columns = _bins_of(position % rule.group_columns, rule.group_columns, rule.bin_columns)
    channel = class_ * jobs.class_channels + block * lanes
    channels = slice(channel, min(channel + lanes, (class_ + 1) * jobs.class_channels))
    return Job(image, class_, position, block, channels, rows, columns, piece)


@inlined
def piece_of(start: int, stop: int, jobs: Jobs, job: Job) -> tuple[int, int]:
    return start + (stop - start) * job.piece // jobs.pieces, start + (stop - start) * (job.piece + 1) // jobs.pieces


@helper
def reads_little(items: Items, job: Job, boxes: HostArray, whole: Window) -> bool:
    """Whether copying each item's cells is cheaper than copying the whole planes, as for a few boxes on a large map."""
    budget = whole.rows * whole.columns / _PIECEMEAL_COST
    bins = (job.rows[1] - job.rows[0]) * (job.columns[1] - job.columns[0])
    for box in boxes:
        budget -= bins * (abs(items.spans[box, 0, BIN_SIZE]) + 2) * (abs(items.spans[box, 1, BIN_SIZE]) + 2)
        if budget < 0:
            return False
    return True


@inlined
def window_of(down: Band, rows: int, across: Band, columns: int) -> Window:
    top, left = int(np.int64(down.cells[0])), int(np.int64(across.cells[0]))
    return Window(top, left, down.cells[rows - 1] + 1 - top, across.cells[columns - 1] + 1 - left)


@inlined
def row_in(slab: Pointer, window: Window, row: int, lanes: int) -> Pointer:
    """Where the map's cell `(row, 0)` would be."""
    return advance(slab, ((row - window.top) * window.columns - window.left) * lanes)


@inlined
def room_in(scratch: Scratch) -> tuple[Band, Band]:
    size, cells, numbers = scratch.cells.shape[1], address(scratch.cells), address(scratch.numbers)
    down = Band(cells, numbers, advance(numbers, size))
    return down, Band(advance(cells, size), advance(numbers, 2 * size), advance(numbers, 3 * size))


@inlined
def _bins_of(group: int, groups: int, bins: int) -> tuple[int, int]:
    return (group * bins + groups - 1) // groups, ((group + 1) * bins + groups - 1) // groups
