"""The forward pass."""

import math

import triton.language as tl

from regionops.ops.common.cuda.arrays import Boxes, Maps, as_boxes, as_maps, channels_first, element_in, for_gathering
from regionops.ops.common.cuda.blocks import Share, Shares, mark_broken, own_share, store_bins
from regionops.ops.roi_align.cuda.levels import as_coarser, as_finest, find_image, layer_of, load_box_and_level
from regionops.ops.roi_align.cuda.weights import (
    Weights,
    count_taps,
    divide_axis,
    load_band,
    next_tap,
    place_samples,
    tabulate,
)
from regionops.ops.roi_align.shapes import AnyOptions, Rule
from regionops.runtime.cuda.language import jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Recipe, as_constants

# Taps are unrolled, so beyond this many samples the code grows long, and a table serves better.
_MOST_INLINE_SAMPLES = 4
# So few samples gain little from a copy. On an H200, it takes 300 boxes on 80 channels from 14 µs to 18.
_LAUNCH_COST = 2**20

_SAMPLE_SHARES = Shares(Share(64, 1, 8, 2), Share(32, 4, 16, 4), Share(32, 4, 32, 4, registers=128))
_BAND_SHARES = Shares(Share(64, 1, 32, 2), Share(32, 4, 16, 4, 2), Share(32, 4, 32, 4, 2, registers=128))

# Masks and photographs: few channels, and bins of up to a thousand cells.
_FEW_CHANNELS = 4
_LARGE_BIN = 256  # cells, in a box of the whole map. With 78, bands take an H200 33 µs for 10,000 boxes, and planes 58
_PLANE_SHARE = Share(32, 1, 1, 2)
_PLANE_COLUMNS = 8


def forward(options: AnyOptions, recipe: Recipe, *buffers: Buffer) -> None:
    *inputs, boxes, pooled = buffers
    pooled, rule = channels_first(pooled, options.layout), options.rule()
    is_inline = 0 < rule.samples <= _MOST_INLINE_SAMPLES
    given = [channels_first(input, options.layout) for input in inputs]
    pyramid = for_gathering(recipe, given, pooled, _LAUNCH_COST if is_inline else 0)
    maps = as_finest(pyramid), as_coarser(options, pyramid)
    if is_inline:
        arguments = as_boxes(boxes, options.levels()[0].scale), as_constants(rule), as_maps(pooled)
        _SAMPLE_SHARES.pick(pyramid[0], pooled).launch(recipe, average_samples, pooled, *maps, *arguments)
        return
    tabulated = *maps, tabulate(recipe, options, boxes, pyramid, pooled), as_maps(pooled)
    has_large_bins = math.prod(pyramid[0].shape[2:]) > _LARGE_BIN * math.prod(pooled.shape[2:])
    if pooled.shape[1] <= _FEW_CHANNELS and recipe.either("large_bins", has_large_bins, pooled.shape[1]):
        _PLANE_SHARE.launch(recipe, average_planes, pooled, *tabulated, COLUMNS=_PLANE_COLUMNS)
    else:
        _BAND_SHARES.pick_for_any_bins(recipe, pyramid[0], pooled).launch(recipe, average_bands, pooled, *tabulated)


