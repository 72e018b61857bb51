"""The backward pass, without atomic additions: one program computes one tile of `grad_input`.

`common/cuda/tile_masks.py` finds the bins that touch the tile. The program adds up the bilinear weights that each bin's
samples give the tile's pixels, and multiplies that `(pixels, bins)` matrix by `grad_output` on tensor cores. After a
maximum each channel has weights of its own, and there is no such product.

A small map has too few tiles to fill the GPU. The bins are then cut into ranges, each with its own copy of the result,
and a last kernel adds up the copies (split-K).
"""

from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.common.cuda.arrays import Maps, as_maps, as_pooled, channels_first, element
from regionops.ops.common.cuda.tile_masks import (
    WORD,
    TileMasks,
    allocate_masks,
    find_set_bits,
    load_tile_mask,
    write_words,
)
from regionops.ops.roi_align_rotated.cuda import samples
from regionops.ops.roi_align_rotated.cuda.samples import Bin, RoiTable, place_boxes
from regionops.ops.roi_align_rotated.shapes import BackwardInputs, Grads, MaxBackwardInputs, Options
from regionops.runtime.cuda.language import clip, count_bits, jit, pdl_wait
from regionops.runtime.cuda.products import multiply_add_fractions, unscaled
from regionops.runtime.cuda.recipe import Buffer, Constant, Recipe, as_constants
from regionops.runtime.cuda.split_k import allocate_partials, reduce_partials
from regionops.runtime.spec import ITEM_SIZES, ceil_divide, next_power_of_two

_TARGET_PROGRAMS = 1024
_MIN_BINS_PER_SPLIT = 1024


class BinTileConfig(NamedTuple):
    """One program's tile of `grad_input`, and how it steps through the bins."""

    height: int
    width: int
    channels: int
    bins: int  # added up in one step
    words: int  # of the tile's mask, scanned at a time
    num_warps: int


# One warp, which adds one bin after another to each of its threads' channels.
_MAX_CONFIG = BinTileConfig(height=4, width=8, channels=32, bins=4, words=128, num_warps=1)


