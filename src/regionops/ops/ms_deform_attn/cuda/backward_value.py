"""`grad_value`, without atomic additions: one program owns an 8×8 tile of one level, in one head of one image.

`tile_masks.py` finds the samples that touch the tile. Adding them to it is a product on tensor cores, with the
`(pixels, samples)` matrix `B` of bilinear weights times attention weights:

    tile += B @ grad_output[the samples' queries]

A coarse level has as many samples as a fine one but few tiles. So each of its tiles is split among several programs
(split-K), and a last kernel adds their partial sums in a fixed order.
"""

from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.ms_deform_attn.cuda.samples import (
    Samples,
    channel_ptrs,
    count_levels,
    in_arithmetic_type,
    level_sizes,
    load_weights,
    locate,
)
from regionops.ops.ms_deform_attn.cuda.tile_masks import WORD, TileMasks, build_tile_masks, mask_ptr
from regionops.runtime.cuda.language import clip, count_bits, find_ranks, jit, pdl_wait
from regionops.runtime.cuda.products import multiply_add
from regionops.runtime.cuda.recipe import Buffer, Recipe, as_constants
from regionops.runtime.spec import arithmetic_type, ceil_divide, next_power_of_two

TUNE = dict(samples=32, words=128, split=1024, warps=1, regs=0, bf16=False, transposed=False, order=0)


class TileConfig(NamedTuple):
    channels: Any
    samples: Any  # in one product
    words: Any  # of a mask, searched at a time
    samples_per_split: Any
    bf16: Any
    transposed: Any
    order: Any


class Tile(NamedTuple):
    """A program's share of `grad_value`, and the level that it lies on."""

    top: Any
    left: Any
    split: Any
    num_splits: Any
    first_partial: Any  # where the tile's splits start among its plane's partial sums
    height: Any
    width: Any
    first_pixel: Any
    points: Any
    first_point: Any


