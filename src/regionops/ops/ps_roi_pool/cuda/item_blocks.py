"""Pooling a block of items, for the forward pass and the offsets' gradient.

Items are numbered by box, class, row and column, as the output is stored. A step loads a square *patch* of pixels for
each, because these kernels are short and would otherwise spend their time waiting for one load after another.
"""

from collections.abc import Callable
from typing import Concatenate, NamedTuple, ParamSpec

import triton.language as tl

from regionops.ops.common.cuda.arrays import Maps, as_maps, channels_first, is_channels_last, maybe_channels_last
from regionops.ops.ps_roi_pool.cuda.items import ALIGNED, ItemArgs, ItemAxis, as_items, count_classes, split_positions
from regionops.ops.ps_roi_pool.cuda.weights import axis_weights, count_patches, max_samples, next_patch
from regionops.ops.ps_roi_pool.shapes import AnyOptions, DeformInputs, Inputs, OffsetBackwardInputs, Rule
from regionops.runtime.cuda.language import jit
from regionops.runtime.cuda.recipe import Buffer, Recipe, as_constants
from regionops.runtime.spec import ceil_divide, next_power_of_two

P = ParamSpec("P")
_Inputs = Inputs[Buffer] | DeformInputs[Buffer] | OffsetBackwardInputs[Buffer]


class ItemBlockConfig(NamedTuple):
    """One program's `(items, groups, lanes)` block, in powers of two. Its block of channels is `groups * lanes`.

    Threads are laid out over items and lanes. Each should get one item, whose geometry then serves all its channels.
    """

    items: int
    groups: int
    lanes: int
    patch: int  # the side of a patch. Any size from 2 on will do
    num_warps: int
    max_registers: int = 0  # per thread, or 0 to leave that to the compiler


_STRIDED_CONFIG = ItemBlockConfig(items=64, groups=4, lanes=1, patch=4, num_warps=2)


