"""Splitting the backward pass so that no sum depends on the number of threads.

The arrays alone decide how a chunk's positions are split. Each split has partial sums of its own, which are added in
order afterwards. For `grad_input` they are planes as in `packed_input.py`, of only the rows that its offsets can reach.
"""

from typing import NamedTuple

import numpy as np

from regionops.ops.deform_conv.cpu.layer import BLOCK_CHANNELS, ChannelPartition, ConvLayer
from regionops.ops.deform_conv.cpu.packed_input import ROWS_PER_JOB, TOP_ROWS, first_row
from regionops.ops.deform_conv.cpu.tiles import clear, load_tile, pointer_to, tile_extent
from regionops.runtime.cpu import simd, threads
from regionops.runtime.cpu.casts import contiguous_as
from regionops.runtime.cpu.jit import helper, inlined, kernel
from regionops.runtime.cpu.memory import HostArray, aligned_empty
from regionops.runtime.cpu.packing import copy_matrix
from regionops.runtime.cpu.products import PANEL, PITCH
from regionops.runtime.cpu.simd import Pointer, address, advance
from regionops.runtime.spec import ceil_divide

# Split until there are this many jobs, or until a split would have fewer than this many positions.
_JOBS = 32
_MIN_POSITIONS_PER_SPLIT = 2 * PITCH
# The splits' planes together may take this much, or this many times what a single split's would.
_PLANE_BYTES = 64 << 20
_MAX_COPIES = 4


class PositionSplits(NamedTuple):
    edges: HostArray  # (splits + 1,): each split's first position, and lastly the number of positions
    rows: HostArray  # (splits, 2): the start and stop of its planes' rows. The first two take what is off the map
    starts: HostArray  # (splits + 1,): the pixels of one plane of each earlier split, added up
    grad_planes: HostArray  # (C * starts[-1],)


