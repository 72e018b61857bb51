"""Cutting channels, taps and positions into the blocks that programs work on.

A *run* is the longest range of channels that always lies in one weight group and one offset group, and a *slice* is
a block's worth of a run. Gathered tiles are `(positions, taps, lanes)`, where the lanes are one slice's channels.
"""

import math
from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.regions.arguments import MAX_COUNT
from regionops.runtime.cuda.language import jit
from regionops.runtime.cuda.recipe import Buffer, Recipe, as_constants
from regionops.runtime.spec import ceil_divide, next_power_of_two

SMALLEST_PRODUCT = 16  # of the sides that `tl.dot` takes
_WIDEST_MERGE = 32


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
    run: int

    @classmethod
    def of(cls, input: Buffer, offset: Buffer, weight: Buffer) -> "Grouping":
        channels, (outputs, group_channels, kernel_height, kernel_width) = input.shape[1], weight.shape
        taps, groups = kernel_height * kernel_width, channels // group_channels
        offset_channels = channels // (offset.shape[1] // (2 * taps))
        most = min(_WIDEST_MERGE // group_channels, MAX_COUNT // math.prod(weight.shape))
        # Within one offset group, so that a NaN offset meets none of the zeros.
        merged = max((n for n in range(2, most + 1) if offset_channels % (n * group_channels) == 0), default=1)
        group_channels, group_outputs = merged * group_channels, merged * outputs // groups
        run = math.gcd(group_channels, offset_channels)
        return cls(channels, outputs, kernel_width, taps, merged, group_channels, group_outputs, offset_channels, run)


class Blocks(NamedTuple):
    """What a program takes in one step."""

    positions: int
    lanes: int
    outputs: int
    warps: int
    strip: int = 8
    """Positions are numbered down strips of this many columns, so that a block's samples share their cells."""
    taps: int = 1
    run_slices: int = 1
    tap_blocks: int = 1
    output_blocks: int = 1
    """In one weight group."""
    mode: int = 0
    registers: int = 0
    stages: int = 1
    unroll: int = 1

    def fit(self, grouping: Grouping) -> "Blocks":
        """These blocks, cut down for few channels. Where runs are short, several taps fill a product's side."""
        lanes = min(self.lanes, next_power_of_two(grouping.run))
        taps = max(self.taps, ceil_divide(SMALLEST_PRODUCT, lanes))
        outputs = max(min(self.outputs, next_power_of_two(grouping.group_outputs)), SMALLEST_PRODUCT)
        return self._replace(
            lanes=lanes,
            outputs=outputs,
            taps=taps,
            run_slices=ceil_divide(grouping.run, lanes),
            tap_blocks=ceil_divide(grouping.taps, taps),
            output_blocks=ceil_divide(grouping.group_outputs, outputs),
        )

    def slices(self, grouping: Grouping, channels: int) -> int:
        return channels // grouping.run * self.run_slices

    def per_image(self, output: Buffer) -> int:
        """The blocks of positions in one image."""
        _, _, rows, columns = output.shape
        lines = self.positions // self.strip
        return ceil_divide(ceil_divide(columns, self.strip) * max(rows, lines), lines)

    def launch(
        self, recipe: Recipe, kernel: Any, programs: int, grouping: Grouping, *arguments: Any, **constants: Any
    ) -> None:
        """Run `kernel(blocks, grouping, *arguments)`."""
        arguments = as_constants(self), as_constants(grouping), *arguments
        recipe.launch(kernel, programs, *arguments, warps=self.warps, fused=True, registers=self.registers, **constants)


@jit
def block_positions(blocks: Blocks, block: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """The row and column of each position in a block of an image, and whether there is such a position."""
    lines: tl.constexpr = blocks.positions // blocks.strip
    # Strips are at least a block long, so a block runs over into the next once at most, and divides only scalars.
    length, number = tl.maximum(rows, lines), tl.arange(0, blocks.positions)
    row = block * lines % length + number // blocks.strip
    column = block * lines // length * blocks.strip + number % blocks.strip
    row, column = tl.where(row < length, row, row - length), tl.where(row < length, column, column + blocks.strip)
    return row, column, (row < rows) & (column < columns)


@jit
def slice_channels(blocks: Blocks, grouping: Grouping, slice: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """A slice's weight group and offset group, and for some lanes their channels and whether they have one."""
    run_start, within = slice // blocks.run_slices * grouping.run, slice % blocks.run_slices * blocks.lanes + lane
    exists = lane >= 0 if grouping.run % blocks.lanes == 0 else within < grouping.run
    return run_start // grouping.group_channels, run_start // grouping.offset_channels, run_start + within, exists


@jit
def multiply_add(left: tl.tensor, right: tl.tensor, total: tl.tensor, mode: tl.constexpr = 0) -> tl.tensor:
    """On tensor cores. Three products of split operands give float32 its full accuracy."""
    if total.dtype == tl.float64:
        total = tl.dot(left, right, total, input_precision="ieee", out_dtype=tl.float64)
    elif mode & 48:
        left_rest = left - (left.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)
        right_rest = right - (right.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)
        if mode & 16:
            total += tl.dot(left, right, tl.dot(left, right_rest, tl.dot(left_rest, right)))
        else:
            total = tl.dot(left, right, tl.dot(left, right_rest, tl.dot(left_rest, right, total)))
    elif mode & 8:
        total = tl.dot(left, right, total, input_precision="bf16x6")
    else:
        total = tl.dot(left, right, total, input_precision="tf32x3")
    return total


@jit
def zeros_for(data: tl.tensor, rows: tl.constexpr, columns: tl.constexpr) -> tl.tensor:
    """A matrix of sums of the elements that `data` points at."""
    return tl.zeros((rows, columns), tl.float64 if data.dtype.element_ty == tl.float64 else tl.float32)
