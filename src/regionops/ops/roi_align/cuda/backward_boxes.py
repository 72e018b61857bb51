"""The boxes' gradient: the forward pass with slopes for weights, multiplied by the upstream gradient and summed."""

import triton.language as tl

from regionops.ops.common.cuda.arrays import Maps, as_maps, channels_first, element, for_gathering
from regionops.ops.common.cuda.blocks import Share, Shares, own_share
from regionops.ops.roi_align.cuda.weights import Weights, load_band, tabulate
from regionops.ops.roi_align.shapes import SingleMapOptions
from regionops.runtime.cuda.language import jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Recipe

_SHARES = Shares(Share(64, 1, 8, 2), Share(8, 2, 32, 2), Share(8, 2, 32, 2))


def box_gradient(
    options: SingleMapOptions, recipe: Recipe, gradient: Buffer, input: Buffer, boxes: Buffer, result: Buffer
) -> None:
    gradient = channels_first(gradient, options.layout)
    (maps,) = for_gathering(recipe, [channels_first(input, options.layout)], gradient)
    weights = tabulate(recipe, options, boxes, [maps], gradient, with_slopes=True)
    share = _SHARES.pick(maps, gradient)
    count, parts = boxes.shape[0], share.programs_per_box(gradient)
    shares = recipe.allocate((count, parts, 4), boxes.dtype)
    share.launch(recipe, weigh_slopes, gradient, as_maps(maps), weights, as_maps(gradient), shares, parts)
    recipe.launch(add_shares, count, num_warps=1)(shares, parts, result, BLOCK=32)


@jit
def weigh_slopes(
    share: Share,
    maps: Maps,
    weights: Weights,
    gradient: Maps,
    shares: tl.tensor,
    parts: tl.tensor,
    BIN_ROWS: tl.constexpr,
    BIN_COLUMNS: tl.constexpr,
) -> None:
    """One program's share of one box's gradient."""
    pdl_wait()
    bins: tl.constexpr = BIN_ROWS * BIN_COLUMNS
    box, first_bin, channel = own_share(share, gradient.images, bins)
    image = tl.load(weights.bands.images + box)
    bin = first_bin + tl.arange(0, share.bins)[:, None, None]
    bin_row, bin_column = bin // BIN_COLUMNS, bin % BIN_COLUMNS
    top, bottom, row_weights = load_band(weights, box, bin_row, bin < bins, BIN_ROWS + BIN_COLUMNS)
    left, right, column_weights = load_band(weights, box, BIN_ROWS + bin_column, bin < bins, BIN_ROWS + BIN_COLUMNS)
    rows, columns = tl.max(bottom - top), tl.max(right - left)
    in_channels = channel < maps.channels

    zeros = tl.zeros((share.bins, share.groups, share.lanes), shares.dtype.element_ty)
    by_left, by_top, by_right, by_bottom = zeros, zeros, zeros, zeros
    for row_step in range(rows):
        row = top + row_step
        row_weight, top_slope, bottom_slope = _load_slopes(weights, row_weights + row, row < bottom)
        line, line_by_left, line_by_right = zeros, zeros, zeros
        for column_step in range(columns):
            column = left + column_step
            weight, left_slope, right_slope = _load_slopes(weights, column_weights + column, column < right)
            mask = (row < bottom) & (column < right) & in_channels
            values = tl.load(element(maps, image, channel, row, column), mask, 0)
            values = values.to(zeros.dtype)
            line = tl.fma(weight, values, line)
            line_by_left = tl.fma(left_slope, values, line_by_left)
            line_by_right = tl.fma(right_slope, values, line_by_right)
        by_left, by_right = (tl.fma(row_weight, line_by_left, by_left), tl.fma(row_weight, line_by_right, by_right))
        by_top, by_bottom = tl.fma(top_slope, line, by_top), tl.fma(bottom_slope, line, by_bottom)

    places = element(gradient, box, channel, bin_row, bin_column)
    upstream = tl.load(places, (top < bottom) & (left < right) & in_channels, 0).to(zeros.dtype)
    bin_blocks: tl.constexpr = (bins + share.bins - 1) // share.bins
    part = tl.program_id(0) // bin_blocks // gradient.images * bin_blocks + first_bin // share.bins
    place = shares + (box.to(tl.int64) * parts + part) * 4
    tl.store(place, tl.sum(upstream * by_left))
    tl.store(place + 1, tl.sum(upstream * by_top))
    tl.store(place + 2, tl.sum(upstream * by_right))
    tl.store(place + 3, tl.sum(upstream * by_bottom))


@jit
def _load_slopes(weights: Weights, place: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A weight and its two slopes."""
    by_start, by_end = place + weights.plane_stride, place + 2 * weights.plane_stride
    return tl.load(place, mask, 0), tl.load(by_start, mask, 0), tl.load(by_end, mask, 0)


@jit
def add_shares(shares: tl.tensor, parts: tl.tensor, result: tl.tensor, BLOCK: tl.constexpr) -> None:
    """One program adds up one box's shares. Column 0, the image index, gets zero."""
    pdl_wait()
    box, column = tl.program_id(0).to(tl.int64), tl.arange(0, 8)
    total = tl.zeros((BLOCK, 8), result.dtype.element_ty)
    for first_part in range(0, parts, BLOCK):
        part = first_part + tl.arange(0, BLOCK)[:, None]
        mask = (part < parts) & ((column >= 1) & (column < 5))[None, :]
        total += tl.load(shares + (box * parts + part) * 4 + (column[None, :] - 1), mask, 0)
    tl.store(result + box * 5 + column, tl.sum(total, 0), column < 5)
