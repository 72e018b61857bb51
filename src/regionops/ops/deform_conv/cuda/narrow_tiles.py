"""A tile of `grad_input` in a narrow span, summed from `grad_samples` by a single warp (see `backward_input.py`).

A sample brings so few channels that the work is in locating it, and in its bilinear weights. So the lists of all taps
are taken as one, which keeps every step full. And `B` is never formed: it is separable, so the lanes are scaled by each
row's weight, and only the columns are left to the product. H200: 34 µs, not 132.
"""

import triton.language as tl

from regionops.ops.common.cuda.arrays import Maps, element
from regionops.ops.deform_conv.cuda.blocks import ConvBlocks, Grouping, zero_accumulator
from regionops.ops.deform_conv.cuda.samples import Sampling, linear_weight, locate
from regionops.ops.deform_conv.cuda.tile_lists import TILE, TileLists, entries_of, segment_range, unpack_entry
from regionops.runtime.cuda import versions
from regionops.runtime.cuda.language import find_ranks, jit
from regionops.runtime.cuda.products import multiply_add

_BLOCK_TAPS = tl.constexpr(16)
_MIN_SIDE = tl.constexpr(versions.min_product_side())


@jit
def sum_narrow_tile(
    blocks: ConvBlocks,
    grouping: Grouping,
    grad_samples: Maps,
    sampling: Sampling,
    lists: TileLists,
    tile: tl.tuple,
    share: tl.tuple,
    lanes: tl.tuple,
) -> tl.tensor:
    """The `(pixels, lanes)` sum of one segment of the lists of one split's taps."""
    plane, image, offset_group, tile_index, top, left = tile
    split_index, num_splits, segment, num_segments = share
    channel, has_channel = lanes
    height: tl.constexpr = blocks.lanes * TILE
    acc = zero_accumulator(grad_samples.data, _MIN_SIDE if height < _MIN_SIDE else height, _MIN_SIDE)
    for first_tap in range(split_index, grouping.taps, num_splits * _BLOCK_TAPS):
        taps = first_tap + num_splits * tl.arange(0, _BLOCK_TAPS)
        plane_taps = plane * grouping.taps + taps
        starts, stops = segment_range(lists, plane_taps, tile_index, segment, num_segments, taps < grouping.taps)
        total = tl.sum(stops - starts)
        listed = plane * grouping.taps, taps, starts, tl.cumsum(stops - starts), total
        next_samples = _load_entries(blocks, sampling, lists, listed, 0)  # always a step ahead
        for first in range(0, total, blocks.positions):
            tap, entry = next_samples
            next_samples = _load_entries(blocks, sampling, lists, listed, first + blocks.positions)
            row, column = unpack_entry(lists, entry)
            y, x, mask = locate(grouping, sampling, image, offset_group, tap, row, column, entry >= 0)
            plane_tap = plane * grouping.taps + tap[:, None]
            grad_ptr = element(grad_samples, plane_tap, channel, row[:, None], column[:, None])
            grad = tl.load(grad_ptr, (entry >= 0)[:, None] & has_channel, 0)
            by_rows, by_columns = _operands(grad, y - top, x - left, mask)
            acc = multiply_add(tl.trans(_padded(by_rows)), _padded(by_columns), acc, BF16_PARTS=True)
    acc = tl.trans(_unpadded(tl.trans(_unpadded(acc, TILE)), height))
    return tl.trans(tl.reshape(acc, (blocks.lanes, TILE * TILE)))


@jit
def _load_entries(
    blocks: ConvBlocks, sampling: Sampling, lists: TileLists, listed: tl.tuple, first: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The taps and entries of a block of samples, numbered through the taps' lists. Past the last, entries are -1."""
    first_plane_tap, taps, starts, running_count, total = listed
    number = first + tl.arange(0, blocks.positions)
    slot, index = find_ranks(running_count, number)
    tap = tl.gather(taps, slot, 0)
    entry_ptr = entries_of(sampling, lists, first_plane_tap + tap) + (tl.gather(starts, slot, 0) + index)
    return tap, tl.load(entry_ptr, number < total, -1)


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
