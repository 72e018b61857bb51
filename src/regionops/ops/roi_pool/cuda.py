"""RoI pool on the GPU."""

import triton.language as tl

from regionops.ops.regions.cuda import arrays
from regionops.ops.regions.cuda.arrays import (
    INFINITY,
    Boxes,
    Maps,
    element,
    load_box,
)
from regionops.ops.regions.cuda.shares import Share, mark_broken, own_share, store_bins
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

TUNE: dict = {}


def forward(options: PoolOptions, recipe: Recipe, input: Buffer, boxes: Buffer, pooled: Buffer) -> None:
    forward_with_winners(options, recipe, input, boxes, pooled, None)


def forward_with_winners(
    options: PoolOptions, recipe: Recipe, input: Buffer, boxes: Buffer, pooled: Buffer, winners: Buffer | None
) -> None:
    maps, pooled = arrays.channels_first(input, options.layout), arrays.channels_first(pooled, options.layout)
    maps = arrays.for_gathering(recipe, maps, pooled, TUNE.get("threshold", 0.5))
    Share(*TUNE.get("share", (16, 2, 32, 4))).launch(
        recipe,
        take_maxima,
        pooled,
        arrays.as_maps(maps),
        arrays.as_boxes(boxes, options.spatial_scale),
        arrays.as_maps(pooled),
        arrays.as_maps(arrays.channels_first(winners, "NHWC") if winners else pooled),
        WITH_WINNERS=winners is not None,
        MODE=TUNE.get("mode", 0),
    )


def map_gradient(
    options: PoolOptions, recipe: Recipe, gradient: Buffer, boxes: Buffer, winners: Buffer, result: Buffer
) -> None:
    maps, gradient = (
        arrays.channels_first(result, options.layout),
        arrays.channels_first(gradient, options.layout),
    )
    images, _, height, width = maps.shape
    count, _, bin_rows, bin_columns = gradient.shape
    bands, regions = Bands.allocate(recipe, gradient), arrays.as_boxes(boxes, options.spatial_scale)
    recipe.launch(
        fill_bands,
        count,
        bands,
        regions,
        images,
        height,
        width,
        warps=1,
        BIN_ROWS=bin_rows,
        BIN_COLUMNS=bin_columns,
    )
    winners = arrays.channels_first(winners, "NHWC")
    tiling = Tiling(*TUNE.get("tiling", (4, 4, 32, 16, 4)))
    tiling.launch(
        recipe,
        reward_winners,
        maps,
        gradient,
        bands,
        *map(arrays.as_maps, (gradient, winners, maps)),
        STAGES=TUNE.get("stages", 1),
        AHEAD=TUNE.get("ahead", 1),
    )


@jit
def _edges(start: tl.tensor, end: tl.tensor, bin: tl.tensor, length: tl.tensor, BINS: tl.constexpr) -> tl.tensor:
    """A bin's first cell along one axis, and the one after its last."""
    start, end = _round_half_away(start), _round_half_away(end)
    size = divide(tl.maximum(end - start + 1, 1), BINS)
    first, stop = tl.floor(bin * size) + start, tl.ceil((bin + 1) * size) + start
    return clip(first, 0, length).to(tl.int32), clip(stop, 0, length).to(tl.int32)


@jit
def _round_half_away(value: tl.tensor) -> tl.tensor:
    whole = tl.floor(tl.abs(value))
    whole = tl.where(tl.abs(value) - whole >= 0.5, whole + 1, whole)
    return tl.where(value < 0, -whole, whole)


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
    MODE: tl.constexpr,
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
    for _ in range(tl.max(tl.where(filled, (bottom - top) * (right - left), 0))):
        if MODE & 1:
            values = tl.load(
                element(
                    maps,
                    tl.maximum(image, 0),
                    channel,
                    tl.where(filled, tl.minimum(row, bottom - 1), 0),
                    tl.where(filled, column, 0),
                )
            ).to(best.dtype)
        else:
            mask = filled & (row < bottom) & (channel < maps.channels)
            values = tl.load(element(maps, image, channel, row, column), mask, -INFINITY).to(best.dtype)
        keeps = (values <= best) | (best != best)  # so a NaN wins, and then stays
        if MODE & 2:
            best = tl.where(values == best, best, tl.maximum(values, best, tl.PropagateNan.ALL))
        elif MODE & 4:
            best = tl.maximum(values, best, tl.PropagateNan.ALL)
        else:
            best = tl.where(keeps, best, values)
        winner = tl.where(keeps, winner, row * maps.width + column)
        row, column = (
            tl.where(column + 1 < right, row, row + 1),
            tl.where(column + 1 < right, column + 1, left),
        )
    store_bins(share, pooled, box, bin, channel, mark_broken(tl.where(filled, best, 0), image), bins)
    if WITH_WINNERS:
        store_bins(share, winners, box, bin, channel, winner, bins)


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
    STAGES: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """Each cell of a tile takes the gradient of the bins that it won."""
    image, tile_row, tile_column, channel = own_tile(index, maps.images, BLOCK_CHANNELS)
    cells: tl.constexpr = TILE_HEIGHT * TILE_WIDTH
    row = tile_row * TILE_HEIGHT + tl.arange(0, cells) // TILE_WIDTH
    column = tile_column * TILE_WIDTH + tl.arange(0, cells) % TILE_WIDTH
    cell = (row * maps.width + column)[None, :, None]
    lane = channel[None, None, :]

    # Each place in a block of bins keeps sums of its own, so that threads exchange nothing until the end.
    dtype: tl.constexpr = tl.float64 if maps.data.dtype.element_ty == tl.float64 else tl.float32
    totals = tl.zeros((BLOCK_BINS, cells, BLOCK_CHANNELS), dtype)
    span_start, span_stop = box_span(index, image)
    for first_box in range(span_start, span_stop, BLOCK_BOXES):
        running_count, count = count_bins(index, image, tile_row, tile_column, first_box)
        for done in range(0, count, QUEUE):
            queue = queue_bins(index, tile_row, tile_column, first_box, running_count, done, BIN_ROWS, BIN_COLUMNS)
            for start in tl.range(0, tl.minimum(count - done, QUEUE), AHEAD * BLOCK_BINS, num_stages=STAGES):
                taken, loaded = (), ()
                for step in tl.static_range(AHEAD):
                    taken += (take_bins(queue, start + step * BLOCK_BINS, BLOCK_BINS, BIN_ROWS, BIN_COLUMNS),)
                for step in tl.static_range(AHEAD):
                    exists, box, bin_row, bin_column = taken[step]
                    box, bin_row, bin_column = (
                        box[:, None, None],
                        bin_row[:, None, None],
                        bin_column[:, None, None],
                    )
                    mask = exists[:, None, None] & (lane < maps.channels)
                    winner = tl.load(element(winners, box, lane, bin_row, bin_column), mask, -1)
                    loaded += ((winner, tl.load(element(gradient, box, lane, bin_row, bin_column), mask, 0)),)
                for step in tl.static_range(AHEAD):
                    winner, upstream = loaded[step]
                    totals = tl.where(winner == cell, totals + upstream.to(dtype), totals)

    mask = ((row < maps.height) & (column < maps.width))[:, None] & (channel < maps.channels)[None, :]
    tl.store(element(maps, image, channel[None, :], row[:, None], column[:, None]), tl.sum(totals, 0), mask)
