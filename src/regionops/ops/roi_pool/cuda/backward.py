"""The backward pass."""

import triton.language as tl

from regionops.ops.common.cuda.arrays import (
    Boxes,
    Maps,
    as_boxes,
    as_maps,
    as_pooled,
    channels_first,
    element,
    load_box,
)
from regionops.ops.common.cuda.hot_tiles import merge_parts
from regionops.ops.common.cuda.tile_index import (
    Bands,
    TileIndex,
    Tiles,
    Tiling,
    Work,
    count_bins,
    index_axis,
    index_image,
    owner_work,
    places_of,
    queue_bins,
    take_bins,
    voter_work,
)
from regionops.ops.roi_pool.cuda.forward import _edges
from regionops.ops.roi_pool.shapes import BackwardInputs, Grads, PoolOptions
from regionops.runtime.cuda.language import jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Recipe
from regionops.runtime.spec import tightest

# By the most channels that they serve, and the last serves all more. Every bin is compared with every cell of its tile,
# so tiles are small unless most of them are empty. With little to do a tile takes one warp, which waits for no other:
# on an H200, both passes of three channels take 23 µs rather than 32, and of one box on a large map 23 rather than 32.
_DENSE_TILINGS = {
    1: Tiling(4, 8, 1, 32, 1, 3072, boxes=128, queue=32),
    4: Tiling(4, 4, 4, 8, 1, 3072, boxes=256, queue=32, steps=4),
    8: Tiling(4, 4, 8, 8, 1, 3072, boxes=256, queue=32, steps=4),
    16: Tiling(4, 4, 16, 4, 1, 3072, boxes=256, queue=32, steps=4, registers=80),
    32: Tiling(4, 4, 32, 8, 4, 3072, steps=4, registers=80),
}
_SPARSE_TILINGS = {
    1: Tiling(8, 16, 1, 8, 1, 3072, boxes=64, queue=32),
    4: Tiling(4, 8, 4, 8, 1, 3072, boxes=64, queue=32, steps=4),
    16: Tiling(4, 8, 16, 4, 1, 3072, boxes=64, queue=32, steps=4),
    32: Tiling(2, 8, 32, 1, 1, 3072, boxes=64, queue=32, steps=4),
}
_WIDE_FLOAT64_TILING = Tiling(2, 4, 32, 2, 1, 3072, boxes=64, queue=32, steps=4)

# A large map has tiles enough for one warp each. On an H200, both passes of 10,000 boxes on 200×304 cells then take
# 1010 µs rather than 1400. On 100×152 cells they would take 860 rather than 790.
_WIDE_LARGE_TILING = Tiling(4, 4, 32, 2, 1, 3072, boxes=256, queue=32, steps=4, registers=80)
_LARGE_MAP = 2**15  # cells


def backward(options: PoolOptions, recipe: Recipe, x: BackwardInputs[Buffer], out: Grads[Buffer]) -> None:
    gradient, boxes, winners, result = x.grad_output, x.boxes, x.argmax, out.grad_input
    maps, gradient = channels_first(result, options.layout), channels_first(gradient, options.layout)
    images, _, height, width = maps.shape
    count, _, bin_rows, bin_columns = gradient.shape
    tiles = Tiles(recipe, _tiling(recipe, maps, count * bin_rows * bin_columns), [maps], gradient)
    arguments = tiles.bands, tiles.index, as_boxes(boxes, options.spatial_scale), images, height, width
    recipe.launch(fill_bands, images + 2 * count, num_warps=1)(*arguments, BIN_ROWS=bin_rows, BIN_COLUMNS=bin_columns)
    tiles.launch(reward_winners, as_pooled(gradient), as_maps(channels_first(winners, "NHWC")), as_maps(tiles.sums[0]))


def _tiling(recipe: Recipe, maps: Buffer, bins: int) -> Tiling:
    images, channels, height, width = maps.shape
    if recipe.either("sparse", 2 * bins < images * height * width, channels):
        return tightest(_SPARSE_TILINGS, channels)
    tiling = tightest(_DENSE_TILINGS, channels)
    if tiling.channels < 32:
        return tiling
    if maps.dtype == "float64":
        return _WIDE_FLOAT64_TILING
    return _WIDE_LARGE_TILING if recipe.either("large_map", height * width >= _LARGE_MAP) else tiling


