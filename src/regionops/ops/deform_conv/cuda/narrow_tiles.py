"""A tile of `grad_input` in a narrow span, summed from `grad_samples` by a single warp (see `backward_input.py`).

A sample brings so few channels that the work is in locating it, and in its bilinear weights. So the lists of all taps
are taken as one, which keeps every step full. And `B` is never formed: it is separable, so the lanes are scaled by each
row's weight, and only the columns are left to the product. On an H200, forming `B` took four times as long.
"""

from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.common.cuda.arrays import Maps, element
from regionops.ops.deform_conv.cuda.blocks import ConvBlocks, Grouping, zero_accumulator
from regionops.ops.deform_conv.cuda.samples import Sampling, linear_weight, locate
from regionops.ops.deform_conv.cuda.tile_lists import TILE, TileLists, TileTask, entries_of, segment_range, unpack_entry
from regionops.runtime.cuda import versions
from regionops.runtime.cuda.language import find_ranks, jit
from regionops.runtime.cuda.products import multiply_add

_BLOCK_TAPS = tl.constexpr(16)
_MIN_SIDE = tl.constexpr(versions.min_product_side())


class JoinedLists(NamedTuple):
    """A task's segments of the lists of a block of taps, with their samples numbered through."""

    taps: Any  # (_BLOCK_TAPS,)
    starts: Any  # of each segment
    running_count: Any  # of their samples
    total: Any


@jit
def sum_narrow_tile(
    blocks: ConvBlocks,
    grouping: Grouping,
    grad_samples: Maps,
    sampling: Sampling,
    lists: TileLists,
    task: TileTask,
    channel: tl.tensor,  # (1, lanes), within the offset group
    has_channel: tl.tensor,
) -> tl.tensor:
    """The task's `(pixels, lanes)` sum."""
    height: tl.constexpr = blocks.lanes * TILE
    acc = zero_accumulator(grad_samples.data, _MIN_SIDE if height < _MIN_SIDE else height, _MIN_SIDE)
    for first_tap in range(task.first_tap, grouping.taps, task.num_splits * _BLOCK_TAPS):
        taps = first_tap + task.num_splits * tl.arange(0, _BLOCK_TAPS)
        starts, stops = segment_range(grouping, lists, task, taps)
        joined = JoinedLists(taps, starts, tl.cumsum(stops - starts), tl.sum(stops - starts))
        next_samples = _load_entries(blocks, grouping, sampling, lists, task, joined, 0)  # always a step ahead
        for first in range(0, joined.total, blocks.positions):
            tap, entry = next_samples
            next_samples = _load_entries(blocks, grouping, sampling, lists, task, joined, first + blocks.positions)
            row, column = unpack_entry(lists, entry)
            y, x, mask = locate(grouping, sampling, task.image, task.offset_group, tap, row, column, entry >= 0)
            plane_tap = task.plane * grouping.taps + tap[:, None]
            grad_ptr = element(grad_samples, plane_tap, channel, row[:, None], column[:, None])
            grad = tl.load(grad_ptr, (entry >= 0)[:, None] & has_channel, 0)
            by_rows, by_columns = _operands(grad, y - task.top, x - task.left, mask)
            acc = multiply_add(tl.trans(_padded(by_rows)), _padded(by_columns), acc, BF16_PARTS=True)
    acc = tl.trans(_unpadded(tl.trans(_unpadded(acc, TILE)), height))
    return tl.trans(tl.reshape(acc, (blocks.lanes, TILE * TILE)))


@jit
def _load_entries(
    blocks: ConvBlocks,
    grouping: Grouping,
    sampling: Sampling,
    lists: TileLists,
    task: TileTask,
    joined: JoinedLists,
    first: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The taps and entries of a block of samples. Past the last, entries are -1."""
    number = first + tl.arange(0, blocks.positions)
    slot, index = find_ranks(joined.running_count, number)
    tap, start = tl.gather(joined.taps, slot, 0), tl.gather(joined.starts, slot, 0)
    entry_ptr = entries_of(sampling, lists, task.plane * grouping.taps + tap) + (start + index)
    return tap, tl.load(entry_ptr, number < joined.total, -1)


@jit
def _operands(grad: tl.tensor, y: tl.tensor, x: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`grad` times each row's weight as `(samples, lanes * TILE)`, and `mask` times each column's as `(samples, TILE)`.

    H200: broadcasting takes 0.6 times as long as joining in float64, but 1.5 times as long in float16.
    """
    samples: tl.constexpr = grad.shape[0]
    height: tl.constexpr = grad.shape[1] * TILE
    if grad.dtype == tl.float64:
        line = tl.arange(0, TILE)[:, None]
        by_rows = linear_weight(y[None, :] - line)[None, :, :] * tl.trans(grad)[:, None, :]
        operands = (
            tl.trans(tl.reshape(by_rows, (height, samples))),
            tl.trans(linear_weight(x[None, :] - line) * mask[None, :]),
        )
    else:
        # The sums over one element hide the joins from Triton, which would else store two bytes at a time.
        by_rows = tl.sum(tl.reshape(_join_lines(grad, y[:, None], 0, 1), (samples, height, 1)), 2)
        by_columns = tl.sum(tl.reshape(_join_lines(mask, x, 0, 1), (samples, TILE, 1)), 2)
        operands = by_rows.to(grad.dtype), by_columns.to(grad.dtype)
    return operands


@jit
def _join_lines(values: tl.tensor, coordinate: tl.tensor, FIRST: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """`values` times the weight of every `STEP`th row or column. `tl.join` keeps a sample's products in one thread."""
    if STEP == TILE:
        scaled = values * linear_weight(coordinate - FIRST)
    else:
        even = _join_lines(values, coordinate, FIRST, 2 * STEP)
        scaled = tl.join(even, _join_lines(values, coordinate, FIRST + STEP, 2 * STEP))
    return scaled


@jit
def _padded(block: tl.tensor) -> tl.tensor:
    """With a column of zeros after each, if there are too few for a product."""
    if block.shape[1] < _MIN_SIDE:
        block = tl.reshape(tl.join(block, tl.zeros_like(block)), (block.shape[0], _MIN_SIDE))
    return block


@jit
def _unpadded(block: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    if COLUMNS < _MIN_SIDE:
        block, _ = tl.split(tl.reshape(block, (block.shape[0], COLUMNS, 2)))
    return block
