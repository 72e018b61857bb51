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
from regionops.ops.regions.cuda.shares import Share, Shares, mark_broken, own_share, store_bins
from regionops.ops.regions.cuda.tiles import (
    BLOCK_BOXES,
    QUEUE,
    Bands,
    TileIndex,
    Tiling,
    box_span,
    count_bins,
    own_tile,
    queue_bins,
    take_bins,
)
from regionops.ops.roi_pool.api import PoolOptions
from regionops.runtime.cuda.language import clip, divide, jit
from regionops.runtime.cuda.recipe import Buffer, Recipe
from regionops.runtime.spec import next_power_of_two

_SHARES = Shares(Share(64, 1, 32, 2), Share(16, 4, 32, 4, 2, registers=80), Share(16, 2, 64, 4, 2, registers=80))
_STEPS = tl.constexpr(4)  # loaded together, since one step's loads would leave the memory idle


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
    images, channels, height, width = maps.shape
    count, _, bin_rows, bin_columns = gradient.shape
    bands, regions = Bands.allocate(recipe, gradient), as_boxes(boxes, options.spatial_scale)
    recipe.launch(
        fill_bands, count, bands, regions, images, height, width, warps=1, BIN_ROWS=bin_rows, BIN_COLUMNS=bin_columns
    )
    tiling = _tiling(channels, recipe.either(2 * count * bin_rows * bin_columns < images * height * width))
    pyramid = [maps]
    sums = tiling.sums_for(recipe, pyramid, gradient)
    arguments = as_pooled(gradient), as_maps(channels_first(winners, "NHWC")), as_maps(sums[0])
    tiling.launch(recipe, reward_winners, pyramid, sums, gradient, bands, *arguments)


def _tiling(channels: int, is_sparse: bool) -> Tiling:
    """Every bin is compared with every cell of its tile, so tiles are small, unless most of them are empty.

    On an H100, larger ones take 30 boxes on a photograph from 148 µs to 51, and a crowded map from 78 to 135.
    """
    lanes = min(max(next_power_of_two(channels), 4 if is_sparse else 1), 32)
    height, width, loaded = (4, 4, 256) if not is_sparse else (4, 8, 128) if lanes > 4 else (8, 16, 32)
    return Tiling(height, width, channels=lanes, bins=min(loaded // lanes, 32), warps=4, enough=3072)


@jit
def _edges(start: tl.tensor, end: tl.tensor, bin: tl.tensor, length: tl.tensor, BINS: tl.constexpr) -> tl.tensor:
    """A bin's first cell along one axis, and the one after its last."""
    start, end = round_half_away(start), round_half_away(end)
    size = divide(tl.maximum(end - start + 1, 1), BINS)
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
    boxes: Boxes,
    images: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    BIN_ROWS: tl.constexpr,
    BIN_COLUMNS: tl.constexpr,
) -> None:
    """One program fills in one box."""
    box = tl.program_id(0)
    image, box_top, box_left, box_bottom, box_right = load_box(boxes, box, images)
    tl.store(bands.images + box, image)
    entries: tl.constexpr = BIN_ROWS + BIN_COLUMNS
    for first_entry in range(0, entries, 32):
        entry = first_entry + tl.arange(0, 32)
        top, bottom = _edges(box_top, box_bottom, entry, height, BIN_ROWS)
        left, right = _edges(box_left, box_right, entry - BIN_ROWS, width, BIN_COLUMNS)
        place = box.to(tl.int64) * entries + entry
        tl.store(bands.first + place, tl.where(entry < BIN_ROWS, top, left), entry < entries)
        tl.store(bands.stop + place, tl.where(entry < BIN_ROWS, bottom, right), entry < entries)


@jit
def reward_winners(
    index: TileIndex,
    gradient: Maps,
    winners: Maps,
    maps: Maps,
    BIN_ROWS: tl.constexpr,
    BIN_COLUMNS: tl.constexpr,
    TILE_HEIGHT: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    BLOCK_BINS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """Each cell of a tile takes the gradient of the bins that it won."""
    copy, tile_row, tile_column, channel = own_tile(
        tl.program_id(0), maps.images, index.tile_rows, index.tile_columns, BLOCK_CHANNELS
    )
    cells: tl.constexpr = TILE_HEIGHT * TILE_WIDTH
    row = tile_row * TILE_HEIGHT + tl.arange(0, cells) // TILE_WIDTH
    column = tile_column * TILE_WIDTH + tl.arange(0, cells) % TILE_WIDTH
    cell = (row * maps.width + column)[None, :, None]

    # Each place in a block of bins keeps sums of its own, so that threads exchange nothing until the end.
    dtype: tl.constexpr = tl.float64 if maps.data.dtype.element_ty == tl.float64 else tl.float32
    totals = tl.zeros((BLOCK_BINS, cells, BLOCK_CHANNELS), dtype)
    image, span_start, span_stop = box_span(index, maps.images, 0, copy)
    found = 0
    for first_box in range(span_start, span_stop, BLOCK_BOXES):
        running_count, count = count_bins(index, image, tile_row, tile_column, first_box, span_stop)
        found |= count
        for done in range(0, count, QUEUE):
            queue = queue_bins(index, tile_row, tile_column, first_box, running_count, done, BIN_ROWS, BIN_COLUMNS)
            for start in range(0, tl.minimum(count - done, QUEUE), _STEPS * BLOCK_BINS):
                loaded: tl.tuple = ()
                for step in tl.static_range(_STEPS):
                    taken = take_bins(queue, start + step * BLOCK_BINS, BLOCK_BINS, BIN_ROWS, BIN_COLUMNS)
                    loaded += (_load_bins(winners, gradient, taken, channel),)
                for step in tl.static_range(_STEPS):
                    winner, upstream = loaded[step]
                    totals = tl.where(winner == cell, totals + upstream.to(dtype), totals)

    total = tl.zeros((cells, BLOCK_CHANNELS), dtype)
    if found:
        total = tl.sum(totals, 0)
    mask = ((row < maps.height) & (column < maps.width))[:, None] & (channel < maps.channels)[None, :]
    tl.store(element(maps, copy, channel[None, :], row[:, None], column[:, None]), total, mask)


@jit
def _load_bins(winners: Maps, gradient: Maps, taken: tl.tuple, channel: tl.tensor) -> tl.tuple:
    """Their winners and upstream gradients, as `(bins, 1, channels)`."""
    exists, box, row, column = [field[:, None, None] for field in taken]
    lane = channel[None, None, :]
    mask = exists & (lane < gradient.channels)
    winner = tl.load(element(winners, box, lane, row, column), mask, -1)
    return winner, tl.load(element(gradient, box, lane, row, column), mask, 0)
