"""`grad_value`, without atomic additions: one warp owns a 4 × 8 tile of one level, in one head of one image.

`tile_masks.py` finds the samples that touch the tile. Adding 32 of them to it is a product on tensor cores, with the
`(pixels, samples)` matrix `B` of bilinear weights times attention weights:

    tile += B @ grad_output[the samples' queries]
"""

from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.ms_deform_attn.cuda.samples import (
    Samples,
    channel_ptrs,
    count_levels,
    in_arithmetic_type,
    load_weights,
    locate,
)
from regionops.ops.ms_deform_attn.cuda.tile_masks import (
    TILE_HEIGHT,
    TILE_WIDTH,
    WORDS_PER_LOAD,
    TileMasks,
    build_tile_masks,
    find_samples,
    reuses_masks,
    tile_mask_ptrs,
)
from regionops.ops.ms_deform_attn.cuda.tiles import TILE_PIXELS, Tile, estimate_splits, find_tile, max_partials
from regionops.runtime.cuda.language import clip, count_bits, jit, pdl_wait
from regionops.runtime.cuda.products import multiply_add, multiply_add_weights
from regionops.runtime.cuda.recipe import Buffer, Constant, Recipe
from regionops.runtime.spec import ITEM_SIZES, arithmetic_type, ceil_divide

_BLOCK_SAMPLES = tl.constexpr(32)  # one for each thread
# By the size of an element. H100, the `encoder` workload in float32: 736 µs, against 805 with no limit.
_MAX_REGISTERS = {2: 128, 4: 168, 8: 0}


class Targets(NamedTuple):
    """Where the sums go."""

    grad_value_ptr: Any  # (N, S, M, D)
    partials_ptr: Any  # (N * M, max_partials, TILE_PIXELS, D)
    max_partials: Any
    blocks: Any  # heads of all images, times blocks of channels
    block_channels: Any


def launch_grad_value(recipe: Recipe, grad_output: Buffer, samples: Samples, grad_value: Buffer) -> None:
    images, _, heads, channels = grad_value.shape
    batch_heads, item_size = images * heads, ITEM_SIZES[grad_value.dtype]
    block_channels = 32 if channels > 16 and item_size <= 4 and recipe.has_tensor_cores else 16
    blocks = batch_heads * ceil_divide(channels, block_channels)
    shape = batch_heads, max_partials(samples), TILE_PIXELS.value, channels
    partials = recipe.allocate(shape, arithmetic_type(grad_value.dtype))
    targets = Targets(grad_value, partials, max_partials(samples), blocks, Constant(block_channels))

    masks = build_tile_masks(recipe, samples, batch_heads)
    max_registers = _MAX_REGISTERS[item_size] if recipe.has_tensor_cores else 0
    programs = blocks * estimate_splits(samples)
    launch = recipe.launch(
        ms_deform_attn_grad_value_kernel, programs, 1, enable_fp_fusion=True, max_registers=max_registers
    )
    launch(grad_output, samples, masks, targets)
    recipe.launch(ms_deform_attn_reduce_partials_kernel, blocks * targets.max_partials)(samples, targets)


@jit
def ms_deform_attn_grad_value_kernel(
    grad_output_ptr: tl.tensor,  # (N, Q, M, D)
    samples: Samples,
    masks: TileMasks,
    targets: Targets,
) -> None:
    """One program owns one split of one tile, for a block of channels. If programs are too few, it takes several."""
    pdl_wait()
    first, batch_head, channel = _program_position(samples, targets)
    step = tl.num_programs(0) // targets.blocks
    if count_levels(samples) == 0:
        for pixel in range(first, samples.pixels, step):
            grad_ptrs = channel_ptrs(samples, targets.grad_value_ptr, batch_head, samples.pixels, pixel, channel)
            tl.store(grad_ptrs, 0, channel < samples.channels)
        return

    tile, total = find_tile(samples, first, ONLY_PARTIALS=False)
    for index in range(first, total, step):
        if index != first:
            tile, _total = find_tile(samples, index, ONLY_PARTIALS=False)
        acc = _sum_samples(grad_output_ptr, samples, masks, batch_head, channel, tile)
        if tile.num_splits > 1:
            tl.store(
                _partial_ptrs(samples, targets, batch_head, channel, tile.partial), acc, channel < samples.channels
            )
        else:
            _store_tile(samples, targets, batch_head, channel, tile, acc)


