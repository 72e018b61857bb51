"""The maps' gradient: each tile multiplies its bins' weights by their upstream gradients, on tensor cores."""

import triton.language as tl

from regionops.ops.regions.cuda.arrays import Maps, as_pooled, channels_first, element, element_in
from regionops.ops.regions.cuda.tiles import (
    BLOCK_BOXES,
    QUEUE,
    TileIndex,
    Tiles,
    Tiling,
    box_span,
    count_bins,
    own_tile,
    queue_bins,
    take_bins,
)
from regionops.ops.roi_average.cuda.levels import as_coarser, as_finest, layer_of, sides_of
from regionops.ops.roi_average.cuda.weights import Weights, load_band, tabulate
from regionops.ops.roi_average.options import Averaging
from regionops.runtime.cuda.language import jit
from regionops.runtime.cuda.products import multiply_add
from regionops.runtime.cuda.recipe import Buffer, Recipe
from regionops.runtime.spec import ITEM_SIZES, next_power_of_two

_SMALLEST_PRODUCT = 16  # of the sides that `tl.dot` takes
# Weights are at most 1. This lifts the small ones of large bins out of float16's subnormal range.
_HALF_SCALE = tl.constexpr(2.0**15)


def map_gradient(options: Averaging, recipe: Recipe, gradient: Buffer, boxes: Buffer, *results: Buffer) -> None:
    pyramid = [channels_first(result, options.layout) for result in results]
    gradient = channels_first(gradient, options.layout)
    tiles = Tiles(recipe, _tiling(pyramid[0]), pyramid, gradient)
    weights = tabulate(recipe, options, boxes, pyramid, gradient, tiles=tiles)
    tiles.launch(spread_bins, weights, as_pooled(gradient), as_finest(tiles.sums), as_coarser(options, tiles.sums))


def _tiling(maps: Buffer) -> Tiling:
    """On an H100, 4×16 tiles beat 8×8 by 5 to 20% on NCHW maps, whose rows they write in longer runs."""
    most_channels, bins = 512 // ITEM_SIZES[maps.dtype], 32
    if maps.dtype == "float64":
        most_channels, bins = 32, 16
    channels = min(max(next_power_of_two(maps.shape[1]), _SMALLEST_PRODUCT), most_channels)
    return Tiling(height=4, width=16, channels=channels, bins=bins, warps=4, enough=1100)


@jit
def spread_bins(
    index: TileIndex,
    weights: Weights,
    gradient: Maps,
    maps: Maps,
    coarser: tl.tuple,
    BIN_ROWS: tl.constexpr,
    BIN_COLUMNS: tl.constexpr,
    TILE_HEIGHT: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    BLOCK_BINS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    level, program = _own_level(maps, coarser, TILE_HEIGHT, TILE_WIDTH, BLOCK_CHANNELS)
    height, width = sides_of(level, maps.height, maps.width, coarser)
    tile_rows, tile_columns = tl.cdiv(height, TILE_HEIGHT), tl.cdiv(width, TILE_WIDTH)
    copy, tile_row, tile_column, channel = own_tile(program, maps.images, tile_rows, tile_columns, BLOCK_CHANNELS)
    rows = tile_row * TILE_HEIGHT + tl.arange(0, TILE_HEIGHT)
    columns = tile_column * TILE_WIDTH + tl.arange(0, TILE_WIDTH)
    cells: tl.constexpr = TILE_HEIGHT * TILE_WIDTH
    entries: tl.constexpr = BIN_ROWS + BIN_COLUMNS

    total = tl.zeros((cells, BLOCK_CHANNELS), weights.table.dtype.element_ty)
    image, span_start, span_stop = box_span(index, maps.images, level, copy)
    for first_box in range(span_start, span_stop, BLOCK_BOXES):
        running_count, count = count_bins(index, image, tile_row, tile_column, first_box, span_stop)
        for done in range(0, count, QUEUE):
            queue = queue_bins(index, tile_row, tile_column, first_box, running_count, done, BIN_ROWS, BIN_COLUMNS)
            for start in range(0, tl.minimum(count - done, QUEUE), BLOCK_BINS):
                exists, box, bin_row, bin_column = take_bins(queue, start, BLOCK_BINS, BIN_ROWS, BIN_COLUMNS)
                places = element(gradient, box[:, None], channel[None, :], bin_row[:, None], bin_column[:, None])
                upstream = tl.load(places, exists[:, None] & (channel < maps.channels)[None, :], 0)
                row_weights = _weights_of(weights, box, bin_row, exists, rows, entries)
                column_weights = _weights_of(weights, box, BIN_ROWS + bin_column, exists, columns, entries)
                cell_weights = tl.reshape(row_weights[:, :, None] * column_weights[:, None, :], (BLOCK_BINS, cells))
                total = _multiply_add(tl.trans(cell_weights), upstream, total)

    if gradient.data.dtype.element_ty == tl.float16:
        total *= 1 / _HALF_SCALE
    cell = tl.arange(0, cells)[:, None]
    row, column = tile_row * TILE_HEIGHT + cell // TILE_WIDTH, tile_column * TILE_WIDTH + cell % TILE_WIDTH
    layer = layer_of(level, maps, coarser)
    mask = (row < layer.height) & (column < layer.width) & (channel < maps.channels)[None, :]
    tl.store(element_in(layer, maps.channels_last, copy, channel[None, :], row, column), total, mask)


@jit
def _own_level(
    maps: Maps, coarser: tl.tuple, TILE_HEIGHT: tl.constexpr, TILE_WIDTH: tl.constexpr, BLOCK_CHANNELS: tl.constexpr
) -> tl.tensor:
    """This program's level, and its number there. Coarse levels start first, since their tiles have the most bins."""
    level, program = tl.full((), len(coarser), tl.int32), tl.program_id(0)
    for number in tl.static_range(len(coarser), 0, -1):
        layer = coarser[number - 1].layer
        tiles = maps.images * tl.cdiv(layer.height, TILE_HEIGHT) * tl.cdiv(layer.width, TILE_WIDTH)
        programs = tiles * tl.cdiv(maps.channels, BLOCK_CHANNELS)
        is_finer = (level == number) & (program >= programs)
        level, program = tl.where(is_finer, level - 1, level), tl.where(is_finer, program - programs, program)
    return level, program


@jit
def _multiply_add(weights: tl.tensor, upstream: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Tensor cores take short operands, so the weights go in as a leading part and a rest."""
    if upstream.dtype == total.dtype:
        total = multiply_add(weights, upstream, total)
    else:
        if upstream.dtype == tl.float16:
            weights *= _HALF_SCALE
        leading = weights.to(upstream.dtype)
        total = tl.dot(leading, upstream, tl.dot((weights - leading).to(upstream.dtype), upstream, total))
    return total


@jit
def _weights_of(
    weights: Weights, box: tl.tensor, entry: tl.tensor, exists: tl.tensor, cell: tl.tensor, ENTRIES: tl.constexpr
) -> tl.tensor:
    """`(bins, cells)` along one axis."""
    first, stop, table = load_band(weights, box, entry, exists, ENTRIES)
    return tl.load(
        table[:, None] + cell[None, :], (first[:, None] <= cell[None, :]) & (cell[None, :] < stop[:, None]), 0
    )