@jit
def average_samples(
    share: Share,
    maps: Maps,
    coarser: tl.tuple,
    boxes: Boxes,
    rule: Rule,
    pooled: Maps,
    BIN_ROWS: tl.constexpr,
    BIN_COLUMNS: tl.constexpr,
) -> None:
    """A few samples a bin, whose weights cost less to work out than to look up."""
    pdl_wait()
    bins: tl.constexpr = BIN_ROWS * BIN_COLUMNS
    box, first_bin, channel = own_share(share, boxes.total, bins)
    level, image, top, left, bottom, right = load_box_and_level(boxes, box, maps.images, coarser)
    layer = layer_of(level, maps, coarser)
    top, bin_height, _ = divide_axis(rule, top, bottom, BIN_ROWS)
    left, bin_width, _ = divide_axis(rule, left, right, BIN_COLUMNS)
    bin = first_bin + tl.arange(0, share.bins)[:, None, None]
    down = place_samples(top + bin // BIN_COLUMNS * bin_height, bin_height, layer.height, rule.samples)
    across = place_samples(left + bin % BIN_COLUMNS * bin_width, bin_width, layer.width, rule.samples)
    live = (image >= 0) & (bin < bins) & (channel < maps.channels)

    total = tl.zeros(live.shape, top.dtype)
    row = tl.full(bin.shape, -1, tl.int32)
    for row_tap in range(count_taps(bin_height, rule.samples)):
        row, row_weight = next_tap(down, row_tap, row)
        column = tl.full(bin.shape, -1, tl.int32)
        for column_tap in tl.static_range(2 * rule.samples):
            column, column_weight = next_tap(across, column_tap, column)
            # A load behind a branch waits for those before it. Sparing the fourth so would cost an eighth of the time.
            if column_tap < 4 or column_tap < count_taps(bin_width, rule.samples):
                weight = row_weight * column_weight
                values = tl.load(
                    element_in(layer, maps.channels_last, image, channel, row, column), live & (weight != 0), 0
                )
                total = tl.fma(weight, values.to(total.dtype), total)
    mean = total * mark_broken(tl.full((), 1 / (rule.samples * rule.samples), total.dtype), image)
    store_bins(pooled, box, bin, channel, mean, bins)


@jit
def average_bands(
    share: Share,
    maps: Maps,
    coarser: tl.tuple,
    weights: Weights,
    pooled: Maps,
    BIN_ROWS: tl.constexpr,
    BIN_COLUMNS: tl.constexpr,
) -> None:
    """Any rule, reading each cell of a bin once."""
    pdl_wait()
    bins: tl.constexpr = BIN_ROWS * BIN_COLUMNS
    entries: tl.constexpr = BIN_ROWS + BIN_COLUMNS
    box, first_bin, channel = own_share(share, pooled.images, bins)
    image, layer = find_image(tl.load(weights.bands.images + box), maps, coarser)
    bin = first_bin + tl.arange(0, share.bins)[:, None, None]
    top, bottom, row_weights = load_band(weights, box, bin // BIN_COLUMNS, bin < bins, entries)
    left, right, column_weights = load_band(weights, box, BIN_ROWS + bin % BIN_COLUMNS, bin < bins, entries)
    rows, columns = tl.max(bottom - top), tl.max(right - left)

    total = tl.zeros((share.bins, share.groups, share.lanes), weights.table.dtype.element_ty)
    for row_step in range(rows):
        row = top + row_step
        row_weight = tl.load(row_weights + row, row < bottom, 0)
        line = tl.zeros_like(total)  # one running sum of a million cells would lose two digits
        for column_step in tl.range(columns, loop_unroll_factor=share.unrolled):
            column = left + column_step
            weight = tl.load(column_weights + column, column < right, 0)
            mask = (row < bottom) & (column < right) & (channel < maps.channels)
            values = tl.load(element_in(layer, maps.channels_last, image, channel, row, column), mask, 0)
            line = tl.fma(weight, values.to(total.dtype), line)
        total = tl.fma(row_weight, line, total)
    store_bins(pooled, box, bin, channel, mark_broken(total, image), bins)


@jit
def average_planes(
    share: Share,
    maps: Maps,
    coarser: tl.tuple,
    weights: Weights,
    pooled: Maps,
    BIN_ROWS: tl.constexpr,
    BIN_COLUMNS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`average_bands` for one channel. Neighbouring threads take neighbouring cells of a bin, and so share loads."""
    pdl_wait()
    bins: tl.constexpr = BIN_ROWS * BIN_COLUMNS
    entries: tl.constexpr = BIN_ROWS + BIN_COLUMNS
    box, first_bin, channel = own_share(share, pooled.images, bins)
    image, layer = find_image(tl.load(weights.bands.images + box), maps, coarser)
    bin = first_bin + tl.arange(0, share.bins)[:, None, None]
    top, bottom, row_weights = load_band(weights, box, bin // BIN_COLUMNS, bin < bins, entries)
    left, right, column_weights = load_band(weights, box, BIN_ROWS + bin % BIN_COLUMNS, bin < bins, entries)
    rows, columns = tl.max(bottom - top), tl.max(right - left)
    plane = layer.data + image * layer.image_stride + channel * layer.channel_stride

    total = tl.zeros((share.bins, 1, COLUMNS), weights.table.dtype.element_ty)
    for column_step in range(0, columns, COLUMNS):
        column = left + column_step + tl.arange(0, COLUMNS)[None, None, :]
        line = tl.zeros_like(total)
        for row_step in tl.range(rows, loop_unroll_factor=4):
            row = top + row_step
            places = plane + (row * layer.row_stride + column * layer.column_stride)
            values = tl.load(places, (row < bottom) & (column < right), 0)
            line = tl.fma(tl.load(row_weights + row, row < bottom, 0), values.to(total.dtype), line)
        total = tl.fma(tl.load(column_weights + column, column < right, 0), line, total)
    store_bins(pooled, box, bin, channel, mark_broken(tl.sum(total, 2, keep_dims=True), image), bins)
