"""RoI pool on the GPU."""

import triton.language as tl

from regionops.ops.regions.cuda.arrays import (
    INFINITY,
    Boxes,
    Maps,
    as_boxes,
    as_maps,
    as_pooled,
    channels_first,
    element,
    for_gathering,
    load_box,
    round_half_away,
)
from regionops.ops.regions.cuda.crowds import merge_parts
from regionops.ops.regions.cuda.shares import Share, Shares, mark_broken, own_share, store_bins
from regionops.ops.regions.cuda.tiles import (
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
from regionops.ops.roi_pool.api import PoolOptions
from regionops.runtime.cuda.language import await_earlier_kernels, clip, divide, jit
from regionops.runtime.cuda.recipe import Buffer, Recipe
from regionops.runtime.spec import tightest

_SHARES = Shares(Share(64, 1, 32, 2), Share(16, 4, 32, 4, 2, registers=80), Share(16, 2, 64, 4, 2, registers=80))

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


def forward(options: PoolOptions, recipe: Recipe, input: Buffer, boxes: Buffer, pooled: Buffer) -> None:
    forward_with_winners(options, recipe, input, boxes, pooled, None)


def forward_with_winners(
    options: PoolOptions, recipe: Recipe, input: Buffer, boxes: Buffer, pooled: Buffer, winners: Buffer | None
) -> None:
    pooled = channels_first(pooled, options.layout)
    (maps,) = for_gathering(recipe, [channels_first(input, options.layout)], pooled)
    results = as_maps(pooled), as_maps(channels_first(winners, "NHWC") if winners else pooled)
    arguments = as_maps(maps), as_boxes(boxes, options.spatial_scale), *results
    share = _SHARES.pick_for_any_bins(recipe, maps, pooled)
    share.launch(recipe, take_maxima, pooled, *arguments, WITH_WINNERS=winners is not None)


def map_gradient(
    options: PoolOptions, recipe: Recipe, gradient: Buffer, boxes: Buffer, winners: Buffer, result: Buffer
) -> None:
    maps, gradient = channels_first(result, options.layout), channels_first(gradient, options.layout)
    images, _, height, width = maps.shape
    count, _, bin_rows, bin_columns = gradient.shape
    tiles = Tiles(recipe, _tiling(recipe, maps, count * bin_rows * bin_columns), [maps], gradient)
    arguments = tiles.bands, tiles.index, as_boxes(boxes, options.spatial_scale), images, height, width
    recipe.launch(fill_bands, images + 2 * count, *arguments, warps=1, BIN_ROWS=bin_rows, BIN_COLUMNS=bin_columns)
    tiles.launch(reward_winners, as_pooled(gradient), as_maps(channels_first(winners, "NHWC")), as_maps(tiles.sums[0]))


def _tiling(recipe: Recipe, maps: Buffer, bins: int) -> Tiling:
    images, channels, height, width = maps.shape
    if recipe.either(2 * bins < images * height * width, channels):
        return tightest(_SPARSE_TILINGS, channels)
    tiling = tightest(_DENSE_TILINGS, channels)
    if tiling.channels < 32:
        return tiling
    if maps.dtype == "float64":
        return _WIDE_FLOAT64_TILING
    return _WIDE_LARGE_TILING if recipe.either(height * width >= _LARGE_MAP) else tiling


@jit
def _edges(start: tl.tensor, end: tl.tensor, bin: tl.tensor, length: tl.tensor, bins: tl.tensor) -> tl.tensor:
    """A bin's first cell along one axis, and the one after its last."""
    start, end = round_half_away(start), round_half_away(end)
    size = divide(tl.maximum(end - start + 1, 1), bins)
    first, stop = tl.floor(bin * size) + start, tl.ceil((bin + 1) * size) + start
    return clip(first, 0, length).to(tl.int32), clip(stop, 0, length).to(tl.int32)


@jit
def take_maxima(
    share: Share,
    maps: Maps,
    boxes: Boxes,
    pooled: Maps,
    winners: Maps,
    BIN_ROWS: tl.constexpr,
    BIN_COLUMNS: tl.constexpr,
    WITH_WINNERS: tl.constexpr,
) -> None:
    """All bins step through their cells together, in row-major order."""
    await_earlier_kernels()
    bins: tl.constexpr = BIN_ROWS * BIN_COLUMNS
    box, first_bin, channel = own_share(share, boxes.total, bins)
    image, box_top, box_left, box_bottom, box_right = load_box(boxes, box, maps.images)
    bin = first_bin + tl.arange(0, share.bins)[:, None, None]
    top, bottom = _edges(box_top, box_bottom, bin // BIN_COLUMNS, maps.height, BIN_ROWS)
    left, right = _edges(box_left, box_right, bin % BIN_COLUMNS, maps.width, BIN_COLUMNS)
    filled = (image >= 0) & (bin < bins) & (top < bottom) & (left < right)

    best = tl.full((share.bins, share.groups, share.lanes), -INFINITY, box_top.dtype)
    winner = tl.broadcast_to(tl.where(filled, top * maps.width + left, -1), best.shape)
    row, column = top, left
    cells = tl.max(tl.where(filled, (bottom - top) * (right - left), 1))
    for _ in range((cells - 1) // share.unrolled + 1):  # `tl.cdiv` would overflow near the limit
        for _step in tl.static_range(share.unrolled):
            mask = filled & (row < bottom) & (channel < maps.channels)
            values = tl.load(element(maps, image, channel, row, column), mask, -INFINITY).to(best.dtype)
            stays = (values <= best) | (best != best)  # so the first NaN wins
            best, winner = tl.where(stays, best, values), tl.where(stays, winner, row * maps.width + column)
            wraps = column + 1 == right
            row, column = tl.where(wraps, row + 1, row), tl.where(wraps, left, column + 1)
    empty = mark_broken(tl.zeros((), best.dtype), image)
    store_bins(pooled, box, bin, channel, tl.where(filled, best, empty), bins)
    if WITH_WINNERS:
        store_bins(winners, box, bin, channel, winner, bins)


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
    await_earlier_kernels()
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
    await_earlier_kernels()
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
