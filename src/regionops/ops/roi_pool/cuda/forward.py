"""RoI pool on the GPU."""

import triton.language as tl

from regionops.ops.common.cuda.arrays import (
    INFINITY,
    Boxes,
    Maps,
    as_boxes,
    as_maps,
    channels_first,
    element,
    for_gathering,
    load_box,
    round_half_away,
)
from regionops.ops.common.cuda.blocks import Share, Shares, mark_broken, own_share, store_bins
from regionops.ops.roi_pool.shapes import Inputs, Outputs, OutputsWithArgmax, PoolOptions
from regionops.runtime.cuda.language import clip, divide, jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Recipe

_SHARES = Shares(Share(64, 1, 32, 2), Share(16, 4, 32, 4, 2, registers=80), Share(16, 2, 64, 4, 2, registers=80))


def forward(options: PoolOptions, recipe: Recipe, x: Inputs[Buffer], out: Outputs[Buffer]) -> None:
    _pool(options, recipe, x.input, x.boxes, out.output, None)


def forward_with_argmax(
    options: PoolOptions, recipe: Recipe, x: Inputs[Buffer], out: OutputsWithArgmax[Buffer]
) -> None:
    _pool(options, recipe, x.input, x.boxes, out.output, out.argmax)


def _pool(
    options: PoolOptions, recipe: Recipe, input: Buffer, boxes: Buffer, pooled: Buffer, winners: Buffer | None
) -> None:
    pooled = channels_first(pooled, options.layout)
    (maps,) = for_gathering(recipe, [channels_first(input, options.layout)], pooled)
    results = as_maps(pooled), as_maps(channels_first(winners, "NHWC") if winners else pooled)
    arguments = as_maps(maps), as_boxes(boxes, options.spatial_scale), *results
    share = _SHARES.pick_for_any_bins(recipe, maps, pooled)
    share.launch(recipe, take_maxima, pooled, *arguments, WITH_WINNERS=winners is not None)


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
    pdl_wait()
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
