"""The forward pass and the offsets' gradient, which both gather cells for a run of items.

Items are numbered by box, class, row and column, as results are stored. A step loads a whole patch of cells for
each, because these kernels are short and would otherwise spend their time waiting for one load after another.
"""

from typing import Any

import triton.language as tl

from regionops.ops.common.cuda.arrays import Maps, as_maps, channels_first, element, for_gathering, is_channels_last
from regionops.ops.common.cuda.blocks import mark_broken
from regionops.ops.ps_roi_pool.cuda import blocks
from regionops.ops.ps_roi_pool.cuda.blocks import Share
from regionops.ops.ps_roi_pool.cuda.items import (
    Axis,
    Items,
    Offsets,
    as_items,
    as_offsets,
    count_classes,
    count_patches,
    count_steps,
    next_patch,
    offset_element,
    part_of,
    place_items,
    position_of,
    split_positions,
    weigh,
)
from regionops.ops.ps_roi_pool.shapes import AnyOptions, DeformOptions, Rule
from regionops.runtime.cuda.language import jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Recipe, as_constants
from regionops.runtime.spec import ceil_divide, next_power_of_two


class _Gathering:
    """The launch of a gathering kernel."""

    def __init__(
        self, kind: str, options: AnyOptions, recipe: Recipe, input: Buffer, offset: Buffer | None, pooled: Buffer
    ) -> None:
        self.options, self.recipe, self.offset = options, recipe, offset
        self.maps, self.pooled = channels_first(input, options.layout), channels_first(pooled, options.layout)
        count, outputs, bin_rows, bin_columns = self.pooled.shape
        classes = count_classes(options, offset)
        channels = outputs // classes
        # With several positions, a class's channels lie apart in either layout.
        are_adjacent = self.maps.shape[1] == outputs and channels >= 8
        if are_adjacent:
            (self.maps,) = for_gathering(recipe, [self.maps], self.pooled)
        share = blocks.SHARES[kind, "channels last" if are_adjacent and is_channels_last(self.maps) else "planar"]
        lanes = min(share.lanes, next_power_of_two(channels))
        groups = min(share.groups, next_power_of_two(channels) // lanes)
        self.share = share._replace(groups=groups, lanes=lanes, warps=max(share.warps * lanes // share.lanes, 1))
        self.item_count = count * classes * bin_rows * bin_columns
        self.channel_blocks = ceil_divide(channels, groups * lanes)

    def launch(self, kernel: Any, boxes: Buffer, *arguments: Any) -> None:
        self.recipe.launch(
            kernel,
            ceil_divide(self.item_count, self.share.items) * self.channel_blocks,
            num_warps=self.share.warps,
            max_registers=0 if self.maps.dtype == "float64" else self.share.registers,
        )(
            as_constants(self.share),
            as_constants(self.options.rule()),
            as_items(self.options, boxes, self.offset, self.maps),
            self.item_count,
            *split_positions(self.options.rule(), self.maps),
            as_maps(self.pooled),
            *arguments,
        )


def forward(options: AnyOptions, recipe: Recipe, input: Buffer, boxes: Buffer, pooled: Buffer) -> None:
    deformed_forward(options, recipe, input, boxes, None, pooled)


def deformed_forward(
    options: AnyOptions, recipe: Recipe, input: Buffer, boxes: Buffer, offset: Buffer | None, pooled: Buffer
) -> None:
    _Gathering("forward", options, recipe, input, offset, pooled).launch(average_items, boxes)


def offset_gradient(
    options: DeformOptions,
    recipe: Recipe,
    gradient: Buffer,
    input: Buffer,
    boxes: Buffer,
    offset: Buffer,
    result: Buffer,
) -> None:
    gathering = _Gathering("slopes", options, recipe, input, offset, gradient)
    shares = recipe.allocate((gathering.item_count, gathering.channel_blocks, 2), result.dtype)
    gathering.launch(weigh_item_slopes, boxes, shares, gathering.channel_blocks)
    count, shifts, part_rows, part_columns = channels_first(result, options.layout).shape
    parts = count * shifts // 2 * part_rows * part_columns
    recipe.launch(add_parts, ceil_divide(parts, blocks.PARTS_BLOCK))(
        *(shares, gathering.channel_blocks, as_offsets(options, result), shifts // 2, parts),
        BIN_ROWS=options.pooled_height,
        BIN_COLUMNS=options.pooled_width,
        BLOCK=blocks.PARTS_BLOCK,
    )


@jit
def average_items(
    share: Share, rule: Rule, items: Items, item_count: tl.tensor, maps: Maps, position_stride: tl.tensor, pooled: Maps
) -> None:
    pdl_wait()
    _, box, class_, row, column, channel, exists = _own_items(share, rule, items, item_count)
    image, down, across = place_items(rule, items, box, class_, row, column)
    corner = element(maps, image, channel, down.first, across.first) + position_of(rule, row, column) * position_stride
    total, _, _ = _gather(share, rule, maps, corner, exists, down, across)
    tl.store(element(pooled, box, channel, row, column), mark_broken(total, image), exists)


@jit
def weigh_item_slopes(
    share: Share,
    rule: Rule,
    items: Items,
    item_count: tl.tensor,
    maps: Maps,
    position_stride: tl.tensor,
    gradient: Maps,
    shares: tl.tensor,
    channel_blocks: tl.tensor,
) -> None:
    """One block of channels' share of the gradient for some items' shifts."""
    pdl_wait()
    item, box, class_, row, column, channel, exists = _own_items(share, rule, items, item_count)
    image, down, across = place_items(rule, items, box, class_, row, column)
    corner = element(maps, image, channel, down.first, across.first) + position_of(rule, row, column) * position_stride
    reads = exists & (down.first < down.stop) & (across.first < across.stop)
    upstream = tl.load(element(gradient, box, channel, row, column), reads, 0).to(down.share.dtype)
    _, by_y, by_x = _gather(share, rule, maps, corner, exists, down, across)
    block = tl.program_id(0) // _item_blocks(share, item_count)
    places = shares + (item.to(tl.int64) * channel_blocks + block) * 2
    tl.store(places, _sum_channels(upstream * by_x) * across.extent, item < item_count)
    tl.store(places + 1, _sum_channels(upstream * by_y) * down.extent, item < item_count)


@jit
def add_parts(
    shares: tl.tensor,
    channel_blocks: tl.tensor,
    result: Offsets,
    classes: tl.tensor,
    part_count: tl.tensor,
    BIN_ROWS: tl.constexpr,
    BIN_COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program adds up the shares of some parts, over their bins and over the blocks of channels."""
    pdl_wait()
    dtype: tl.constexpr = shares.dtype.element_ty
    part, axis = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None, None], tl.arange(0, 2)[None, None, :]
    line = part // result.part_columns
    owner, part_row, part_column = line // result.part_rows, line % result.part_rows, part % result.part_columns
    total = tl.zeros((BLOCK, 8, 2), dtype)
    # Rounding can hand a part the bin before or after those that exact arithmetic would.
    for row_step in range(-1, (result.part_rows + BIN_ROWS - 1) // result.part_rows + 1):
        row = tl.cdiv(part_row * BIN_ROWS, result.part_rows) + row_step
        in_rows = (part < part_count) & (row >= 0) & (part_of(row, BIN_ROWS, result.part_rows, dtype) == part_row)
        for column_step in range(-1, (result.part_columns + BIN_COLUMNS - 1) // result.part_columns + 1):
            column = tl.cdiv(part_column * BIN_COLUMNS, result.part_columns) + column_step
            in_columns = (column >= 0) & (part_of(column, BIN_COLUMNS, result.part_columns, dtype) == part_column)
            item = (owner.to(tl.int64) * BIN_ROWS + row) * BIN_COLUMNS + column
            for first_block in range(0, channel_blocks, 8):
                block = first_block + tl.arange(0, 8)[None, :, None]
                places = shares + (item * channel_blocks + block) * 2 + axis
                total += tl.load(places, in_rows & in_columns & (block < channel_blocks), 0)
    places = offset_element(result, owner // classes, owner % classes, part_row, part_column)
    total = tl.sum(total, 1, keep_dims=True) * result.trans_std
    tl.store(places + axis * result.channel_stride, total, part < part_count)


@jit
def _own_items(share: Share, rule: Rule, items: Items, item_count: tl.tensor) -> tl.tensor:
    """This program's items; their boxes, classes, rows, columns and output channels; and which of those exist.

    Channels change slowest, so that the programs running at one time read a slice of the maps that fits in L2.
    """
    item_blocks = _item_blocks(share, item_count)
    item = tl.program_id(0) % item_blocks * share.items + tl.arange(0, share.items)[:, None, None]
    group = tl.program_id(0) // item_blocks * share.groups + tl.arange(0, share.groups)[None, :, None]
    channel = group * share.lanes + tl.arange(0, share.lanes)[None, None, :]
    exists = (item < item_count) & (channel < items.class_channels)
    real = tl.minimum(item, item_count - 1)
    owner, line = real // (rule.bin_rows * rule.bin_columns), real // rule.bin_columns
    box, class_ = owner // items.classes, owner % items.classes
    row, column = line % rule.bin_rows, real % rule.bin_columns
    return item, box, class_, row, column, class_ * items.class_channels + channel, exists


@jit
def _gather(
    share: Share, rule: Rule, maps: Maps, corner: tl.tensor, exists: tl.tensor, down: Axis, across: Axis
) -> tl.tensor:
    """The items' values, and the slopes of those along y and along x. The compiler drops what a kernel ignores."""
    distances: tl.tuple = ()
    for distance in tl.static_range(share.patch):
        distances += (tl.full((), distance, tl.int32),)
    rows, columns = count_patches(rule, down, share.patch), count_patches(rule, across, share.patch)
    row_steps, column_steps = count_steps(rule, down, share.patch), count_steps(rule, across, share.patch)

    zeros = tl.zeros(corner.shape, down.share.dtype)
    total, by_y, by_x = zeros, zeros, zeros
    left = tl.zeros_like(across.first) - share.patch
    for patch_column in range(columns):
        left = next_patch(rule, across, patch_column, left, share.patch)
        column_weights, column_slopes = weigh(rule, across, across.first + left, distances, column_steps)
        # Each strip of columns has sums of its own: one running sum of a million cells would lose two digits.
        strip, strip_by_y, strip_by_x = zeros, zeros, zeros
        top = tl.zeros_like(down.first) - share.patch
        for patch_row in range(rows):
            top = next_patch(rule, down, patch_row, top, share.patch)
            row_weights, row_slopes = weigh(rule, down, down.first + top, distances, row_steps)
            for row in tl.static_range(share.patch):
                places = corner + ((top + row) * maps.row_stride + left * maps.column_stride)
                line, line_by_x = zeros, zeros
                for column in tl.static_range(share.patch):
                    mask = exists & (row_weights[row] != 0) & (column_weights[column] != 0)
                    values = tl.load(places + column * maps.column_stride, mask, 0).to(zeros.dtype)
                    line = tl.fma(column_weights[column], values, line)
                    line_by_x = tl.fma(column_slopes[column], values, line_by_x)
                strip = tl.fma(row_weights[row], line, strip)
                strip_by_y = tl.fma(row_slopes[row], line, strip_by_y)
                strip_by_x = tl.fma(row_weights[row], line_by_x, strip_by_x)
        total, by_y, by_x = total + strip, by_y + strip_by_y, by_x + strip_by_x
    return total, by_y, by_x


@jit
def _sum_channels(values: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(values, 1, keep_dims=True), 2, keep_dims=True)


@jit
def _item_blocks(share: Share, item_count: tl.tensor) -> tl.tensor:
    """`tl.cdiv` would overflow near the limit."""
    return (item_count - 1) // share.items + 1