@jit
def ms_deform_attn_reduce_partials_kernel(samples: Samples, targets: Targets) -> None:
    """There is a program for each partial sum and block of channels. That of a tile's first split adds up the tile."""
    pdl_wait()
    index, batch_head, channel = _program_position(samples, targets)
    if count_levels(samples) == 0:
        return
    tile, total = find_tile(samples, index, ONLY_PARTIALS=True)
    if index < total and tile.split == 0:
        acc = in_arithmetic_type(samples, tl.zeros((TILE_PIXELS, targets.block_channels), tl.float32))
        for split in tl.range(tile.num_splits, loop_unroll_factor=4):
            partial_ptrs = _partial_ptrs(samples, targets, batch_head, channel, tile.partial + split)
            acc += tl.load(partial_ptrs, channel < samples.channels, 0)
        _store_tile(samples, targets, batch_head, channel, tile, acc)


@jit
def _sum_samples(
    grad_output_ptr: tl.tensor,
    samples: Samples,
    masks: TileMasks,
    batch_head: tl.tensor,
    channel: tl.tensor,
    tile: Tile,
) -> tl.tensor:
    """`(TILE_PIXELS, channels)`. All splits search the whole masks, and take turns at the blocks of samples found."""
    level = tile.level
    row_mask_ptr, column_mask_ptr = tile_mask_ptrs(samples, masks, batch_head, tile.top, tile.left, level.first_point)
    level_words = level.points * masks.query_blocks
    thread = tl.arange(0, _BLOCK_SAMPLES)
    word = thread[:, None] * WORDS_PER_LOAD + tl.arange(0, WORDS_PER_LOAD)[None, :]
    row_words = tl.load(row_mask_ptr + word, word < level_words, 0)
    column_words = tl.load(column_mask_ptr + word, word < level_words, 0)

    acc = in_arithmetic_type(samples, tl.zeros((TILE_PIXELS, channel.shape[1]), tl.float32))
    first_rank = tile.split * _BLOCK_SAMPLES  # of this split's next block, among the samples of the words at hand
    for first_word in range(0, level_words, word.numel):
        words = (row_words & column_words).to(tl.uint32, bitcast=True)
        next_word = first_word + word.numel + word  # loaded early, so that it arrives during the products
        row_words = tl.load(row_mask_ptr + next_word, next_word < level_words, 0)
        column_words = tl.load(column_mask_ptr + next_word, next_word < level_words, 0)

        counts = tl.sum(count_bits(words), 1)
        count = tl.sum(counts)
        if first_rank < count:
            running_count = tl.cumsum(counts)
            while first_rank < count:
                rank = first_rank + thread
                query, point = find_samples(words, running_count, rank, first_word, level.points)
                found = query, level.first_point + point, rank < count
                acc = _add_samples(grad_output_ptr, samples, batch_head, channel, tile, found, acc)
                first_rank += tile.num_splits * _BLOCK_SAMPLES
        first_rank -= tl.cdiv(count, _BLOCK_SAMPLES) * _BLOCK_SAMPLES
    return acc


