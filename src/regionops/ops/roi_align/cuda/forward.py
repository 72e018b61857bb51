"""The forward pass: each bin is a weighted sum of pixels, and each weight a row weight times a column weight.

With a few samples per bin, the kernel computes the weights as it goes. Otherwise it reads them from the weight table.
"""

import math

import triton.language as tl

from regionops.ops.common.cuda.arrays import Maps, as_maps, channels_first, element_in, maybe_channels_last
from regionops.ops.common.cuda.blocks import BlockConfig, ConfigsByLayout, program_block, store_bins
from regionops.ops.common.cuda.boxes import Boxes, as_boxes, nan_if_broken
from regionops.ops.roi_align.cuda.levels import as_coarser, as_finest, find_image, load_box_and_level, select_level
from regionops.ops.roi_align.cuda.weights import WeightTable, build_weight_table, divide_axis, load_support
from regionops.ops.roi_align.shapes import AnyOptions, Inputs, Outputs, PyramidInputs, Rule
from regionops.runtime.cuda.language import clip, divide, jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Recipe, as_constants

# The loop over a bin's columns is unrolled, so beyond this many samples the code grows long, and a table serves better.
_MAX_INLINE_SAMPLES = 4
# So few samples gain little from a channels-last copy. H200, 300 boxes on 80 channels: 18 µs with it, 14 without.
_INLINE_COPY_COST = 2**20

_INLINE_CONFIGS = ConfigsByLayout(
    BlockConfig(bins=64, groups=1, lanes=8, num_warps=2),
    BlockConfig(bins=32, groups=4, lanes=16, num_warps=4),
    BlockConfig(bins=32, groups=4, lanes=32, num_warps=4, max_registers=128),
)
_TABLE_CONFIGS = ConfigsByLayout(
    BlockConfig(bins=64, groups=1, lanes=32, num_warps=2),
    BlockConfig(bins=32, groups=4, lanes=16, num_warps=4, unroll=2),
    BlockConfig(bins=32, groups=4, lanes=32, num_warps=4, unroll=2, max_registers=128),
)

# Masks and photographs have few channels, and bins of up to a thousand pixels. They get a kernel of their own if a box
# of the whole map would have large bins. H200, 10,000 boxes, 78 pixels a bin: 58 µs with that kernel, 33 without.
_FEW_CHANNELS = 4
_LARGE_BIN_PIXELS = 256
_LARGE_BINS_CONFIG = BlockConfig(bins=32, groups=1, lanes=1, num_warps=2)
_BLOCK_COLUMNS = tl.constexpr(8)


def forward(
    options: AnyOptions, recipe: Recipe, x: Inputs[Buffer] | PyramidInputs[Buffer], out: Outputs[Buffer]
) -> None:
    output, rule = channels_first(out.output, options.layout), options.rule()
    _, channels, rows, columns = output.shape
    is_inline = 0 < rule.samples <= _MAX_INLINE_SAMPLES
    levels = [channels_first(input, options.layout) for input in x.inputs]
    levels = maybe_channels_last(recipe, levels, output, _INLINE_COPY_COST if is_inline else 0)
    pyramid = as_finest(levels), as_coarser(options, levels)
    if is_inline:
        arguments = *pyramid, as_boxes(x.boxes, options.levels()[0].scale), as_constants(rule), as_maps(output)
        config = _INLINE_CONFIGS.pick(levels[0], output)
        config.launch(recipe, output, roi_align_forward_inline_kernel, *arguments, BIN_ROWS=rows, BIN_COLUMNS=columns)
        return
    table = build_weight_table(recipe, options, x.boxes, levels, output)
    has_large_bins = math.prod(levels[0].shape[2:]) > _LARGE_BIN_PIXELS * rows * columns
    if channels <= _FEW_CHANNELS and recipe.either("large_bins", has_large_bins, channels):
        kernel, config = roi_align_forward_large_bins_kernel, _LARGE_BINS_CONFIG
    else:
        kernel, config = roi_align_forward_table_kernel, _TABLE_CONFIGS.pick_for_any_bin_size(recipe, levels[0], output)
    config.launch(recipe, output, kernel, *pyramid, table, as_maps(output), BIN_ROWS=rows, BIN_COLUMNS=columns)