def count_splits(positions: int, partition: ChannelPartition) -> int:
    return max(min(ceil_divide(_JOBS, len(partition.blocks) - 1), positions // _MIN_POSITIONS_PER_SPLIT), 1)


def split_positions(
    layer: ConvLayer, shifts: HostArray, offset: HostArray, count: int, channels: int, thread_count: int
) -> PositionSplits:
    """Up to `count` splits, with planes for so many channels, which are not yet cleared."""
    edges = np.arange(count + 1) * (len(offset) * layer.rows * layer.columns) // count
    rows, offset_y = np.zeros((count, 2), np.int64), offset[:, ::2]

    def worker(turns: threads.JobRanges) -> None:
        tile = aligned_empty((PITCH,), shifts.dtype)
        for first, last in turns:
            _find_rows(first, last, layer, shifts, offset_y, edges, tile, rows)

    if channels:
        threads.parallel_for(worker, count, threads.useful_count(thread_count, offset_y.size))
    # Offsets that reach far would give every split a copy of the whole chunk, so join splits in pairs until they fit.
    row_bytes = channels * (layer.width + 1) * shifts.itemsize
    while np.diff(rows).sum() * row_bytes > max(_PLANE_BYTES, _MAX_COPIES * np.ptp(rows) * row_bytes):
        pairs = np.arange(0, len(rows), 2)
        edges = np.append(edges[pairs], edges[-1])
        rows = np.stack([np.minimum.reduceat(rows[:, 0], pairs), np.maximum.reduceat(rows[:, 1], pairs)], 1)
    pixels = ((rows[:, 1] - rows[:, 0]) * (layer.width + 1) + PANEL - 1) // PANEL * PANEL
    starts = np.concatenate([[0], pixels.cumsum()])
    return PositionSplits(edges, rows, starts, aligned_empty((channels * int(starts[-1]),), shifts.dtype))


def reduce_partials(partials: HostArray, result: HostArray, thread_count: int) -> None:
    """Write the sum of arrays of the result's size, which lie one after the other in `partials` and are overwritten."""
    if not result.size:
        return
    axis = int(np.argmax(result.shape[:2]))

    def worker(turns: threads.JobRanges) -> None:
        for first, last in turns:
            part = (slice(None),) * axis + (slice(first, last),)
            total, *others = (partial[part] for partial in partials.reshape(-1, *result.shape))
            with np.errstate(all="ignore"):
                for partial in others:
                    total += partial
            result[part] = contiguous_as(total, result.dtype)

    # NumPy's calls are short and each takes the GIL, so a thread needs more work than usual to pay.
    threads.parallel_for(worker, result.shape[axis], threads.useful_count(thread_count, partials.size // 8))


def reduce_grad_input(splits: PositionSplits, partition: ChannelPartition, grad: HostArray, thread_count: int) -> None:
    def worker(turns: threads.JobRanges) -> None:
        row_sums = aligned_empty((grad.shape[3] * BLOCK_CHANNELS,), splits.grad_planes.dtype)
        for first, last in turns:
            _reduce_rows(first, last, splits, partition.vectors, row_sums, grad)

    jobs = ceil_divide(len(grad) * grad.shape[2], ROWS_PER_JOB) * (len(partition.vectors) - 1)
    threads.parallel_for(worker, jobs, threads.useful_count(thread_count, 2 * grad.size))


@inlined
def grad_planes_of(splits: PositionSplits, split: int, channels: int) -> tuple[Pointer, int]:
    """Where a split's planes start, and the pixels in each."""
    start, stop = splits.starts[split], splits.starts[split + 1]
    return advance(address(splits.grad_planes), channels * start), stop - start


@kernel
def _find_rows(
    first: int,
    last: int,
    layer: ConvLayer,
    shifts: HostArray,  # (taps, 2)
    offset_y: HostArray,  # (N, D * taps, H', W')
    edges: HostArray,  # (splits + 1,)
    tile: HostArray,  # (PITCH,)
    rows: HostArray,  # (splits, 2)
) -> None:
    """One job finds the rows of the planes that one split can reach, from its least and greatest vertical offsets."""
    values = address(tile)
    for split in range(first, last):
        begin, end = edges[split], edges[split + 1]
        lowest = highest = simd.zeros(values, PANEL)
        for position in range(begin, end, PITCH):
            extent = tile_extent(position, end, PITCH)
            for channel in range(offset_y.shape[1]):
                load_tile(offset_y, channel, 1, extent, values)
                for column in range(0, extent.columns, PANEL):
                    vector = simd.load(values, column, lowest)
                    lowest = simd.where_greater(lowest, vector, vector, lowest)
                    highest = simd.where_greater(vector, highest, vector, highest)
        simd.store(values, 0, lowest)
        simd.store(values, PANEL, highest)
        min_offset = max_offset = 0.0
        for lane in range(PANEL):
            min_offset, max_offset = min(min_offset, values[lane]), max(max_offset, values[PANEL + lane])
        rows[split, 0] = max(_plane_row(layer, begin, shifts[0, 0] + np.floor(min_offset)) - TOP_ROWS, 0)
        # A sample has a second row, and in the last column its last corner begins a third.
        rows[split, 1] = _plane_row(layer, max(end - 1, begin), shifts[-1, 0] + np.ceil(max_offset)) + 3


@helper
def _plane_row(layer: ConvLayer, position: int, shift: float) -> int:
    """The row of the planes that is `shift` below a position's own, or the nearest one where a sample can start."""
    image, row = divmod(position // layer.columns, layer.rows)
    return first_row(image, layer.height) + int(min(max(row * layer.stride_height + shift, -1), layer.height - 1))


@kernel
def _reduce_rows(
    first: int, last: int, splits: PositionSplits, vectors: HostArray, row_sums: HostArray, grad_input: HostArray
) -> None:
    """One job writes a block of rows of one vector of the `(N, C, H, W)` `grad_input`. `row_sums` holds one row."""
    images, channels, height, width = grad_input.shape
    total = address(row_sums)
    for job in range(first, last):
        row_block, vector = divmod(job, len(vectors) - 1)
        channel, lanes = vectors[vector], vectors[vector + 1] - vectors[vector]
        for chunk_row in range(row_block * ROWS_PER_JOB, min((row_block + 1) * ROWS_PER_JOB, images * height)):
            image, y = divmod(chunk_row, height)
            row = first_row(image, height) + y
            clear(total, width * lanes)
            for split in range(len(splits.rows)):
                top = splits.rows[split, 0]
                if top + TOP_ROWS <= row < splits.rows[split, 1]:
                    planes, pixels = grad_planes_of(splits, split, channels)
                    partial = advance(planes, channel * pixels + ((row - top) * (width + 1) + 1) * lanes)
                    for index in range(width * lanes):
                        total[index] += partial[index]
            target, steps = pointer_to(grad_input, image, channel, y, 0)
            copy_matrix(total, (1, lanes), target, steps, (lanes, width))
