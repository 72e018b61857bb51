"""Cutting channels, taps and positions into the blocks that programs work on.

A *span* is the longest range of channels that always lies in one weight group and one offset group, and a *slice* is
a block's worth of a span. Gathered tiles are `(positions, taps, lanes)`, where the lanes are one slice's channels.
A tile of one tap may have its lanes folded instead, as `(positions, folds, lanes / folds)`.
"""

import math
from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.common.maps import MAX_COUNT
from regionops.runtime.cuda.language import jit
from regionops.runtime.cuda.recipe import Buffer, Recipe, as_constants
from regionops.runtime.spec import ceil_divide, next_power_of_two

PROCESSORS = 132  # an H100's multiprocessors. Asking the device would make the order of sums depend on it
_SMALLEST_PRODUCT = 16  # of the sides that fill a tensor core's instruction
_WIDEST_MERGE = 32
# Positions are numbered down strips of this many columns, so that a block's samples share their cells.
_STRIP = tl.constexpr(8)


class Grouping(NamedTuple):
    """A convolution's channels and taps.

    Narrow weight groups, such as a depthwise convolution's, are merged into one whose weights are block-diagonal.
    Tensor cores multiply the zeros in less time than a gather of single channels would take.
    """

    channels: int
    outputs: int
    kernel_width: int
    taps: int
    merged: int
    """How many of the caller's weight groups make one of ours."""
    group_channels: int
    group_outputs: int
    offset_channels: int
    """The channels of one offset group."""
    offset_groups: int
    span: int

    @classmethod
    def of(cls, input: Buffer, offset: Buffer, weight: Buffer) -> "Grouping":
        channels, (outputs, group_channels, kernel_height, kernel_width) = input.shape[1], weight.shape
        taps, groups = kernel_height * kernel_width, channels // group_channels
        offset_groups = offset.shape[1] // (2 * taps)
        offset_channels = channels // offset_groups
        most = min(_WIDEST_MERGE // group_channels, MAX_COUNT // math.prod(weight.shape))
        # Within one offset group, so that a NaN offset meets none of the zeros.
        merged = max((n for n in range(2, most + 1) if offset_channels % (n * group_channels) == 0), default=1)
        group_channels, group_outputs = merged * group_channels, merged * outputs // groups
        span = math.gcd(group_channels, offset_channels)
        groups_of_both = merged, group_channels, group_outputs, offset_channels, offset_groups
        return cls(channels, outputs, kernel_width, taps, *groups_of_both, span)


class Blocks(NamedTuple):
    """What a program takes in one step. Each kernel has a function that gives its fastest on an H100."""

    positions: int
    lanes: int
    outputs: int
    warps: int
    registers: int = 0
    """The most for a thread. With 128, an H100 runs 16 warps on each multiprocessor; 0 sets no limit."""
    stages: int = 1
    """Each after the first copies the operand that is not gathered to shared memory a step further ahead."""
    looks_ahead: bool = False
    """Whether to spend registers on loading early."""
    folds: int = 1
    """A thread has a vector of lanes in each fold. More folds leave it fewer positions to locate."""
    fetches_ahead: bool = False
    """Whether to spend many more on the next step's cells, which then arrive during this step's product."""

    # These are for `fit` to set.
    taps: int = 1
    span_slices: int = 1
    tap_blocks: int = 1
    output_blocks: int = 1
    """In one weight group."""

    def fit(self, grouping: Grouping) -> "Blocks":
        """These blocks, cut down for few channels. Where spans are short, several taps fill a product's side."""
        lanes = min(self.lanes, next_power_of_two(grouping.span))
        taps = ceil_divide(_SMALLEST_PRODUCT, lanes)
        outputs = max(min(self.outputs, next_power_of_two(grouping.group_outputs)), _SMALLEST_PRODUCT)
        return self._replace(
            lanes=lanes,
            folds=max(self.folds * lanes // self.lanes, 1) if taps == 1 else 1,
            outputs=outputs,
            taps=taps,
            span_slices=ceil_divide(grouping.span, lanes),
            tap_blocks=ceil_divide(grouping.taps, taps),
            output_blocks=ceil_divide(grouping.group_outputs, outputs),
        )

    def slices(self, grouping: Grouping, channels: int) -> int:
        return channels // grouping.span * self.span_slices

    def steps(self, grouping: Grouping) -> int:
        """Through one weight group's channels and taps."""
        return self.slices(grouping, grouping.group_channels) * self.tap_blocks

    def per_image(self, output: Buffer) -> int:
        """The blocks of positions in one image."""
        _, _, rows, columns = output.shape
        lines = self.positions // _STRIP.value
        return ceil_divide(ceil_divide(columns, _STRIP.value) * max(rows, lines), lines)

    def launch(
        self, recipe: Recipe, kernel: Any, programs: int, grouping: Grouping, *arguments: Any, **constants: Any
    ) -> None:
        """Run `kernel(blocks, grouping, *arguments)`."""
        arguments = as_constants(self), as_constants(grouping), *arguments
        recipe.launch(kernel, programs, num_warps=self.warps, enable_fp_fusion=True, max_registers=self.registers)(
            *arguments, **constants
        )


@jit
def block_positions(blocks: Blocks, block: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """The row and column of each position in a block of an image, and whether there is such a position."""
    lines: tl.constexpr = blocks.positions // _STRIP
    # Strips are at least a block long, so a block runs over into the next once at most, and divides only scalars.
    length, number = tl.maximum(rows, lines), tl.arange(0, blocks.positions)
    row = block * lines % length + number // _STRIP
    column = block * lines // length * _STRIP + number % _STRIP
    row, column = tl.where(row < length, row, row - length), tl.where(row < length, column, column + _STRIP)
    return row, column, (row < rows) & (column < columns)


@jit
def folded_lanes(blocks: Blocks) -> tl.tensor:
    """As `(1, folds, lanes / folds)`."""
    width: tl.constexpr = blocks.lanes // blocks.folds
    return tl.arange(0, blocks.folds)[None, :, None] * width + tl.arange(0, width)[None, None, :]


@jit
def slice_channels(blocks: Blocks, grouping: Grouping, slice: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """A slice's weight group and offset group, and for some lanes their channels and whether they have one."""
    span_start, within = slice // blocks.span_slices * grouping.span, slice % blocks.span_slices * blocks.lanes + lane
    exists = lane >= 0 if grouping.span % blocks.lanes == 0 else within < grouping.span
    return span_start // grouping.group_channels, span_start // grouping.offset_channels, span_start + within, exists


@jit
def product_depth(
    blocks: Blocks, grouping: Grouping, slice: tl.tensor, first_tap: tl.tensor, depth: tl.tensor
) -> tl.tensor:
    """Along a product's side of `taps * lanes`: the channel, the tap, and whether both exist."""
    _, _, channel, exists = slice_channels(blocks, grouping, slice, depth % blocks.lanes)
    tap = first_tap + depth // blocks.lanes
    if grouping.taps % blocks.taps:
        exists &= tap < grouping.taps
    return channel, tap, exists


@jit
def zeros_for(data: tl.tensor, rows: tl.constexpr, columns: tl.constexpr) -> tl.tensor:
    """A matrix of sums of the elements that `data` points at."""
    return tl.zeros((rows, columns), tl.float64 if data.dtype.element_ty == tl.float64 else tl.float32)