@jit
def roi_align_forward_inline_kernel(
    config: BlockConfig,
    input: Maps,  # (N, C, H, W), the finest level
    coarser: tl.tuple,
    boxes: Boxes,
    rule: Rule,
    output: Maps,  # (K, C, BIN_ROWS, BIN_COLUMNS)
    BIN_ROWS: tl.constexpr,
    BIN_COLUMNS: tl.constexpr,
) -> None:
    """One program pools a block of bins and channels of one box. Its few weights cost less to compute than to load."""
    pdl_wait()
    bins: tl.constexpr = BIN_ROWS * BIN_COLUMNS
    box, first_bin, channel = program_block(config, boxes.num_boxes, bins)
    level, image, top, left, bottom, right = load_box_and_level(boxes, box, input.images, coarser)
    maps = select_level(level, input, coarser)
    top, bin_height, _ = divide_axis(rule, top, bottom, BIN_ROWS)
    left, bin_width, _ = divide_axis(rule, left, right, BIN_COLUMNS)
    bin = first_bin + tl.arange(0, config.bins)[:, None, None]
    y_samples = _bin_samples(top + bin // BIN_COLUMNS * bin_height, bin_height, maps.height, rule.samples)
    x_samples = _bin_samples(left + bin % BIN_COLUMNS * bin_width, bin_width, maps.width, rule.samples)
    valid = (image >= 0) & (bin < bins) & (channel < input.channels)

    acc = tl.zeros(valid.shape, top.dtype)
    row = tl.full(bin.shape, -1, tl.int32)
    for row_step in range(_max_pixels(bin_height, rule.samples)):
        row, row_weight = _next_pixel(y_samples, row_step, row)
        column = tl.full(bin.shape, -1, tl.int32)
        for column_step in tl.static_range(2 * rule.samples):
            column, column_weight = _next_pixel(x_samples, column_step, column)
            # A load behind a branch waits for those before it. Branching on the fourth would cost an eighth more time.
            if column_step < 4 or column_step < _max_pixels(bin_width, rule.samples):
                weight = row_weight * column_weight
                ptrs = element_in(maps, input.channels_last, image, channel, row, column)
                acc = tl.fma(weight, tl.load(ptrs, valid & (weight != 0), 0).to(acc.dtype), acc)
    inv_count = nan_if_broken(tl.full((), 1 / (rule.samples * rule.samples), acc.dtype), image)
    store_bins(output, box, bin, channel, acc * inv_count, bins)


@jit
def _bin_samples(bin_start: tl.tensor, size: tl.tensor, length: tl.tensor, SAMPLES: tl.constexpr) -> tl.tensor:
    """For each of a bin's samples along one axis, in rising order: its position, and 1 if it counts or else 0."""
    samples: tl.tuple = ()
    for rank in tl.static_range(SAMPLES):
        distance = tl.where(size < 0, SAMPLES - rank - 0.5, rank + 0.5).to(size.dtype) * size
        # Dividing by a power of two is exact either way, and multiplying is much cheaper.
        position = bin_start + (distance * (1 / SAMPLES) if SAMPLES & (SAMPLES - 1) == 0 else divide(distance, SAMPLES))
        samples += ((clip(position, 0, length - 1), ((position >= -1) & (position <= length)).to(size.dtype)),)
    return samples


@jit
def _next_pixel(samples: tl.tensor, step: tl.tensor, previous: tl.tensor) -> tl.tensor:
    """The next pixel to read, and its weight in all samples. Each brings two, but none twice: the last may weigh 0."""
    position = samples[0][0]
    for rank in tl.static_range(1, len(samples)):
        position = tl.where(step // 2 == rank, samples[rank][0], position)
    pixel = tl.maximum(position.to(tl.int32) + step % 2, previous + 1)
    weight = tl.zeros_like(position)
    for rank in tl.static_range(len(samples)):
        weight += tl.maximum(samples[rank][1] - tl.abs(samples[rank][0] - pixel), 0)
    return pixel, weight


@jit
def _max_pixels(size: tl.tensor, SAMPLES: tl.constexpr) -> tl.tensor:
    """How many pixels a bin can read along one axis. Close samples share them; a quarter pixel allows for rounding."""
    return tl.minimum(tl.abs(size) * ((SAMPLES - 1) / SAMPLES) + 3.25, 2 * SAMPLES).to(tl.int32)


@jit
def roi_align_forward_table_kernel(
    config: BlockConfig,
    input: Maps,  # (N, C, H, W), the finest level
    coarser: tl.tuple,
    table: WeightTable,
    output: Maps,  # (K, C, BIN_ROWS, BIN_COLUMNS)
    BIN_ROWS: tl.constexpr,
    BIN_COLUMNS: tl.constexpr,
) -> None:
    """One program pools a block of bins and channels of one box. It reads each pixel of a bin's support once."""
    pdl_wait()
    bins: tl.constexpr = BIN_ROWS * BIN_COLUMNS
    entries: tl.constexpr = BIN_ROWS + BIN_COLUMNS
    box, first_bin, channel = program_block(config, output.images, bins)
    image, maps = find_image(tl.load(table.supports.images + box), input, coarser)
    bin = first_bin + tl.arange(0, config.bins)[:, None, None]
    top, bottom, row_weights_ptr = load_support(table, box, bin // BIN_COLUMNS, bin < bins, entries)
    left, right, column_weights_ptr = load_support(table, box, BIN_ROWS + bin % BIN_COLUMNS, bin < bins, entries)
    rows, columns = tl.max(bottom - top), tl.max(right - left)

    acc = tl.zeros((config.bins, config.groups, config.lanes), table.data.dtype.element_ty)
    for row_step in range(rows):
        row = top + row_step
        row_weight = tl.load(row_weights_ptr + row, row < bottom, 0)
        row_sum = tl.zeros_like(acc)  # one running sum of a million pixels would lose two digits
        for column_step in tl.range(columns, loop_unroll_factor=config.unroll):
            column = left + column_step
            column_weight = tl.load(column_weights_ptr + column, column < right, 0)
            mask = (row < bottom) & (column < right) & (channel < input.channels)
            values = tl.load(element_in(maps, input.channels_last, image, channel, row, column), mask, 0)
            row_sum = tl.fma(column_weight, values.to(acc.dtype), row_sum)
        acc = tl.fma(row_weight, row_sum, acc)
    store_bins(output, box, bin, channel, nan_if_broken(acc, image), bins)


@jit
def roi_align_forward_large_bins_kernel(
    config: BlockConfig,
    input: Maps,  # (N, C, H, W), the finest level
    coarser: tl.tuple,
    table: WeightTable,
    output: Maps,  # (K, C, BIN_ROWS, BIN_COLUMNS)
    BIN_ROWS: tl.constexpr,
    BIN_COLUMNS: tl.constexpr,
) -> None:
    """One program pools a block of one box's bins in one channel. Adjacent threads load adjacent pixels of a bin."""
    pdl_wait()
    bins: tl.constexpr = BIN_ROWS * BIN_COLUMNS
    entries: tl.constexpr = BIN_ROWS + BIN_COLUMNS
    box, first_bin, channel = program_block(config, output.images, bins)
    image, maps = find_image(tl.load(table.supports.images + box), input, coarser)
    bin = first_bin + tl.arange(0, config.bins)[:, None, None]
    top, bottom, row_weights_ptr = load_support(table, box, bin // BIN_COLUMNS, bin < bins, entries)
    left, right, column_weights_ptr = load_support(table, box, BIN_ROWS + bin % BIN_COLUMNS, bin < bins, entries)
    rows, columns = tl.max(bottom - top), tl.max(right - left)
    plane_ptr = maps.data + image * maps.image_stride + channel * maps.channel_stride

    acc = tl.zeros((config.bins, 1, _BLOCK_COLUMNS), table.data.dtype.element_ty)
    for column_step in range(0, columns, _BLOCK_COLUMNS):
        column = left + column_step + tl.arange(0, _BLOCK_COLUMNS)[None, None, :]
        column_sum = tl.zeros_like(acc)
        for row_step in tl.range(rows, loop_unroll_factor=4):
            row = top + row_step
            ptrs = plane_ptr + (row * maps.row_stride + column * maps.column_stride)
            values = tl.load(ptrs, (row < bottom) & (column < right), 0)
            row_weight = tl.load(row_weights_ptr + row, row < bottom, 0)
            column_sum = tl.fma(row_weight, values.to(acc.dtype), column_sum)
        acc = tl.fma(tl.load(column_weights_ptr + column, column < right, 0), column_sum, acc)
    store_bins(output, box, bin, channel, nan_if_broken(tl.sum(acc, 2, keep_dims=True), image), bins)
