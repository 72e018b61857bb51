"""The maps' gradient: each tile multiplies its bins' weights by their upstream gradients, on tensor cores."""

import triton.language as tl

from regionops.ops.common.cuda.arrays import Maps, as_pooled, channels_first, element, element_in
from regionops.ops.common.cuda.hot_tiles import WIDEST_PART, merge_parts
from regionops.ops.common.cuda.tile_index import (
    TileIndex,
    Tiles,
    Tiling,
    Work,
    count_bins,
    owner_work,
    places_of,
    queue_bins,
    take_bins,
    voter_work,
)
from regionops.ops.roi_align.cuda.levels import as_coarser, as_finest, layer_of, sides_of
from regionops.ops.roi_align.cuda.weights import Weights, tabulate
from regionops.ops.roi_align.shapes import AnyOptions
from regionops.runtime.cuda.language import clip, jit, pdl_wait
from regionops.runtime.cuda.products import multiply_add
from regionops.runtime.cuda.recipe import Buffer, Recipe
from regionops.runtime.spec import ITEM_SIZES, next_power_of_two

# On an H200, both passes of 30 boxes on a photograph take 41 µs with this, and 64 with four warps and 16 channels.
_NARROW_TILING = Tiling(height=4, width=8, channels=8, bins=16, warps=1, enough=4096, boxes=128, queue=32)
# Weights are at most 1. This lifts the small ones of large bins out of float16's subnormal range.
_HALF_SCALE = tl.constexpr(2.0**15)


def map_gradient(options: AnyOptions, recipe: Recipe, gradient: Buffer, boxes: Buffer, *results: Buffer) -> None:
    pyramid = [channels_first(result, options.layout) for result in results]
    gradient = channels_first(gradient, options.layout)
    tiles = Tiles(recipe, _tiling(pyramid[0]), pyramid, gradient)
    weights = tabulate(recipe, options, boxes, pyramid, gradient, tiles=tiles)
    tiles.launch(spread_bins, weights, as_pooled(gradient), as_finest(tiles.sums), as_coarser(options, tiles.sums))


def _tiling(maps: Buffer) -> Tiling:
    """On an H100, 4×16 tiles beat 8×8 by 5 to 20% on NCHW maps, whose rows they write in longer runs."""
    if maps.shape[1] <= _NARROW_TILING.channels:
        return _NARROW_TILING
    most_channels, bins = 512 // ITEM_SIZES[maps.dtype], 32
    if maps.dtype == "float64":
        most_channels, bins = 32, 16
    channels = min(next_power_of_two(maps.shape[1]), most_channels)
    return Tiling(height=4, width=16, channels=channels, bins=bins, warps=4, enough=1100)


@jit
def spread_bins(
    tiling: Tiling,
    index: TileIndex,
    weights: Weights,
    gradient: Maps,
    maps: Maps,
    coarser: tl.tuple,
    BIN_ROWS: tl.constexpr,
    BIN_COLUMNS: tl.constexpr,
) -> None:
    pdl_wait()
    if tl.program_id(0) < index.owners:
        level, owner = _own_level(tiling, maps, coarser)
        height, width = sides_of(level, maps.height, maps.width, coarser)
        rows, columns = tl.cdiv(height, tiling.height), tl.cdiv(width, tiling.width)
        tile, is_crowded = owner_work(index, level, owner, rows, columns)
        if not is_crowded:
            whole = _sum_bins(tiling, index, tile, weights, gradient, tiling.channels, BIN_ROWS, BIN_COLUMNS)
            _store(tiling, tile, maps, coarser, whole)
    else:
        work, part = voter_work(index)
        lanes: tl.constexpr = tiling.channels if tiling.channels < WIDEST_PART else WIDEST_PART
        if part.count:
            sums = _sum_bins(tiling, index, work, weights, gradient, lanes, BIN_ROWS, BIN_COLUMNS)
            is_last, total = merge_parts(index.crowds, part, sums)
            if is_last:
                _store(tiling, work, maps, coarser, total)