class ItemGrid:
    """One program for each block of items and block of channels. `config` is for channels that are adjacent."""

    def __init__(
        self, options: AnyOptions, recipe: Recipe, config: ItemBlockConfig, x: _Inputs, pooled: Buffer
    ) -> None:
        input, pooled = channels_first(x.input, options.layout), channels_first(pooled, options.layout)
        num_boxes, output_channels, bin_rows, bin_columns = pooled.shape
        classes = count_classes(options, x.offset)
        channels = output_channels // classes
        # With several positions, a class's channels lie apart in either layout.
        can_be_adjacent = input.shape[1] == output_channels and channels >= 8
        if can_be_adjacent:
            (input,) = maybe_channels_last(recipe, [input], pooled)
        if not (can_be_adjacent and is_channels_last(input)):
            config = _STRIDED_CONFIG
        lanes = min(config.lanes, next_power_of_two(channels))
        groups = min(config.groups, next_power_of_two(channels) // lanes)
        num_warps = max(config.num_warps * lanes // config.lanes, 1)
        self._config = config._replace(groups=groups, lanes=lanes, num_warps=num_warps)
        self._recipe, self._rule, self._input, self._pooled = recipe, options.rule(), input, pooled
        self._items = as_items(options, x.boxes, x.offset, input)
        self.num_items = num_boxes * classes * bin_rows * bin_columns
        self.channel_blocks = ceil_divide(channels, groups * lanes)

    def launch(
        self,
        kernel: Callable[Concatenate[ItemBlockConfig, Rule, ItemArgs, tl.tensor, Maps, tl.tensor, Maps, P], None],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> None:
        """Run `kernel(config, rule, items, num_items, input, position_stride, pooled, ...)`."""
        config, rule = as_constants(self._config), as_constants(self._rule)
        input, position_stride = split_positions(self._rule, self._input)
        programs = ceil_divide(self.num_items, self._config.items) * self.channel_blocks
        max_registers = 0 if self._input.dtype == "float64" else self._config.max_registers
        self._recipe.launch(kernel, programs, num_warps=self._config.num_warps, max_registers=max_registers)(
            config, rule, self._items, self.num_items, input, position_stride, as_maps(self._pooled), *args, **kwargs
        )


@jit
def count_item_blocks(config: ItemBlockConfig, num_items: tl.tensor) -> tl.tensor:
    return (num_items - 1) // config.items + 1  # `tl.cdiv` could overflow int32


@jit
def program_items(config: ItemBlockConfig, rule: Rule, items: ItemArgs, num_items: tl.tensor) -> tl.tensor:
    """This program's items; their boxes, classes, rows, columns and output channels; and which of those exist.

    Channels change slowest, so that the programs running at one time read a part of the feature map that fits in L2.
    """
    item_blocks = count_item_blocks(config, num_items)
    item = tl.program_id(0) % item_blocks * config.items + tl.arange(0, config.items)[:, None, None]
    group = tl.program_id(0) // item_blocks * config.groups + tl.arange(0, config.groups)[None, :, None]
    channel = group * config.lanes + tl.arange(0, config.lanes)[None, None, :]
    exists = (item < num_items) & (channel < items.class_channels)
    clamped = tl.minimum(item, num_items - 1)
    box_class, line = clamped // (rule.bin_rows * rule.bin_columns), clamped // rule.bin_columns
    box, class_ = box_class // items.classes, box_class % items.classes
    row, column = line % rule.bin_rows, clamped % rule.bin_columns
    return item, box, class_, row, column, class_ * items.class_channels + channel, exists


@jit
def pool_items(
    config: ItemBlockConfig, rule: Rule, input: Maps, corner_ptr: tl.tensor, exists: tl.tensor, y: ItemAxis, x: ItemAxis
) -> tl.tensor:
    """The items' values, and their derivatives by a shift in y and in x. The compiler drops what a kernel ignores."""
    distances: tl.tuple = ()
    for distance in tl.static_range(config.patch):
        distances += (tl.full((), distance, tl.int32),)
    patch_rows, patch_columns = count_patches(rule, y, config.patch), count_patches(rule, x, config.patch)
    y_samples, x_samples = max_samples(rule, y, config.patch), max_samples(rule, x, config.patch)

    zeros = tl.zeros(corner_ptr.shape, y.inv_count.dtype)
    value, dvalue_dy, dvalue_dx = zeros, zeros, zeros
    left = tl.zeros_like(x.first) - config.patch
    for patch_column in range(patch_columns):
        left = next_patch(rule, x, patch_column, left, config.patch)
        column_weights, dweight_dx = axis_weights(rule, x, x.first + left, distances, x_samples)
        # Each strip of columns has sums of its own: one running sum of a million pixels would lose two digits.
        strip, dstrip_dy, dstrip_dx = zeros, zeros, zeros
        top = tl.zeros_like(y.first) - config.patch
        for patch_row in range(patch_rows):
            top = next_patch(rule, y, patch_row, top, config.patch)
            row_weights, dweight_dy = axis_weights(rule, y, y.first + top, distances, y_samples)
            for row in tl.static_range(config.patch):
                row_ptr = corner_ptr + ((top + row) * input.row_stride + left * input.column_stride)
                row_sum, drow_dx = zeros, zeros
                for column in tl.static_range(config.patch):
                    mask = exists & _is_read(rule, row_weights[row], dweight_dy[row])
                    mask &= _is_read(rule, column_weights[column], dweight_dx[column])
                    pixels = tl.load(row_ptr + column * input.column_stride, mask, 0).to(zeros.dtype)
                    row_sum = tl.fma(column_weights[column], pixels, row_sum)
                    drow_dx = tl.fma(dweight_dx[column], pixels, drow_dx)
                strip = tl.fma(row_weights[row], row_sum, strip)
                dstrip_dy = tl.fma(dweight_dy[row], row_sum, dstrip_dy)
                dstrip_dx = tl.fma(row_weights[row], drow_dx, dstrip_dx)
        value, dvalue_dy, dvalue_dx = value + strip, dvalue_dy + dstrip_dy, dvalue_dx + dstrip_dx
    return value, dvalue_dy, dvalue_dx


@jit
def _is_read(rule: Rule, weight: tl.tensor, derivative: tl.tensor) -> tl.tensor:
    """Only shifted aligned samples can give a pixel a derivative and no weight."""
    return (weight != 0) | (derivative != 0) if rule.kind == ALIGNED and rule.has_offset else weight != 0