@jit
def fill_bands(
    bands: Bands,
    index: TileIndex,
    boxes: Boxes,
    images: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    BIN_ROWS: tl.constexpr,
    BIN_COLUMNS: tl.constexpr,
) -> None:
    """The first programs have an image each, and the others one axis of one box."""
    pdl_wait()
    if tl.program_id(0) < images:
        index_image(index, boxes, tl.program_id(0))
        return
    box, is_rows = (tl.program_id(0) - images) // 2, (tl.program_id(0) - images) % 2 == 0
    image, top, left, bottom, right = load_box(boxes, box, images)
    tl.store(bands.images + box, image, is_rows)
    start, end = tl.where(is_rows, top, left), tl.where(is_rows, bottom, right)
    bins, length = tl.where(is_rows, BIN_ROWS, BIN_COLUMNS), tl.where(is_rows, height, width)
    entries = box.to(tl.int64) * (BIN_ROWS + BIN_COLUMNS) + tl.where(is_rows, 0, BIN_ROWS)
    for first_bin in range(0, bins, 32):
        bin = first_bin + tl.arange(0, 32)
        first, stop = _edges(start, end, bin, length, bins)
        tl.store(bands.first + entries + bin, first, bin < bins)
        tl.store(bands.stop + entries + bin, stop, bin < bins)
    index_axis(index, bands, box, is_rows, entries, bins)


@jit
def reward_winners(
    tiling: Tiling,
    index: TileIndex,
    gradient: Maps,
    winners: Maps,
    maps: Maps,
    BIN_ROWS: tl.constexpr,
    BIN_COLUMNS: tl.constexpr,
) -> None:
    """Each cell of a tile takes the gradient of the bins that it won."""
    pdl_wait()
    if tl.program_id(0) < index.owners:
        tile, is_crowded = owner_work(index, 0, tl.program_id(0), index.tile_rows, index.tile_columns)
        if not is_crowded:
            _store(tiling, tile, maps, _sum_bins(tiling, index, tile, gradient, winners, maps, BIN_ROWS, BIN_COLUMNS))
    else:
        work, part = voter_work(index)
        if part.count:
            sums = _sum_bins(tiling, index, work, gradient, winners, maps, BIN_ROWS, BIN_COLUMNS)
            is_last, total = merge_parts(index.crowds, part, sums)
            if is_last:
                _store(tiling, work, maps, total)


@jit
def _sum_bins(
    tiling: Tiling,
    index: TileIndex,
    work: Work,
    gradient: Maps,
    winners: Maps,
    maps: Maps,
    BIN_ROWS: tl.constexpr,
    BIN_COLUMNS: tl.constexpr,
) -> tl.tensor:
    """`(cells, channels)`."""
    cells: tl.constexpr = tiling.height * tiling.width
    row = work.row * tiling.height + tl.arange(0, cells) // tiling.width
    column = work.column * tiling.width + tl.arange(0, cells) % tiling.width
    cell = (row * maps.width + column)[None, :, None]
    channel = work.block * tiling.channels + tl.arange(0, tiling.channels)

    # Each place in a block of bins keeps sums of its own, so that threads exchange nothing until the end.
    dtype: tl.constexpr = tl.float64 if maps.data.dtype.element_ty == tl.float64 else tl.float32
    totals = tl.zeros((tiling.bins, cells, tiling.channels), dtype)
    found = 0
    for first_box in range(work.start, work.stop, work.stride * tiling.boxes):
        running_count, count = count_bins(tiling, index, work, first_box)
        found |= count
        for done in range(0, count, tiling.queue):
            queue = queue_bins(tiling, index, work, first_box, running_count, done, BIN_ROWS, BIN_COLUMNS)
            for start in range(0, tl.minimum(count - done, tiling.queue), tiling.steps * tiling.bins):
                loaded: tl.tuple = ()
                for step in tl.static_range(tiling.steps):
                    taken = take_bins(queue, start + step * tiling.bins, tiling.bins, BIN_ROWS, BIN_COLUMNS)
                    loaded += (_load_bins(winners, gradient, taken, channel),)
                for step in tl.static_range(tiling.steps):
                    winner, upstream = loaded[step]
                    totals = tl.where(winner == cell, totals + upstream.to(dtype), totals)

    total = tl.zeros((cells, tiling.channels), dtype)
    if found:
        total = tl.sum(totals, 0)
    return total


@jit
def _store(tiling: Tiling, work: Work, maps: Maps, total: tl.tensor) -> None:
    row, column, channel = places_of(tiling, work, tiling.channels)
    mask = (row < maps.height) & (column < maps.width) & (channel < maps.channels)
    tl.store(element(maps, work.copy, channel, row, column), total, mask)


@jit
def _load_bins(winners: Maps, gradient: Maps, taken: tl.tuple, channel: tl.tensor) -> tl.tuple:
    """Their winners and upstream gradients, as `(bins, 1, channels)`."""
    exists, box, row, column = [field[:, None, None] for field in taken]
    lane = channel[None, None, :]
    mask = exists & (lane < gradient.channels)
    winner = tl.load(element(winners, box, lane, row, column), mask, -1)
    return winner, tl.load(element(gradient, box, lane, row, column), mask, 0)
