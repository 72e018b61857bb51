"""The forward pass: the maximum of each bin, and optionally the pixel at which it lies."""

import triton.language as tl

from regionops.ops.common.cuda.arrays import Maps, as_maps, channels_first, element, maybe_channels_last
from regionops.ops.common.cuda.blocks import BlockConfig, ConfigsByLayout, program_block, store_bins
from regionops.ops.common.cuda.boxes import INFINITY, Boxes, as_boxes, load_box, nan_if_broken, round_half_away
from regionops.ops.roi_pool.shapes import Inputs, Outputs, OutputsWithArgmax, PoolOptions
from regionops.runtime.cuda.language import clip, divide, jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Recipe

_CONFIGS = ConfigsByLayout(
    BlockConfig(bins=64, groups=1, lanes=32, num_warps=2),
    BlockConfig(bins=16, groups=4, lanes=32, num_warps=4, unroll=2, max_registers=80),
    BlockConfig(bins=16, groups=2, lanes=64, num_warps=4, unroll=2, max_registers=80),
)


def forward(options: PoolOptions, recipe: Recipe, x: Inputs[Buffer], out: Outputs[Buffer]) -> None:
    _pool(options, recipe, x, out.output, None)


def forward_with_argmax(
    options: PoolOptions, recipe: Recipe, x: Inputs[Buffer], out: OutputsWithArgmax[Buffer]
) -> None:
    _pool(options, recipe, x, out.output, channels_first(out.argmax, "NHWC"))


def _pool(options: PoolOptions, recipe: Recipe, x: Inputs[Buffer], output: Buffer, argmax: Buffer | None) -> None:
    output = channels_first(output, options.layout)
    (input,) = maybe_channels_last(recipe, [channels_first(x.input, options.layout)], output)
    arrays = as_maps(input), as_boxes(x.boxes, options.spatial_scale), as_maps(output), as_maps(argmax or output)
    rows, columns = output.shape[2:]
    _CONFIGS.pick_for_any_bin_size(recipe, input, output).launch(
        recipe, output, roi_pool_forward_kernel, *arrays, BIN_ROWS=rows, BIN_COLUMNS=columns, WITH_ARGMAX=bool(argmax)
    )


@jit
def roi_pool_forward_kernel(
    config: BlockConfig,
    input: Maps,  # (N, C, H, W)
    boxes: Boxes,
    output: Maps,  # (K, C, BIN_ROWS, BIN_COLUMNS)
    argmax: Maps,  # like `output`: `row * W + column`, or -1 for an empty bin. Unused without `WITH_ARGMAX`
    BIN_ROWS: tl.constexpr,
    BIN_COLUMNS: tl.constexpr,
    WITH_ARGMAX: tl.constexpr,
) -> None:
    """One program pools a block of bins and channels of one box. Its bins scan their pixels in step, row by row."""
    pdl_wait()
    bins: tl.constexpr = BIN_ROWS * BIN_COLUMNS
    box, first_bin, channel = program_block(config, boxes.num_boxes, bins)
    image, box_top, box_left, box_bottom, box_right = load_box(boxes, box, input.images)
    bin = first_bin + tl.arange(0, config.bins)[:, None, None]
    top, bottom = bin_support(box_top, box_bottom, bin // BIN_COLUMNS, input.height, BIN_ROWS)
    left, right = bin_support(box_left, box_right, bin % BIN_COLUMNS, input.width, BIN_COLUMNS)
    has_pixels = (image >= 0) & (bin < bins) & (top < bottom) & (left < right)

    best = tl.full((config.bins, config.groups, config.lanes), -INFINITY, box_top.dtype)
    best_pixel = tl.broadcast_to(tl.where(has_pixels, top * input.width + left, -1), best.shape)
    row, column = top, left
    max_pixels = tl.max(tl.where(has_pixels, (bottom - top) * (right - left), 1))
    for _ in range((max_pixels - 1) // config.unroll + 1):  # `tl.cdiv` could overflow int32
        for _step in tl.static_range(config.unroll):
            mask = has_pixels & (row < bottom) & (channel < input.channels)
            values = tl.load(element(input, image, channel, row, column), mask, -INFINITY).to(best.dtype)
            stays = (values <= best) | (best != best)  # the first NaN counts as the maximum
            best, best_pixel = tl.where(stays, best, values), tl.where(stays, best_pixel, row * input.width + column)
            wraps = column + 1 == right
            row, column = tl.where(wraps, row + 1, row), tl.where(wraps, left, column + 1)
    empty = nan_if_broken(tl.zeros((), best.dtype), image)
    store_bins(output, box, bin, channel, tl.where(has_pixels, best, empty), bins)
    if WITH_ARGMAX:
        store_bins(argmax, box, bin, channel, best_pixel, bins)


@jit
def bin_support(start: tl.tensor, end: tl.tensor, bin: tl.tensor, length: tl.tensor, bins: tl.tensor) -> tl.tensor:
    """Along one axis of a box from `start` to `end`: a bin's first pixel, and the one after its last."""
    start, end = round_half_away(start), round_half_away(end)
    size = divide(tl.maximum(end - start + 1, 1), bins)
    first, stop = tl.floor(bin * size) + start, tl.ceil((bin + 1) * size) + start
    return clip(first, 0, length).to(tl.int32), clip(stop, 0, length).to(tl.int32)
