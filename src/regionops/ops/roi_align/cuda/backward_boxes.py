"""The backward pass to the boxes' coordinates.

A bin is the sum of `row_weight * column_weight * pixel`. Its derivative by a side of the box is the same sum, with
one weight replaced by that weight's derivative. The first kernel pools so for all four sides, multiplies by
`grad_output`, and sums over its block of bins and channels. The second adds up each box's blocks.
"""

import triton.language as tl

from regionops.ops.common.cuda.arrays import Maps, as_maps, channels_first, element, maybe_channels_last
from regionops.ops.common.cuda.blocks import BlockConfig, ConfigsByLayout, program_block
from regionops.ops.roi_align.cuda.weights import WeightTable, build_weight_table, load_support
from regionops.ops.roi_align.shapes import BoxBackwardInputs, GradBoxes, SingleMapOptions
from regionops.runtime.cuda.language import jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Recipe

_CHANNELS_LAST_CONFIG = BlockConfig(bins=8, groups=2, lanes=32, num_warps=2)
_CONFIGS = ConfigsByLayout(BlockConfig(64, 1, 8, num_warps=2), _CHANNELS_LAST_CONFIG, _CHANNELS_LAST_CONFIG)


def backward_boxes(
    options: SingleMapOptions, recipe: Recipe, x: BoxBackwardInputs[Buffer], out: GradBoxes[Buffer]
) -> None:
    grad_output = channels_first(x.grad_output, options.layout)
    num_boxes, _, rows, columns = grad_output.shape
    (input,) = maybe_channels_last(recipe, [channels_first(x.input, options.layout)], grad_output)
    table = build_weight_table(recipe, options, x.boxes, [input], grad_output, with_derivatives=True)
    config = _CONFIGS.pick(input, grad_output)
    num_splits = config.programs_per_box(grad_output)
    partials = recipe.allocate((num_boxes, num_splits, 4), x.boxes.dtype)
    arguments = as_maps(input), table, as_maps(grad_output), partials, num_splits
    config.launch(recipe, grad_output, roi_align_grad_boxes_kernel, *arguments, BIN_ROWS=rows, BIN_COLUMNS=columns)
    recipe.launch(reduce_grad_boxes_kernel, num_boxes, num_warps=1)(partials, num_splits, out.grad_boxes, BLOCK=32)


@jit
def roi_align_grad_boxes_kernel(
    config: BlockConfig,
    input: Maps,  # (N, C, H, W)
    table: WeightTable,
    grad_output: Maps,  # (K, C, BIN_ROWS, BIN_COLUMNS)
    partials_ptr: tl.tensor,  # (K, num_splits, 4): left, top, right, bottom
    num_splits: tl.tensor,  # programs per box
    BIN_ROWS: tl.constexpr,
    BIN_COLUMNS: tl.constexpr,
) -> None:
    """One program computes what a block of one box's bins and channels adds to that box's gradient."""
    pdl_wait()
    bins: tl.constexpr = BIN_ROWS * BIN_COLUMNS
    entries: tl.constexpr = BIN_ROWS + BIN_COLUMNS
    box, first_bin, channel = program_block(config, grad_output.images, bins)
    image = tl.load(table.supports.images + box)
    bin = first_bin + tl.arange(0, config.bins)[:, None, None]
    bin_row, bin_column = bin // BIN_COLUMNS, bin % BIN_COLUMNS
    top, bottom, row_weights_ptr = load_support(table, box, bin_row, bin < bins, entries)
    left, right, column_weights_ptr = load_support(table, box, BIN_ROWS + bin_column, bin < bins, entries)
    rows, columns = tl.max(bottom - top), tl.max(right - left)
    in_channels = channel < input.channels

    zeros = tl.zeros((config.bins, config.groups, config.lanes), partials_ptr.dtype.element_ty)
    dbin_dleft, dbin_dtop, dbin_dright, dbin_dbottom = zeros, zeros, zeros, zeros
    for row_step in range(rows):
        row = top + row_step
        row_weight, dweight_dtop, dweight_dbottom = _load_weight(table, row_weights_ptr + row, row < bottom)
        row_sum, drow_dleft, drow_dright = zeros, zeros, zeros
        for column_step in range(columns):
            column = left + column_step
            weight, dweight_dleft, dweight_dright = _load_weight(table, column_weights_ptr + column, column < right)
            mask = (row < bottom) & (column < right) & in_channels
            values = tl.load(element(input, image, channel, row, column), mask, 0).to(zeros.dtype)
            row_sum = tl.fma(weight, values, row_sum)
            drow_dleft = tl.fma(dweight_dleft, values, drow_dleft)
            drow_dright = tl.fma(dweight_dright, values, drow_dright)
        dbin_dleft = tl.fma(row_weight, drow_dleft, dbin_dleft)
        dbin_dright = tl.fma(row_weight, drow_dright, dbin_dright)
        dbin_dtop = tl.fma(dweight_dtop, row_sum, dbin_dtop)
        dbin_dbottom = tl.fma(dweight_dbottom, row_sum, dbin_dbottom)

    ptrs = element(grad_output, box, channel, bin_row, bin_column)
    grad = tl.load(ptrs, (top < bottom) & (left < right) & in_channels, 0).to(zeros.dtype)
    bin_blocks: tl.constexpr = (bins + config.bins - 1) // config.bins
    channel_block = tl.program_id(0) // bin_blocks // grad_output.images
    split = channel_block * bin_blocks + first_bin // config.bins
    partial_ptr = partials_ptr + (box.to(tl.int64) * num_splits + split) * 4
    tl.store(partial_ptr, tl.sum(grad * dbin_dleft))
    tl.store(partial_ptr + 1, tl.sum(grad * dbin_dtop))
    tl.store(partial_ptr + 2, tl.sum(grad * dbin_dright))
    tl.store(partial_ptr + 3, tl.sum(grad * dbin_dbottom))


@jit
def _load_weight(table: WeightTable, weight_ptr: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A weight, and its derivatives by the box's start and by its end along that axis."""
    dstart_ptr, dend_ptr = weight_ptr + table.plane_stride, weight_ptr + 2 * table.plane_stride
    return tl.load(weight_ptr, mask, 0), tl.load(dstart_ptr, mask, 0), tl.load(dend_ptr, mask, 0)


@jit
def reduce_grad_boxes_kernel(
    partials_ptr: tl.tensor,  # (K, num_splits, 4)
    num_splits: tl.tensor,
    grad_boxes_ptr: tl.tensor,  # (K, 5); column 0, the image index, gets zero
    BLOCK: tl.constexpr,
) -> None:
    """One program adds up one box's partial gradients, in a fixed order."""
    pdl_wait()
    box = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, 8)  # 5, rounded up to a power of two
    acc = tl.zeros((BLOCK, 8), grad_boxes_ptr.dtype.element_ty)
    for first_split in range(0, num_splits, BLOCK):
        split = first_split + tl.arange(0, BLOCK)[:, None]
        mask = (split < num_splits) & ((column >= 1) & (column < 5))[None, :]
        acc += tl.load(partials_ptr + (box * num_splits + split) * 4 + (column[None, :] - 1), mask, 0)
    tl.store(grad_boxes_ptr + box * 5 + column, tl.sum(acc, 0), column < 5)
