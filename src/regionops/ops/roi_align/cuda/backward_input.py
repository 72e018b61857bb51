"""The backward pass to the feature maps.

`grad_input[c, y, x]` is the sum over all bins of `row_weight[y] * column_weight[x] * grad_output[bin, c]`. Scattering
those terms would need atomics, so one program gathers them for one tile of `grad_input`. The launches are:

1. A kernel in `weights.py` computes the weights, and the index that leads from a tile to the bins that touch it.
2. Each program here goes through its tile's bins, as `common/cuda/tile_index.py` describes. A step is one matrix
   product on tensor cores: `(pixels, bins)` weights by `(bins, channels)` of `grad_output`.
3. If the boxes were split to fill the GPU (split-K), a last kernel adds up the partial results.
"""

import triton.language as tl

from regionops.ops.common.cuda import tile_index
from regionops.ops.common.cuda.arrays import Maps, as_pooled, channels_first, element, element_in
from regionops.ops.common.cuda.hot_tiles import MAX_PROBE_CHANNELS, merge_splits
from regionops.ops.common.cuda.tile_index import TileConfig, TileGrid, TileIndex, TileWork
from regionops.ops.roi_align.cuda.levels import as_coarser, as_finest, level_size, select_level
from regionops.ops.roi_align.cuda.weights import WeightTable, build_weight_table
from regionops.ops.roi_align.shapes import AnyOptions, BackwardInputs, GradInput, GradInputs, PyramidBackwardInputs
from regionops.runtime.cuda.language import clip, jit, pdl_wait
from regionops.runtime.cuda.products import multiply_add_fractions, unscaled
from regionops.runtime.cuda.recipe import Buffer, Recipe
from regionops.runtime.spec import ITEM_SIZES, next_power_of_two

# Few channels take one warp. H200, both passes, 30 boxes on a photograph: 41 µs, or 64 with four warps and 16 channels.
_NARROW_CONFIG = TileConfig(4, 8, channels=8, bins=16, num_warps=1, target_programs=4096, boxes=128, queue=32)


def backward_input(
    options: AnyOptions,
    recipe: Recipe,
    x: BackwardInputs[Buffer] | PyramidBackwardInputs[Buffer],
    out: GradInput[Buffer] | GradInputs[Buffer],
) -> None:
    grad_inputs = [channels_first(grad_input, options.layout) for grad_input in out.grad_inputs]
    grad_output = channels_first(x.grad_output, options.layout)
    rows, columns = grad_output.shape[2:]
    grid = TileGrid(recipe, _pick_config(recipe, grad_inputs[0]), grad_inputs, grad_output)
    table = build_weight_table(recipe, options, x.boxes, grad_inputs, grad_output, grid=grid)
    arrays = as_pooled(grad_output), as_finest(grid.targets), as_coarser(options, grid.targets)
    grid.launch(roi_align_grad_input_kernel, table, *arrays, BIN_ROWS=rows, BIN_COLUMNS=columns)


