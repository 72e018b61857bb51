"""The backward pass to the feature map.

Scattering each item's gradient to its pixels would need atomics. Instead one program computes one tile of
`grad_input` in one plane, which is the channels of one class and position. It finds the items that touch the tile (see
`tile_masks.py`), and multiplies their weights by `grad_output` on tensor cores.

A small map has too few tiles to fill the GPU, and offsets may send all items to one of them. So a long list of items
is cut into ranges, each with its own copy of the result, and a last kernel adds up the copies (split-K).
"""

from typing import NamedTuple

import triton.language as tl

from regionops.ops.common.cuda.arrays import Maps, as_maps, channels_first, element
from regionops.ops.common.cuda.tile_masks import WORD, TileMasks, find_set_bits, load_tile_mask
from regionops.ops.ps_roi_pool.cuda import tile_masks
from regionops.ops.ps_roi_pool.cuda.items import ItemArgs, ItemAxis, as_items, count_classes, split_positions
from regionops.ops.ps_roi_pool.cuda.weights import axis_weights, max_samples
from regionops.ops.ps_roi_pool.shapes import AnyOptions, BackwardInputs, DeformBackwardInputs, GradInput, Rule
from regionops.runtime.cuda.language import count_bits, jit, pdl_wait
from regionops.runtime.cuda.products import multiply_parts, split, transposed
from regionops.runtime.cuda.recipe import Buffer, Constant, Recipe, as_constants
from regionops.runtime.cuda.split_k import allocate_partials, reduce_partials
from regionops.runtime.spec import ceil_divide, smallest_fitting


class ItemTileConfig(NamedTuple):
    """One program's tile of `grad_input`, and how it steps through the items, in powers of two."""

    height: int
    width: int
    channels: int
    items: int  # added up in one step
    words: int  # of the tile's mask, scanned at a time
    rows_with_channels: bool  # whether the product is `(rows · channels) × columns`, or `(rows · columns) × channels`
    num_warps: int
    target_programs: int = 512  # Items are split until there are this many. Narrow tiles gain a quarter from more.


# The keys are the most channels in a class that a config serves; the last also serves all wider classes. Narrow ones
# take one warp, since more would repeat its search. H200, two channels, 10,000 boxes: 100 µs rather than 167. On a
# large map that takes 164 µs with 64 words, and 237 with 32. With one channel a class, R-FCN's deformable pooling
# takes 162 µs in these tiles, and 194 in tiles of 32×32.
_CONFIGS = {
    1: ItemTileConfig(16, 16, 1, items=32, words=64, rows_with_channels=True, num_warps=1, target_programs=2048),
    4: ItemTileConfig(16, 16, 2, items=32, words=64, rows_with_channels=True, num_warps=1, target_programs=8192),
    32: ItemTileConfig(4, 64, 32, items=32, words=32, rows_with_channels=True, num_warps=4),
    64: ItemTileConfig(4, 16, 64, items=32, words=32, rows_with_channels=False, num_warps=4),
    128: ItemTileConfig(4, 16, 128, items=32, words=32, rows_with_channels=False, num_warps=4),
}
_FLOAT64_CONFIG = ItemTileConfig(8, 16, 4, 16, 32, rows_with_channels=True, num_warps=1, target_programs=8192)
_MIN_ITEMS_PER_SPLIT = 1024
# Beyond this many programs, each takes a whole row of tiles. Most tiles are empty then, and on an H200 that saves 40%.
_MAX_PROGRAMS = 65536


