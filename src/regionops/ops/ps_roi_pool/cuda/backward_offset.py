"""The backward pass to the offsets of deformable pooling.

The first kernel pools each item with the derivatives of its weights, multiplies by `grad_output`, and sums over a
block of channels. The bins of one *part* share an offset, so the second adds up those bins and all blocks of channels.
"""

import triton.language as tl

from regionops.ops.common.cuda.arrays import Maps, channels_first, element
from regionops.ops.ps_roi_pool.cuda import item_blocks
from regionops.ops.ps_roi_pool.cuda.item_blocks import ItemBlockConfig, ItemGrid
from regionops.ops.ps_roi_pool.cuda.items import (
    ItemArgs,
    Offsets,
    as_offsets,
    locate_items,
    offset_element,
    part_of,
    position_of,
)
from regionops.ops.ps_roi_pool.shapes import GradOffset, OffsetBackwardInputs, OffsetOptions, Rule
from regionops.runtime.cuda.language import jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Recipe, as_constants
from regionops.runtime.spec import ceil_divide

_CHANNELS_LAST_CONFIG = ItemBlockConfig(items=8, groups=2, lanes=32, patch=2, num_warps=2, max_registers=128)
_BLOCK_PARTS = tl.constexpr(32)


def backward_offset(
    options: OffsetOptions, recipe: Recipe, x: OffsetBackwardInputs[Buffer], out: GradOffset[Buffer]
) -> None:
    grid = ItemGrid(options, recipe, _CHANNELS_LAST_CONFIG, x, x.grad_output)
    partials = recipe.allocate((grid.num_items, grid.channel_blocks, 2), out.grad_offset.dtype)
    grid.launch(ps_roi_pool_grad_offset_kernel, partials, grid.channel_blocks)
    num_boxes, channels, part_rows, part_columns = channels_first(out.grad_offset, options.layout).shape
    classes, grad_offset = channels // 2, as_offsets(options, out.grad_offset)
    num_parts = num_boxes * classes * part_rows * part_columns
    recipe.launch(ps_roi_pool_reduce_grad_offset_kernel, ceil_divide(num_parts, _BLOCK_PARTS.value))(
        partials, grid.channel_blocks, grad_offset, classes, num_parts, as_constants(options.rule())
    )


@jit
def ps_roi_pool_grad_offset_kernel(
    config: ItemBlockConfig,
    rule: Rule,
    items: ItemArgs,
    num_items: tl.tensor,
    input: Maps,  # (N, C, H, W): the channels of position 0
    position_stride: tl.tensor,
    grad_output: Maps,  # (K, C, bin rows, bin columns)
    partials_ptr: tl.tensor,  # (num_items, channel_blocks, 2): x, then y
    channel_blocks: tl.tensor,
) -> None:
    """One program computes what a block of channels adds to the gradient of the shifts of a block of items."""
    pdl_wait()
    item, box, class_, row, column, channel, exists = item_blocks.program_items(config, rule, items, num_items)
    image, y, x = locate_items(rule, items, box, class_, row, column)
    corner_ptr = element(input, image, channel, y.first, x.first) + position_of(rule, row, column) * position_stride
    has_pixels = exists & (y.first < y.stop) & (x.first < x.stop)
    grad = tl.load(element(grad_output, box, channel, row, column), has_pixels, 0).to(y.inv_count.dtype)
    _, dvalue_dy, dvalue_dx = item_blocks.pool_items(config, rule, input, corner_ptr, exists, y, x)
    channel_block = tl.program_id(0) // item_blocks.count_item_blocks(config, num_items)
    ptrs = partials_ptr + (item.to(tl.int64) * channel_blocks + channel_block) * 2
    tl.store(ptrs, _sum_channels(grad * dvalue_dx) * x.extent, item < num_items)
    tl.store(ptrs + 1, _sum_channels(grad * dvalue_dy) * y.extent, item < num_items)


@jit
def _sum_channels(values: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(values, 1, keep_dims=True), 2, keep_dims=True)


@jit
def ps_roi_pool_reduce_grad_offset_kernel(
    partials_ptr: tl.tensor,  # (K, classes, bin rows, bin columns, channel_blocks, 2)
    channel_blocks: tl.tensor,
    grad_offset: Offsets,  # (K, 2 * classes, part rows, part columns)
    classes: tl.tensor,
    num_parts: tl.tensor,  # in all boxes and classes
    rule: Rule,
) -> None:
    """One program computes the gradient for a block of parts, adding their partial sums in a fixed order."""
    pdl_wait()
    dtype: tl.constexpr = partials_ptr.dtype.element_ty
    part_rows, part_columns = grad_offset.part_rows, grad_offset.part_columns
    part = tl.program_id(0) * _BLOCK_PARTS + tl.arange(0, _BLOCK_PARTS)[:, None, None]
    axis = tl.arange(0, 2)[None, None, :]
    line = part // part_columns
    box_class, part_row, part_column = line // part_rows, line % part_rows, part % part_columns
    acc = tl.zeros((_BLOCK_PARTS, 8, 2), dtype)
    # Look one bin further each way, since `part_of` rounds, and can give a part a bin that exact arithmetic would not.
    for row_step in range(-1, (part_rows + rule.bin_rows - 1) // part_rows + 1):
        row = tl.cdiv(part_row * rule.bin_rows, part_rows) + row_step
        in_rows = (part < num_parts) & (row >= 0) & (part_of(rule, row, rule.bin_rows, part_rows, dtype) == part_row)
        for column_step in range(-1, (part_columns + rule.bin_columns - 1) // part_columns + 1):
            column = tl.cdiv(part_column * rule.bin_columns, part_columns) + column_step
            in_columns = (column >= 0) & (part_of(rule, column, rule.bin_columns, part_columns, dtype) == part_column)
            item = (box_class.to(tl.int64) * rule.bin_rows + row) * rule.bin_columns + column
            for first_block in range(0, channel_blocks, 8):
                block = first_block + tl.arange(0, 8)[None, :, None]
                ptrs = partials_ptr + (item * channel_blocks + block) * 2 + axis
                acc += tl.load(ptrs, in_rows & in_columns & (block < channel_blocks), 0)
    x_ptrs = offset_element(grad_offset, box_class // classes, box_class % classes, part_row, part_column)
    total = tl.sum(acc, 1, keep_dims=True) * grad_offset.trans_std
    tl.store(x_ptrs + axis * grad_offset.channel_stride, total, part < num_parts)