def launch_grad_value(recipe: Recipe, grad_output: Buffer, samples: Samples, grad_value: Buffer) -> None:
    images, pixels, heads, channels = grad_value.shape
    planes = images * heads
    masks = build_tile_masks(recipe, samples, planes)
    config = TileConfig(min(max(next_power_of_two(channels), 16), 64), *[TUNE[k] for k in ("samples", "words", "split", "bf16", "transposed", "order")])
    tile_pixels = masks.tile_height.value * masks.tile_width.value
    max_partials = max(samples.queries * samples.total_points.value // config.samples_per_split, 2)
    partials = recipe.allocate((planes, max_partials, tile_pixels, channels), arithmetic_type(grad_value.dtype))
    # The host may not know the levels' shapes. Where this is too few, programs take several tiles.
    programs = ceil_divide(pixels * 5, tile_pixels * 4) + len(samples.points) + max_partials * 3 // 4
    plane_blocks = planes * ceil_divide(channels, config.channels)
    launch = recipe.launch(ms_deform_attn_grad_value_kernel, plane_blocks * programs, TUNE["warps"], True, TUNE["regs"])
    launch(as_constants(config), grad_output, samples, masks, partials, max_partials, grad_value, programs)
    launch = recipe.launch(ms_deform_attn_reduce_partials_kernel, plane_blocks * max_partials)
    launch(as_constants(config), samples, masks, partials, max_partials, grad_value)


@jit
def ms_deform_attn_grad_value_kernel(
    config: TileConfig,
    grad_output_ptr: tl.tensor,  # (N, Q, M, D)
    samples: Samples,
    masks: TileMasks,
    partials_ptr: tl.tensor,  # (planes, max_partials, pixels of a tile, D)
    max_partials: tl.tensor,
    grad_value_ptr: tl.tensor,  # (N, S, M, D)
    programs: tl.tensor,  # for each plane and block of channels
) -> None:
    """One program owns one split of one tile, for a block of channels. It takes further ones if they outnumber the programs."""
    pdl_wait()
    if config.order:
        plane, channel = _plane_and_channels(config, samples, tl.program_id(0) % (tl.num_programs(0) // programs))
        first = tl.program_id(0) // (tl.num_programs(0) // programs)
    else:
        plane, channel = _plane_and_channels(config, samples, tl.program_id(0) // programs)
        first = tl.program_id(0) % programs
    levels = count_levels(samples)
    if levels == 0:
        _clear(config, samples, plane, channel, grad_value_ptr, first, programs)
        return
    tile, total = _find_tile(config, samples, masks, first, False)
    for index in range(first, total, programs):
        if index != first:
            tile, total = _find_tile(config, samples, masks, index, False)
        acc = _sum_tile(config, grad_output_ptr, samples, masks, plane, channel, tile)
        if tile.num_splits > 1:
            partial_ptrs = _partial_ptrs(samples, masks, partials_ptr, max_partials, plane, tile.first_partial + tile.split, channel)
            tl.store(partial_ptrs, acc, channel < samples.channels)
        else:
            _store_tile(samples, masks, grad_value_ptr, plane, channel, tile, acc)


@jit
def ms_deform_attn_reduce_partials_kernel(
    config: TileConfig,
    samples: Samples,
    masks: TileMasks,
    partials_ptr: tl.tensor,  # (planes, max_partials, pixels of a tile, D)
    max_partials: tl.tensor,
    grad_value_ptr: tl.tensor,  # (N, S, M, D)
) -> None:
    """There is a program for each partial sum and block of channels. That of a tile's first split adds up the tile."""
    pdl_wait()
    plane, channel = _plane_and_channels(config, samples, tl.program_id(0) // max_partials)
    if count_levels(samples) > 0:
        index = tl.program_id(0) % max_partials
        tile, total = _find_tile(config, samples, masks, index, True)
        if index < total and tile.split == 0:
            acc = tl.zeros((masks.tile_height * masks.tile_width, config.channels), partials_ptr.dtype.element_ty)
            for split in tl.range(tile.num_splits, loop_unroll_factor=2):
                partial_ptrs = _partial_ptrs(samples, masks, partials_ptr, max_partials, plane, index + split, channel)
                acc += tl.load(partial_ptrs, channel < samples.channels, 0)
            _store_tile(samples, masks, grad_value_ptr, plane, channel, tile, acc)


@jit
def _sum_tile(
    config: TileConfig, grad_output_ptr: tl.tensor, samples: Samples, masks: TileMasks, plane: tl.tensor, channel: tl.tensor, tile: Tile
) -> tl.tensor:
    """`(pixels, channels)`. Every split searches the whole masks, and they take turns at the blocks of samples found."""
    first_word, level_words = tile.first_point * masks.query_blocks, tile.points * masks.query_blocks
    row_mask_ptr = mask_ptr(samples, masks, plane, 0, tile.top // masks.tile_height) + first_word
    column_mask_ptr = mask_ptr(samples, masks, plane, 1, tile.left // masks.tile_width) + first_word
    pixel = tl.arange(0, masks.tile_height * masks.tile_width)[:, None]
    acc = in_arithmetic_type(samples, tl.zeros((pixel.shape[0], config.channels), tl.float32))
    if config.transposed:
        acc = tl.trans(acc)
    first_rank = tile.split * config.samples
    group_size: tl.constexpr = config.words // config.samples
    lane = tl.arange(0, config.samples)
    word = lane[:, None] * group_size + tl.arange(0, group_size)[None, :]
    ahead = tl.load(row_mask_ptr + word, word < level_words, 0) & tl.load(column_mask_ptr + word, word < level_words, 0)
    for start in range(0, level_words, config.words):
        words = ahead.to(tl.uint32, bitcast=True)
        later = start + config.words + word
        row_words, column_words = tl.load(row_mask_ptr + later, later < level_words, 0), tl.load(column_mask_ptr + later, later < level_words, 0)
        counts = tl.sum(count_bits(words), 1)
        count = tl.sum(counts)
        if first_rank < count:
            cumulative = tl.cumsum(counts)
            while first_rank < count:
                rank = first_rank + lane
                exists = rank < count
                bit = _find_set_bits(words, cumulative, rank).to(tl.uint32)
                found_word = tl.cast(start, tl.uint32) + bit // WORD
                block = found_word // tl.cast(tile.points, tl.uint32)
                point = tile.first_point + (found_word - block * tile.points).to(tl.int32)
                query = (block * WORD + bit % WORD).to(tl.int32)
                grad_query = tl.gather(tl.where(exists, query, -1), lane, 0)
                grad_ptrs = channel_ptrs(samples, grad_output_ptr, plane, samples.queries, grad_query[:, None], channel)
                grad = tl.load(grad_ptrs, (grad_query[:, None] >= 0) & (channel < samples.channels), 0)
                y, x, _ = locate(samples, plane, query, point, exists, tile.height, tile.width)
                weight = load_weights(samples, plane, query, point, exists)
                y, x = y - tile.top, x - tile.left
                row_weight = clip(1 - tl.abs(y[None, :] - pixel // masks.tile_width), 0.0, 1.0)
                column_weight = clip(1 - tl.abs(x[None, :] - pixel % masks.tile_width), 0.0, 1.0) * weight[None, :]
                matrix = (row_weight * column_weight).to(grad.dtype)
                if config.transposed:
                    acc = multiply_add(tl.trans(grad), tl.trans(matrix), acc, BF16_PARTS=config.bf16)
                else:
                    acc = multiply_add(matrix, grad, acc, BF16_PARTS=config.bf16)
                first_rank += tile.num_splits * config.samples
        ahead = row_words & column_words
        first_rank -= tl.cdiv(count, config.samples) * config.samples
    if config.transposed:
        acc = tl.trans(acc)
    return acc


@jit
def _find_set_bits(words, cumulative, rank):
    slot, rank = find_ranks(cumulative, rank)
    group = tl.gather(words, tl.broadcast_to(slot[:, None], words.shape), 0)
    counts = count_bits(group)
    running = tl.cumsum(counts, 1)
    is_before = running <= rank[:, None]
    column = tl.sum(is_before.to(tl.int32), 1)
    rank -= tl.sum(tl.where(is_before, counts, 0), 1)
    word = tl.sum(tl.where(tl.arange(0, words.shape[1])[None, :] == column[:, None], group, 0), 1)
    index = (slot * words.shape[1] + column) * WORD
    for level in tl.static_range(1, 6):
        in_low_half = count_bits(word & ((1 << (32 >> level)) - 1))
        skipped = tl.where(in_low_half <= rank, 32 >> level, 0)
        word, index = word >> skipped.to(tl.uint32), index + skipped
        rank = tl.where(in_low_half <= rank, rank - in_low_half, rank)
    return index


@jit
def _find_tile(config: TileConfig, samples: Samples, masks: TileMasks, index: tl.tensor, ONLY_SPLIT: tl.constexpr) -> tl.tuple:
    """The split with this index among those of all tiles of a plane, and how many there are.

    The coarse levels come first, since their splits take longest. `ONLY_SPLIT` leaves out levels with one split a tile.
    """
    zero = tl.zeros((), tl.int32)
    found = zero, zero + 1, zero, zero + 1, zero + 1, zero, zero, zero
    first_pixel, first_point, total, partials = samples.pixels, zero + samples.total_points, zero, zero
    for level in tl.static_range(len(samples.points) - 1, -1, -1):
        height, width, points = level_sizes(samples, level)
        first_pixel -= height * width
        first_point -= points
        tiles = tl.cdiv(height, masks.tile_height) * tl.cdiv(width, masks.tile_width)
        num_splits = tl.maximum(samples.queries * points // config.samples_per_split // tiles, 1)
        if index >= total:
            found = index - total, num_splits, partials, height, width, first_pixel, points, first_point
        partials += tl.where(num_splits > 1, tiles * num_splits, 0)
        total = partials if ONLY_SPLIT else total + tiles * num_splits
    within, num_splits, partials, height, width, first_pixel, points, first_point = found
    tile, tile_columns = within // num_splits, tl.cdiv(width, masks.tile_width)
    top, left = tile // tile_columns * masks.tile_height, tile % tile_columns * masks.tile_width
    first_partial = partials + tile * num_splits
    return Tile(top, left, within % num_splits, num_splits, first_partial, height, width, first_pixel, points, first_point), total


@jit
def _plane_and_channels(config: TileConfig, samples: Samples, index: tl.tensor) -> tl.tuple:
    channel_blocks: tl.constexpr = (samples.channels + config.channels - 1) // config.channels
    return index // channel_blocks, index % channel_blocks * config.channels + tl.arange(0, config.channels)[None, :]


@jit
def _partial_ptrs(samples: Samples, masks: TileMasks, partials_ptr: tl.tensor, max_partials: tl.tensor, plane: tl.tensor, partial: tl.tensor, channel: tl.tensor) -> tl.tensor:
    tile_pixels: tl.constexpr = masks.tile_height * masks.tile_width
    first_row = (plane.to(tl.int64) * max_partials + partial) * tile_pixels
    return partials_ptr + (first_row + tl.arange(0, tile_pixels)[:, None]) * samples.channels + channel


@jit
def _store_tile(samples: Samples, masks: TileMasks, grad_value_ptr: tl.tensor, plane: tl.tensor, channel: tl.tensor, tile: Tile, acc: tl.tensor) -> None:
    pixel = tl.arange(0, masks.tile_height * masks.tile_width)[:, None]
    row, column = tile.top + pixel // masks.tile_width, tile.left + pixel % masks.tile_width
    grad_ptrs = channel_ptrs(samples, grad_value_ptr, plane, samples.pixels, tile.first_pixel + row * tile.width + column, channel)
    tl.store(grad_ptrs, acc, (row < tile.height) & (column < tile.width) & (channel < samples.channels))


@jit
def _clear(config: TileConfig, samples: Samples, plane: tl.tensor, channel: tl.tensor, grad_value_ptr: tl.tensor, first: tl.tensor, step: tl.tensor) -> None:
    for pixel in range(first, samples.pixels, step):
        tl.store(channel_ptrs(samples, grad_value_ptr, plane, samples.pixels, pixel, channel), 0, channel < samples.channels)