def backward(
    options: Options, recipe: Recipe, x: BackwardInputs[Buffer] | MaxBackwardInputs[Buffer], out: Grads[Buffer]
) -> None:
    positions = (x.argmax_y, x.argmax_x) if isinstance(x, MaxBackwardInputs) else ()
    grad_input, *pooled = (channels_first(array, options.layout) for array in (*out, x.grad_output, *positions))
    images, channels, height, width = grad_input.shape
    config = _MAX_CONFIG if positions else _pick_config(recipe, grad_input)
    bins = x.boxes.shape[0] * options.pooled_height * options.pooled_width
    table = place_boxes(recipe, options, x.boxes, images)
    masks = allocate_masks(recipe, 1, bins, (images, height, width), (config.height, config.width))
    recipe.launch(roi_align_rotated_tile_masks_kernel, masks.words, num_warps=1)(table, height, width, masks)

    programs = images * masks.tile_rows * masks.tile_columns * ceil_divide(channels, config.channels)
    num_splits = max(min(_TARGET_PROGRAMS // programs, bins // _MIN_BINS_PER_SPLIT), 1)
    is_split = recipe.either("split_k", num_splits > 1)
    num_splits = num_splits if is_split else 1
    target = allocate_partials(recipe, grad_input, num_splits) if is_split else grad_input
    argmax: list[Any] = [as_maps(array) for array in pooled[1:]] or [Constant(0)] * 2
    launch = recipe.launch(roi_align_rotated_backward_kernel, num_splits * programs, config.num_warps)
    launch(
        as_constants(config),
        table,
        masks,
        num_splits,
        as_pooled(pooled[0]),
        argmax[0],
        argmax[1],
        as_maps(target),
        IS_MAX=bool(positions),
    )
    if is_split:
        reduce_partials(recipe, target, grad_input)


def _pick_config(recipe: Recipe, grad_input: Buffer) -> BinTileConfig:
    """H200, 1,024 boxes on 2 × 256 × 256 × 256: 237 µs, against 294 with half the channels and 362 with 128 words."""
    is_small = grad_input.dtype == "float64" or not recipe.has_tensor_cores
    max_channels, bins = (32, 16) if is_small else (512 // ITEM_SIZES[grad_input.dtype], 32)
    channels = min(max(next_power_of_two(grad_input.shape[1]), 16), max_channels)
    return BinTileConfig(height=4, width=16, channels=channels, bins=bins, words=512, num_warps=4)


@jit
def roi_align_rotated_tile_masks_kernel(table: RoiTable, height: tl.tensor, width: tl.tensor, masks: TileMasks) -> None:
    """One program bounds the samples of 32 bins, and writes their word of every mask."""
    pdl_wait()
    bins: tl.constexpr = table.bin_rows * table.bin_columns
    item = tl.program_id(0) * WORD + tl.arange(0, WORD)
    exists = item // bins < table.num_boxes
    bin = samples.load_bin(table, tl.where(exists, item // bins, 0), item % bins)
    exists &= (bin.image >= 0) & (bin.rows.samples > 0) & (bin.columns.samples > 0)
    u, v = bin.columns.start + 0.5 * bin.columns.size, bin.rows.start + 0.5 * bin.rows.size
    u_reach = 0.5 * tl.abs(bin.columns.size) * (1 - 1 / bin.columns.samples)
    v_reach = 0.5 * tl.abs(bin.rows.size) * (1 - 1 / bin.rows.samples)
    top, bottom = _pixel_range(bin.y, (u, u_reach, bin.sin), (v, v_reach, bin.cos), height)
    left, right = _pixel_range(bin.x, (u, u_reach, bin.cos), (v, v_reach, -bin.sin), width)
    write_words(masks, tl.zeros((), tl.int32), tl.program_id(0), exists, bin.image, (top, left, bottom, right))


@jit
def _pixel_range(centre: tl.tensor, columns: tl.tuple, rows: tl.tuple, length: tl.tensor) -> tl.tuple:
    """Along one axis of the map. Each of the box's axes gives the bin's middle, its samples' reach, and its step."""
    (u, u_reach, u_step), (v, v_reach, v_step) = columns, rows
    middle, reach = centre + u * u_step + v * v_step, u_reach * tl.abs(u_step) + v_reach * tl.abs(v_step)
    reach += (tl.abs(centre) + tl.abs(u * u_step) + tl.abs(v * v_step) + reach + 1) * 2.0**-19  # for rounding
    on_map = (middle + reach >= -1) & (middle - reach <= length)
    first, last = clip(middle - reach, 0, length - 1), tl.ceil(clip(middle + reach, 0, length - 1))
    return tl.where(on_map, first, 0).to(tl.int32), tl.where(on_map, last + 1, 0).to(tl.int32)


@jit
def roi_align_rotated_backward_kernel(
    config: BinTileConfig,
    table: RoiTable,
    masks: TileMasks,
    num_splits: tl.tensor,
    grad_output: Maps,  # (K, C, bin_rows, bin_columns)
    argmax_y: Maps,  # like `grad_output`, after a maximum
    argmax_x: Maps,
    grad_input: Maps,  # (num_splits * N, C, H, W)
    IS_MAX: tl.constexpr,
) -> None:
    """One program sums one range of the bins for one tile and a block of channels."""
    pdl_wait()
    bins: tl.constexpr = table.bin_rows * table.bin_columns
    line, images = tl.program_id(0) // masks.tile_columns, grad_input.images // num_splits
    tile_row, tile_column = line % masks.tile_rows, tl.program_id(0) % masks.tile_columns
    target_image, channel_block = (
        line // masks.tile_rows % grad_input.images,
        line // masks.tile_rows // grad_input.images,
    )
    tile, split = (target_image % images, tile_row, tile_column), target_image // images
    region = tile_row * config.height, tile_column * config.width, config.height, config.width
    channel = channel_block * config.channels + tl.arange(0, config.channels)[None, :]

    acc = tl.zeros((config.height * config.width, config.channels), table.fields_ptr.dtype.element_ty)
    split_words = tl.cdiv(masks.words, num_splits)
    stop_word = tl.minimum((split + 1) * split_words, masks.words)
    for first_word in range(split * split_words, stop_word, config.words):
        word = first_word + tl.arange(0, config.words)
        words = load_tile_mask(masks, tl.zeros((), tl.int32), tile, word, word < stop_word)
        cumulative, count = tl.cumsum(count_bits(words)), tl.sum(count_bits(words))
        for done in range(0, count, config.bins):
            rank = done + tl.arange(0, config.bins)
            item = tl.where(rank < count, first_word * WORD + find_set_bits(words, cumulative, rank), 0)
            if IS_MAX:
                acc += _at_argmax(config, table, item, rank < count, channel, region, grad_output, argmax_y, argmax_x)
            else:
                grad = _load_bins(table, grad_output, item[:, None], (rank < count)[:, None], channel)
                bin = samples.load_bin(table, item // bins, item % bins)
                acc = multiply_add_fractions(
                    _tile_weights(config, table, bin, rank < count, region, grad_input), grad, acc
                )

    pixel = tl.arange(0, config.height * config.width)[:, None]
    row, column = region[0] + pixel // config.width, region[1] + pixel % config.width
    mask = (row < grad_input.height) & (column < grad_input.width) & (channel < grad_input.channels)
    total = acc if IS_MAX else unscaled(acc, grad_output.data.dtype.element_ty)
    tl.store(element(grad_input, target_image, channel, row, column), total, mask)


@jit
def _load_bins(table: RoiTable, pooled: Maps, item: tl.tensor, exists: tl.tensor, channel: tl.tensor) -> tl.tensor:
    line = item // table.bin_columns
    ptrs = element(pooled, line // table.bin_rows, channel, line % table.bin_rows, item % table.bin_columns)
    return tl.load(ptrs, exists & (channel < pooled.channels), 0)


@jit
def _at_argmax(
    config: BinTileConfig,
    table: RoiTable,
    item: tl.tensor,
    exists: tl.tensor,
    channel: tl.tensor,
    region: tl.tuple,
    grad_output: Maps,
    argmax_y: Maps,
    argmax_x: Maps,
) -> tl.tensor:
    """`(pixels, channels)`: what some bins add to the tile around their largest samples."""
    item, exists, channel = item[:, None, None], exists[:, None, None], channel[None, :, :]
    y, x = _load_bins(table, argmax_y, item, exists, channel), _load_bins(table, argmax_x, item, exists, channel)
    pixel = tl.arange(0, config.height * config.width)[None, :, None]
    row_weight = tl.maximum(1 - tl.abs((y - region[0]) - pixel // config.width), 0)
    weight = row_weight * tl.maximum(1 - tl.abs((x - region[1]) - pixel % config.width), 0)
    return tl.sum(tl.where(weight > 0, weight * _load_bins(table, grad_output, item, exists, channel), 0), 0)


@jit
def _tile_weights(
    config: BinTileConfig, table: RoiTable, bin: Bin, exists: tl.tensor, region: tl.tuple, maps: Maps
) -> tl.tensor:
    """`(pixels, bins)`: the weight of each pixel of the tile in each bin's mean."""
    rows, columns = samples.find_windows(table, bin, region)
    pixel = tl.arange(0, config.height * config.width)[:, None]
    pixel_row, pixel_column = (pixel // config.width).to(bin.x.dtype), (pixel % config.width).to(bin.x.dtype)
    row_steps = table.samples if table.samples else tl.max(tl.where(exists, rows.count, 0))
    column_steps = table.samples if table.samples else tl.max(tl.where(exists, columns.count, 0))

    weights = tl.zeros((config.height * config.width, config.bins), bin.x.dtype)
    for row_step in range(row_steps):
        v = samples.position(table, bin.rows, rows, 0, row_step)
        for column_step in range(column_steps):
            u = samples.position(table, bin.columns, columns, v, column_step)
            y, x, is_inside = samples.locate(bin, u, v, maps.height, maps.width)
            is_inside &= exists & (row_step < rows.count) & (column_step < columns.count)
            y, x = tl.where(is_inside, y - region[0], -1), x - region[1]
            row_weight = tl.maximum(1 - tl.abs(y[None, :] - pixel_row), 0)
            weights = tl.fma(row_weight, tl.maximum(1 - tl.abs(x[None, :] - pixel_column), 0), weights)
    return weights * samples.inv_count(bin)[None, :]