def backward_input(
    options: AnyOptions,
    recipe: Recipe,
    x: BackwardInputs[Buffer] | DeformBackwardInputs[Buffer],
    out: GradInput[Buffer],
) -> None:
    grad_input = channels_first(out.grad_input, options.layout)
    grad_output = as_maps(channels_first(x.grad_output, options.layout))
    rule, items = options.rule(), as_items(options, x.boxes, x.offset, grad_input)
    planes = count_classes(options, x.offset) * rule.group_rows * rule.group_columns
    channels = grad_input.shape[1] // planes
    config = _FLOAT64_CONFIG if grad_input.dtype == "float64" else smallest_fitting(_CONFIGS, channels)
    masks, axes = tile_masks.build_tile_masks(recipe, rule, items, planes, (config.height, config.width))

    programs = items.images * masks.tile_rows * masks.tile_columns * planes * ceil_divide(channels, config.channels)
    max_splits = max(masks.words * WORD.value // _MIN_ITEMS_PER_SPLIT, 1)
    num_splits = min(ceil_divide(config.target_programs, programs), max_splits)
    is_split = recipe.either("split_k", num_splits > 1)
    target = allocate_partials(recipe, grad_input, num_splits) if is_split else grad_input
    tiles_per_program: int | Constant = Constant(1)
    if recipe.either("row_per_program", programs > _MAX_PROGRAMS):
        tiles_per_program, programs = masks.tile_columns, programs // masks.tile_columns
    arrays = grad_output, *split_positions(rule, target)
    recipe.launch(ps_roi_pool_grad_input_kernel, num_splits * programs, num_warps=config.num_warps)(
        as_constants(config), masks, axes, as_constants(rule), items, num_splits, tiles_per_program, *arrays
    )
    if is_split:
        reduce_partials(recipe, target, grad_input)


@jit
def ps_roi_pool_grad_input_kernel(
    config: ItemTileConfig,
    masks: TileMasks,
    axes_ptr: tl.tensor,
    rule: Rule,
    items: ItemArgs,
    num_splits: tl.tensor,
    tiles_per_program: tl.tensor,
    grad_output: Maps,  # (K, C, bin rows, bin columns)
    grad_input: Maps,  # (num_splits * N, C, H, W): the channels of position 0
    position_stride: tl.tensor,
) -> None:
    """One program sums one split of one plane's items, for a block of channels and one tile or a whole row of tiles."""
    pdl_wait()
    rest, first_column = _divmod(tl.program_id(0), masks.tile_columns // tiles_per_program)
    rest, tile_row = _divmod(rest, masks.tile_rows)
    rest, target_image = _divmod(rest, grad_input.images)
    channel_block, plane = _divmod(rest, items.classes * (rule.group_rows * rule.group_columns))
    for step in range(tiles_per_program):
        tile = target_image, plane, channel_block, tile_row, first_column + step
        _compute_tile(config, masks, axes_ptr, rule, items, num_splits, grad_output, grad_input, position_stride, tile)


@jit
def _compute_tile(
    config: ItemTileConfig,
    masks: TileMasks,
    axes_ptr: tl.tensor,
    rule: Rule,
    items: ItemArgs,
    num_splits: tl.tensor,
    grad_output: Maps,
    grad_input: Maps,
    position_stride: tl.tensor,
    tile: tl.tuple,
) -> None:
    positions: tl.constexpr = rule.group_rows * rule.group_columns
    target_image, plane, channel_block, tile_row, tile_column = tile
    item_split, image = _divmod(target_image, items.images)
    top, left = tile_row * config.height, tile_column * config.width
    first_channel = plane // positions * items.class_channels + channel_block * config.channels
    num_channels = items.class_channels - channel_block * config.channels

    dtype: tl.constexpr = items.boxes.data.dtype.element_ty
    if config.rows_with_channels:
        acc = tl.zeros((config.height * config.channels, config.width), dtype)
    else:
        acc = tl.zeros((config.height * config.width, config.channels), dtype)
    split_words = tl.cdiv(masks.words, num_splits)
    stop_word = tl.minimum((item_split + 1) * split_words, masks.words)
    for first_word in range(item_split * split_words, stop_word, config.words):
        word = first_word + tl.arange(0, config.words)
        words = load_tile_mask(masks, plane, (image, tile_row, tile_column), word, word < stop_word)
        cumulative, count = tl.cumsum(count_bits(words)), tl.sum(count_bits(words))
        for done in range(0, count, config.items):
            rank = done + tl.arange(0, config.items)
            # Items lie along the last axis, where Triton lays out threads, so that each thread works on one item.
            item = find_set_bits(words, cumulative, rank)[None, :] + first_word * WORD
            exists, channel = (rank < count)[None, :], tl.arange(0, config.channels)[:, None]
            box, bin_row, bin_column = tile_masks.item_bin(rule, plane, item)
            grad_ptrs = _transposed_element(grad_output, box, first_channel + channel, bin_row, bin_column)
            grad = tl.load(grad_ptrs, exists & (channel < num_channels), 0).to(dtype)
            y = tile_masks.load_axis(masks, axes_ptr, plane, item, exists, 0, items.height)
            x = tile_masks.load_axis(masks, axes_ptr, plane, item, exists, 1, items.width)
            row_weights = _tile_weights(rule, y, top, config.height)
            column_weights = _tile_weights(rule, x, left, config.width)
            if config.rows_with_channels:
                acc = multiply_parts(split(_outer(row_weights, grad)), transposed(split(column_weights)), acc)
            else:
                acc = multiply_parts(split(_outer(row_weights, column_weights)), transposed(split(grad)), acc)

    i, j = tl.arange(0, acc.shape[0])[:, None], tl.arange(0, acc.shape[1])[None, :]
    if config.rows_with_channels:
        i, j, acc = tl.trans(i), tl.trans(j), tl.trans(acc)
        row, column, lane = top + i // config.channels, left + j, i % config.channels
    else:
        row, column, lane = top + i // config.width, left + i % config.width, j
    ptrs = element(grad_input, target_image, first_channel + lane, row, column) + plane % positions * position_stride
    tl.store(ptrs, acc, (row < items.height) & (column < items.width) & (lane < num_channels))


@jit
def _divmod(number: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    return number // divisor, number % divisor


@jit
def _transposed_element(maps: Maps, box: tl.tensor, channel: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """`element` for a `(channels, items)` block."""
    bin_ptr = maps.data + box * maps.image_stride + (row * maps.row_stride + column * maps.column_stride)
    ptrs = bin_ptr + channel * maps.channel_stride
    return tl.max_contiguous(ptrs, [ptrs.shape[0] if maps.channels_last else 1, 2])


@jit
def _tile_weights(rule: Rule, axis: ItemAxis, tile_start: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    """The `(SIDE, items)` weights along one side of the tile."""
    weights, _ = axis_weights(rule, axis, tile_start, (tl.arange(0, SIDE)[:, None],), max_samples(rule, axis, SIDE))
    return weights[0]


@jit
def _outer(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """For each item, the flattened outer product: `(A, items)` and `(B, items)` give `(A * B, items)`."""
    return tl.reshape(left[:, None, :] * right[None, :, :], (left.shape[0] * right.shape[0], left.shape[1]))