def _pick_config(recipe: Recipe, grad_input: Buffer) -> TileConfig:
    """Wide tiles write longer runs of an NCHW map. On an H100, 4×16 beats 8×8 by 5 to 20%."""
    if grad_input.shape[1] <= _NARROW_CONFIG.channels:
        return _NARROW_CONFIG
    max_channels, bins = (32, 16) if grad_input.dtype == "float64" else (512 // ITEM_SIZES[grad_input.dtype], 32)
    channels = min(next_power_of_two(grad_input.shape[1]), max_channels)
    config = TileConfig(height=4, width=16, channels=channels, bins=bins, num_warps=4, target_programs=1100)
    return config if recipe.has_tensor_cores else config._replace(channels=min(channels, 64), bins=16)


@jit
def roi_align_grad_input_kernel(
    config: TileConfig,
    index: TileIndex,
    table: WeightTable,
    grad_output: Maps,  # (K, C, BIN_ROWS, BIN_COLUMNS)
    grad_input: Maps,  # (num_splits * N, C, H, W), the finest level
    coarser: tl.tuple,  # a pyramid's other levels, if any: see `levels.py`
    BIN_ROWS: tl.constexpr,
    BIN_COLUMNS: tl.constexpr,
) -> None:
    """One program computes one tile of one level for a block of channels, unless very many boxes overlap that tile.

    Such a *hot* tile is split among the extra programs at the end of the grid: see `common/cuda/hot_tiles.py`.
    """
    pdl_wait()
    if tl.program_id(0) < index.tile_programs:
        level, program = _program_level(config, grad_input, coarser)
        height, width = level_size(level, grad_input.height, grad_input.width, coarser)
        tile_rows, tile_columns = tl.cdiv(height, config.height), tl.cdiv(width, config.width)
        tile, is_hot = tile_index.tile_work(index, level, program, tile_rows, tile_columns)
        if not is_hot:
            sums = _sum_bins(config, index, tile, table, grad_output, config.channels, BIN_ROWS, BIN_COLUMNS)
            _store_tile(config, tile, grad_input, coarser, sums)
    else:
        work, split = tile_index.probe_work(index)
        channels: tl.constexpr = config.channels if config.channels < MAX_PROBE_CHANNELS else MAX_PROBE_CHANNELS
        if split.num_splits:
            partial = _sum_bins(config, index, work, table, grad_output, channels, BIN_ROWS, BIN_COLUMNS)
            is_last, total = merge_splits(index.hot, split, partial)
            if is_last:
                _store_tile(config, work, grad_input, coarser, total)


@jit
def _program_level(config: TileConfig, finest: Maps, coarser: tl.tuple) -> tl.tensor:
    """This program's level, and its number there. Coarse levels come first, since their tiles have the most bins."""
    level, program = tl.full((), len(coarser), tl.int32), tl.program_id(0)
    for candidate in tl.static_range(len(coarser), 0, -1):
        maps = coarser[candidate - 1].maps
        tiles = finest.images * tl.cdiv(maps.height, config.height) * tl.cdiv(maps.width, config.width)
        programs = tiles * tl.cdiv(finest.channels, config.channels)
        is_finer = (level == candidate) & (program >= programs)
        level, program = tl.where(is_finer, level - 1, level), tl.where(is_finer, program - programs, program)
    return level, program


@jit
def _sum_bins(
    config: TileConfig,
    index: TileIndex,
    work: TileWork,
    table: WeightTable,
    grad_output: Maps,
    CHANNELS: tl.constexpr,
    BIN_ROWS: tl.constexpr,
    BIN_COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The tile's `(pixels, CHANNELS)` gradient. The loops take a block of boxes, a queue of their bins, and a step."""
    top, left = work.tile_row * config.height, work.tile_column * config.width
    channel = work.channel_block * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    pixels: tl.constexpr = config.height * config.width
    entries: tl.constexpr = BIN_ROWS + BIN_COLUMNS

    acc = tl.zeros((pixels, CHANNELS), table.data.dtype.element_ty)
    for first_box in range(work.first_box, work.stop_box, work.box_step * config.boxes):
        cumulative, count = tile_index.count_bins(config, index, work, first_box)
        for done in range(0, count, config.queue):
            queue = tile_index.queue_bins(config, index, work, first_box, cumulative, done, BIN_ROWS, BIN_COLUMNS)
            # Load the whole queue's supports now, so that no step waits for them. On an H200, that saves a tenth.
            queued, boxes, bin_rows, bin_columns = tile_index.take_bins(queue, 0, config.queue, BIN_ROWS, BIN_COLUMNS)
            row_supports = _pack_supports(table, boxes.to(tl.int64) * entries + bin_rows, queued, top)
            column_supports = _pack_supports(table, boxes.to(tl.int64) * entries + BIN_ROWS + bin_columns, queued, left)
            for start in range(0, tl.minimum(count - done, config.queue), config.bins):
                exists, box, row, column = tile_index.take_bins(queue, start, config.bins, BIN_ROWS, BIN_COLUMNS)
                ptrs = element(grad_output, box[:, None], channel, row[:, None], column[:, None])
                grad = tl.load(ptrs, exists[:, None] & (channel < grad_output.channels), 0)
                row_weights = _load_weights(table, box, row_supports, start, top, config.height)
                column_weights = _load_weights(table, box, column_supports, start, left, config.width)
                weights = tl.reshape(row_weights[:, :, None] * column_weights[:, None, :], (config.bins, pixels))
                acc = multiply_add_fractions(tl.trans(weights), grad, acc)
    return unscaled(acc, grad_output.data.dtype.element_ty)


@jit
def _pack_supports(table: WeightTable, entry: tl.tensor, exists: tl.tensor, tile_start: tl.tensor) -> tl.tensor:
    """For each entry, `origin << 32 | bits`. Of the 16 bits, `i` says if pixel `tile_start + i` is in the support."""
    first = clip(tl.load(table.supports.first + entry, exists, 0) - tile_start, 0, 16)
    stop = clip(tl.load(table.supports.stop + entry, exists, 0) - tile_start, 0, 16)
    bits = ((1 << stop) - 1) >> first << first
    return tl.load(table.origins + entry, exists, 0).to(tl.int64) << 32 | bits.to(tl.int64)


@jit
def _load_weights(
    table: WeightTable, box: tl.tensor, supports: tl.tensor, start: tl.tensor, tile_start: tl.tensor, SIDE: tl.constexpr
) -> tl.tensor:
    """The `(bins, SIDE)` weights along one side of the tile, for the queue's bins from `start` on."""
    packed = tl.gather(supports, start + tl.arange(0, box.shape[0]), 0)
    pixel = tl.arange(0, SIDE)[None, :]
    origin_ptr = table.data + box * table.box_stride + (packed >> 32).to(tl.int32)
    ptrs = origin_ptr[:, None] + (tile_start + pixel)
    in_support = (packed.to(tl.int32)[:, None] >> pixel & 1) != 0
    return tl.load(ptrs, in_support, 0)


@jit
def _store_tile(config: TileConfig, work: TileWork, finest: Maps, coarser: tl.tuple, total: tl.tensor) -> None:
    row, column, channel = tile_index.tile_coordinates(config, work, total.shape[1])
    maps = select_level(work.level, finest, coarser)
    mask = (row < maps.height) & (column < maps.width) & (channel < finest.channels)
    tl.store(element_in(maps, finest.channels_last, work.target_image, channel, row, column), total, mask)