@jit
def _add_samples(
    grad_output_ptr: tl.tensor,
    samples: Samples,
    batch_head: tl.tensor,
    channel: tl.tensor,
    tile: Tile,
    found: tl.tuple,
    acc: tl.tensor,
) -> tl.tensor:
    """`acc + B @ grad_output[query]`."""
    query, point, exists = found
    if reuses_masks(tile.level.height, tile.level.width):  # a weight of 0 would not keep out another tile's NaN
        exists &= _touches_tile(samples, batch_head, tile, found)
    # This gather moves nothing. Without it, Triton would repeat the whole search in the layout of the load below.
    row = tl.gather(tl.where(exists, query, -1), tl.arange(0, _BLOCK_SAMPLES), 0)[:, None]
    grad_ptrs = channel_ptrs(samples, grad_output_ptr, batch_head, samples.queries, row, channel)
    grad = tl.load(grad_ptrs, (row >= 0) & (channel < samples.channels), 0)

    y, x, _ = locate(samples, batch_head, query, point, exists, tile.level.height, tile.level.width)
    weight, scale = load_weights(samples, batch_head, query, point, exists), 1.0
    if grad.dtype == tl.float16:
        weight, scale = _scale_for_float16(weight)
    pixel = tl.arange(0, TILE_PIXELS)[:, None]
    row_weight = clip(1 - tl.abs((y - tile.top)[None, :] - pixel // TILE_WIDTH), 0.0, 1.0)
    column_weight = clip(1 - tl.abs((x - tile.left)[None, :] - pixel % TILE_WIDTH), 0.0, 1.0)
    bilinear = row_weight * (column_weight * weight[None, :])
    if grad.dtype == acc.dtype:
        acc = multiply_add(bilinear, grad, acc)
    else:  # added outside the tensor cores, whose rounding towards zero would build up over a long list
        acc += scale * multiply_add_weights(bilinear, grad, tl.zeros_like(acc))
    return acc


@jit
def _touches_tile(samples: Samples, batch_head: tl.tensor, tile: Tile, found: tl.tuple) -> tl.tensor:
    query, point, exists = found
    y, x, _ = locate(samples, batch_head, query, point, exists, tile.level.height, tile.level.width)
    return (y > tile.top - 1) & (y < tile.top + TILE_HEIGHT) & (x > tile.left - 1) & (x < tile.left + TILE_WIDTH)


@jit
def _scale_for_float16(weight: tl.tensor) -> tl.tuple:
    """Weights divided by a power of two, and that power. The largest is then near the top of float16's range."""
    largest_exponent = tl.max((weight.to(tl.int32, bitcast=True) >> 23) & 255)  # with its bias of 127
    exponent = tl.maximum(largest_exponent - 14, 1)
    scale = (exponent << 23).to(tl.float32, bitcast=True)
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    return weight * inverse, scale


@jit
def _program_position(samples: Samples, targets: Targets) -> tl.tuple:
    """A program's index in its head, its `batch_head` and its channels. Heads vary fastest, so long splits lead."""
    channel_blocks: tl.constexpr = (samples.channels + targets.block_channels - 1) // targets.block_channels
    index, block = tl.program_id(0) // targets.blocks, tl.program_id(0) % targets.blocks
    channel = block % channel_blocks * targets.block_channels + tl.arange(0, targets.block_channels)
    return index, block // channel_blocks, channel[None, :]


@jit
def _partial_ptrs(
    samples: Samples, targets: Targets, batch_head: tl.tensor, channel: tl.tensor, partial: tl.tensor
) -> tl.tensor:
    first_row = (batch_head.to(tl.int64) * targets.max_partials + partial) * TILE_PIXELS
    return targets.partials_ptr + (first_row + tl.arange(0, TILE_PIXELS)[:, None]) * samples.channels + channel


@jit
def _store_tile(
    samples: Samples, targets: Targets, batch_head: tl.tensor, channel: tl.tensor, tile: Tile, acc: tl.tensor
) -> None:
    level, within = tile.level, tl.arange(0, TILE_PIXELS)[:, None]
    row, column = tile.top + within // TILE_WIDTH, tile.left + within % TILE_WIDTH
    pixel = level.first_pixel + row * level.width + column
    grad_ptrs = channel_ptrs(samples, targets.grad_value_ptr, batch_head, samples.pixels, pixel, channel)
    tl.store(grad_ptrs, acc, (row < level.height) & (column < level.width) & (channel < samples.channels))
