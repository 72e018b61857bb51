"""Cutting the work into jobs.

A job is one image, class, position and block of output channels. It holds those planes in a slab, where a cell is
one vector. If that gives too few jobs, each is cut into pieces: of its boxes, or of its rows if it writes the maps.
No two jobs write to the same place, and no sum depends on the cuts.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from regionops.ops.ps_pool.cpu.taps import Items, Taps, read_boxes
from regionops.ops.ps_pool.options import DeformOptions, PositionSensitive, Rule
from regionops.ops.regions.cpu import SCRATCH_BYTES, channels_first
from regionops.runtime.cpu import slabs, threads
from regionops.runtime.cpu.jit import Constant, helper, inlined
from regionops.runtime.cpu.memory import HostArray, aligned_empty
from regionops.runtime.cpu.simd import TRANSPOSE_SIDE, address, advance
from regionops.runtime.cpu.slabs import Window
from regionops.runtime.spec import ceil_divide

# Cells that a typical item reads, for judging how many threads pay.
_CELLS_PER_ITEM = 8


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
    bins: Window
    """Those of a box's bins that have this position."""
    piece: int


class Scratch(NamedTuple):
    """One thread's."""

    slab: HostArray
    tile: HostArray
    """Room for one box's bins."""
    cells: HostArray
    numbers: HostArray
    """With `cells`, room for one item's taps."""


def find_items(options: PositionSensitive, boxes: HostArray, offset: HostArray | None, image_count: int) -> Items:
    rule, real = options.rule(), boxes.dtype.type
    offset = np.empty((0, 2, 1, 1), real) if offset is None else channels_first(offset, options.layout)
    # In floating point, as in the originals, where bin 13 of 22 reads part 12 of 22.
    sides = zip((rule.bin_rows, rule.bin_columns), offset.shape[2:], strict=True)
    parts = np.concatenate([np.arange(bins, dtype=real) / real(bins) * real(count) for bins, count in sides])
    trans_std = real(options.trans_std if isinstance(options, DeformOptions) else 0)
    images, spans = np.empty(len(boxes), np.int32), np.empty((len(boxes), 2, 3), real)
    items = Items(rule, images, spans, offset, parts.astype(np.int64), trans_std)
    read_boxes(boxes, real(options.spatial_scale), image_count, items)
    return items


def lanes_for(items: Items, pooled: HostArray) -> int:
    """A class of up to 32 channels is one block, so that its items are placed only once."""
    channels = pooled.shape[1] // (items.offset.shape[1] // 2)
    if 3 <= channels <= 32:
        return ceil_divide(channels, TRANSPOSE_SIDE) * TRANSPOSE_SIDE
    return slabs.lanes_for(channels, items.spans.itemsize)


def run_jobs(
    work: Callable[..., None],
    thread_count: int,
    items: Items,
    maps: HostArray,
    pooled: HostArray,
    *arguments: Any,
    writes_maps: bool = False,
) -> None:
    """Call `work(first, last, jobs, lanes, scratch, items, planes, pooled, *arguments)` for all jobs.

    `planes` is the `(N, C, H, W)` maps as `(positions, N, output channels, H, W)`.
    """
    rule, dtype, lanes = items.rule, items.spans.dtype, lanes_for(items, pooled)
    (images, _, height, width), outputs = maps.shape, pooled.shape[1]
    classes, positions = items.offset.shape[1] // 2, rule.group_rows * rule.group_columns
    # Splitting an axis never copies.
    planes = maps.reshape(images, outputs, positions, height, width).transpose(2, 0, 1, 3, 4)

    count = images * classes * positions * ceil_divide(outputs // classes, lanes)
    thread_count = threads.worth_using(thread_count, maps.size + _CELLS_PER_ITEM * pooled.size)
    pieces = ceil_divide(thread_count, max(count, 1))
    order = np.argsort(items.images, kind="stable")
    jobs = Jobs(order, np.searchsorted(items.images[order], np.arange(images + 1)), classes, outputs // classes, pieces)

    cells = (ceil_divide(height, pieces) if writes_maps else height) * width
    affordable = max(maps.nbytes, SCRATCH_BYTES) // max(cells * lanes * dtype.itemsize, 1)
    taps = max(height, width) + 2

    def worker(turns: threads.Turns) -> None:
        slab, tile = aligned_empty((cells, lanes), dtype), aligned_empty((*pooled.shape[2:], lanes), dtype)
        scratch = Scratch(slab, tile, np.empty((2, taps), np.int64), np.empty((4, taps), dtype))
        for first, last in turns:
            work(first, last, jobs, Constant(lanes), scratch, items, planes, pooled, *arguments)

    threads.share(worker, count * pieces, max(min(thread_count, affordable), 1))


@helper
def job_of(number: int, jobs: Jobs, rule: Rule, lanes: int) -> Job:
    rest, position = divmod(number, rule.group_rows * rule.group_columns)
    rest, block = divmod(rest, (jobs.class_channels + lanes - 1) // lanes)
    rest, class_ = divmod(rest, jobs.classes)
    image, piece = divmod(rest, jobs.pieces)
    top, rows = _bins_of(position // rule.group_columns, rule.group_rows, rule.bin_rows)
    left, columns = _bins_of(position % rule.group_columns, rule.group_columns, rule.bin_columns)
    channel = class_ * jobs.class_channels + block * lanes
    channels = slice(channel, min(channel + lanes, (class_ + 1) * jobs.class_channels))
    return Job(image, class_, position, block, channels, Window(top, left, rows, columns), piece)


@inlined
def piece_of(start: int, stop: int, jobs: Jobs, job: Job) -> tuple[int, int]:
    return start + (stop - start) * job.piece // jobs.pieces, start + (stop - start) * (job.piece + 1) // jobs.pieces


@inlined
def taps_in(scratch: Scratch, axis: int) -> Taps:
    size = scratch.cells.shape[1]
    numbers = advance(address(scratch.numbers), 2 * axis * size)
    return Taps(advance(address(scratch.cells), axis * size), numbers, advance(numbers, size))


@inlined
def _bins_of(group: int, groups: int, bins: int) -> tuple[int, int]:
    """The first bin that has a position, and their number."""
    first = (group * bins + groups - 1) // groups
    return first, ((group + 1) * bins + groups - 1) // groups - first