@jit
def _sum_bins(
    tiling: Tiling,
    index: TileIndex,
    work: Work,
    weights: Weights,
    gradient: Maps,
    LANES: tl.constexpr,
    BIN_ROWS: tl.constexpr,
    BIN_COLUMNS: tl.constexpr,
) -> tl.tensor:
    """`(cells, channels)`."""
    top, left = work.row * tiling.height, work.column * tiling.width
    channel = work.block * LANES + tl.arange(0, LANES)[None, :]
    cells: tl.constexpr = tiling.height * tiling.width
    entries: tl.constexpr = BIN_ROWS + BIN_COLUMNS

    total = tl.zeros((cells, LANES), weights.table.dtype.element_ty)
    for first_box in range(work.start, work.stop, work.stride * tiling.boxes):
        running_count, count = count_bins(tiling, index, work, first_box)
        for done in range(0, count, tiling.queue):
            queue = queue_bins(tiling, index, work, first_box, running_count, done, BIN_ROWS, BIN_COLUMNS)
            queued, boxes, bin_rows, bin_columns = take_bins(queue, 0, tiling.queue, BIN_ROWS, BIN_COLUMNS)
            row_bands = _pack_bands(weights, boxes.to(tl.int64) * entries + bin_rows, queued, top)
            column_bands = _pack_bands(weights, boxes.to(tl.int64) * entries + BIN_ROWS + bin_columns, queued, left)
            for start in range(0, tl.minimum(count - done, tiling.queue), tiling.bins):
                exists, box, bin_row, bin_column = take_bins(queue, start, tiling.bins, BIN_ROWS, BIN_COLUMNS)
                places = element(gradient, box[:, None], channel, bin_row[:, None], bin_column[:, None])
                upstream = tl.load(places, exists[:, None] & (channel < gradient.channels), 0)
                row_weights = _weights_of(weights, box, row_bands, start, top, tiling.height)
                column_weights = _weights_of(weights, box, column_bands, start, left, tiling.width)
                cell_weights = tl.reshape(row_weights[:, :, None] * column_weights[:, None, :], (tiling.bins, cells))
                total = _multiply_add(tl.trans(cell_weights), upstream, total)
    if gradient.data.dtype.element_ty == tl.float16:
        total *= 1 / _HALF_SCALE
    return total


@jit
def _store(tiling: Tiling, work: Work, maps: Maps, coarser: tl.tuple, total: tl.tensor) -> None:
    row, column, channel = places_of(tiling, work, total.shape[1])
    layer = layer_of(work.level, maps, coarser)
    mask = (row < layer.height) & (column < layer.width) & (channel < maps.channels)
    tl.store(element_in(layer, maps.channels_last, work.copy, channel, row, column), total, mask)


@jit
def _own_level(tiling: Tiling, maps: Maps, coarser: tl.tuple) -> tl.tensor:
    """An owner's level, and its number there. Coarse levels start first, since their tiles have the most bins."""
    level, program = tl.full((), len(coarser), tl.int32), tl.program_id(0)
    for number in tl.static_range(len(coarser), 0, -1):
        layer = coarser[number - 1].layer
        tiles = maps.images * tl.cdiv(layer.height, tiling.height) * tl.cdiv(layer.width, tiling.width)
        programs = tiles * tl.cdiv(maps.channels, tiling.channels)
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
def _pack_bands(weights: Weights, entry: tl.tensor, exists: tl.tensor, corner: tl.tensor) -> tl.tensor:
    """Each band's origin in its table, above a bit for each of the 16 cells from `corner` on that it covers.

    Looking them up for a whole queue spares each step a wait for memory: on an H200, a tenth of its time.
    """
    first = clip(tl.load(weights.bands.first + entry, exists, 0) - corner, 0, 16)
    stop = clip(tl.load(weights.bands.stop + entry, exists, 0) - corner, 0, 16)
    covered = ((1 << stop) - 1) >> first << first
    return tl.load(weights.origins + entry, exists, 0).to(tl.int64) << 32 | covered.to(tl.int64)


@jit
def _weights_of(
    weights: Weights, box: tl.tensor, bands: tl.tensor, start: tl.tensor, corner: tl.tensor, CELLS: tl.constexpr
) -> tl.tensor:
    """`(bins, cells)` along one axis, for the queue's bins from `start` on."""
    band, cell = tl.gather(bands, start + tl.arange(0, box.shape[0]), 0), tl.arange(0, CELLS)[None, :]
    table = weights.table + box * weights.box_stride + (band >> 32).to(tl.int32)
    return tl.load(table[:, None] + (corner + cell), (band.to(tl.int32)[:, None] >> cell & 1) != 0, 0)
