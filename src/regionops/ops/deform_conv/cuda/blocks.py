"""Cutting channels, taps and positions into the blocks that programs work on.

Channels can be gathered and multiplied together only if they share both their weight group and their offset group. So
they are first cut into *spans*, the longest equal ranges that do, and each span into *channel blocks* of `lanes`
channels. With one group of each kind, the span is all channels. Channel blocks are numbered through all spans.

A gathered block is `(positions, taps, lanes)`, and enters a matrix product as `(positions, taps * lanes)`. With one
tap it may be `(positions, folds, lanes / folds)` instead, which only changes how Triton deals it out to threads.

The forward pass and `grad_weight` number the taps of a weight group's channel blocks through, and take them in *steps*
of `taps`. A step runs on from one channel block into the next, so narrow spans fill a product as well as wide ones.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Concatenate, NamedTuple, ParamSpec

import triton.language as tl

from regionops.ops.common.maps import MAX_COUNT
from regionops.runtime.cuda.language import jit
from regionops.runtime.cuda.recipe import Buffer, Recipe, as_constants
from regionops.runtime.spec import ceil_divide, next_power_of_two

Arguments = ParamSpec("Arguments")

NUM_SMS = 132  # an H100's multiprocessors. Asking the device would make the order of sums depend on it
NARROW = 16  # spans of up to this many channels have blocks, and a way to `grad_input`, of their own
_MIN_DOT_SIDE = 16  # fills a tensor core's instruction
_MAX_TAPS = 16  # in a step
_MAX_MERGED_CHANNELS = 32
# Positions are numbered down strips of this many columns, so that a block is compact and its samples share pixels.
_STRIP_WIDTH = tl.constexpr(8)


class Grouping(NamedTuple):
    """A convolution's channels and taps. Kernels get them as constants.

    Narrow weight groups, such as a depthwise convolution's, are merged into one whose weights are block-diagonal.
    Tensor cores multiply the zeros in less time than a gather of single channels would take.
    """

    in_channels: int
    out_channels: int
    kernel_width: int
    taps: int
    merged: int  # how many of the caller's weight groups make one of the kernels'
    in_per_group: int  # the channels of one weight group, after merging
    out_per_group: int
    offset_channels: int  # the input channels of one offset group
    offset_groups: int
    span: int

    @classmethod
    def of(cls, input: Buffer, offset: Buffer, weight: Buffer) -> "Grouping":
        in_channels = input.shape[1]
        out_channels, unmerged, kernel_height, kernel_width = weight.shape
        taps = kernel_height * kernel_width
        offset_groups = offset.shape[1] // (2 * taps)
        offset_channels = in_channels // offset_groups
        # Merge only within an offset group, so that a NaN offset meets none of the zeros.
        max_merged = min(_MAX_MERGED_CHANNELS // unmerged, MAX_COUNT // math.prod(weight.shape))
        merged = max((n for n in range(2, max_merged + 1) if offset_channels % (n * unmerged) == 0), default=1)
        in_per_group = merged * unmerged
        out_per_group = out_channels * in_per_group // in_channels
        span = math.gcd(in_per_group, offset_channels)
        groups = merged, in_per_group, out_per_group, offset_channels, offset_groups
        return cls(in_channels, out_channels, kernel_width, taps, *groups, span)


class ConvBlocks(NamedTuple):
    """A program's block sizes and launch settings. Each kernel's `_choose_blocks` gives the fastest on an H100."""

    positions: int
    lanes: int  # input channels
    out_channels: int
    num_warps: int
    max_registers: int = 0  # for a thread. With 128, an H100 runs 16 warps on each multiprocessor; 0 sets no limit
    num_stages: int = 1  # each after the first copies the operand that is not gathered to shared memory a step earlier
    prefetch: bool = False  # spend registers on loading offsets early, or weights in the kernel for grad_input
    folds: int = 1  # a thread has a vector of lanes in each fold, so more folds leave it fewer positions to locate
    prefetch_corners: bool = False  # spend many more on the next step's pixels, which arrive during this step's product
    min_side: int = _MIN_DOT_SIDE  # with fewer lanes than this, a step takes several taps

    # These are for `fit` to set.
    taps: int = 1
    blocks_per_span: int = 1
    steps: int = 1  # in one weight group
    out_blocks: int = 1  # in one weight group

    def fit(self, grouping: Grouping) -> "ConvBlocks":
        """These blocks, cut down for few channels. Where spans are short, several taps fill a product's side."""
        lanes = min(self.lanes, next_power_of_two(grouping.span))
        blocks_per_span = ceil_divide(grouping.span, lanes)
        group_taps = grouping.in_per_group // grouping.span * blocks_per_span * grouping.taps
        taps = min(ceil_divide(self.min_side, lanes), next_power_of_two(group_taps), _MAX_TAPS)
        taps = max(taps, ceil_divide(_MIN_DOT_SIDE, lanes))
        out_channels = max(min(self.out_channels, next_power_of_two(grouping.out_per_group)), _MIN_DOT_SIDE)
        return self._replace(
            lanes=lanes,
            folds=max(self.folds * lanes // self.lanes, 1) if taps == 1 else 1,
            out_channels=out_channels,
            taps=taps,
            blocks_per_span=blocks_per_span,
            steps=ceil_divide(group_taps, taps),
            out_blocks=ceil_divide(grouping.out_per_group, out_channels),
        )

    def channel_blocks(self, grouping: Grouping, channels: int) -> int:
        return channels // grouping.span * self.blocks_per_span

    def per_image(self, output: Buffer) -> int:
        """The number of blocks of positions in one image."""
        _, _, rows, columns = output.shape
        block_rows = self.positions // _STRIP_WIDTH.value
        return ceil_divide(ceil_divide(columns, _STRIP_WIDTH.value) * max(rows, block_rows), block_rows)

    def launch(
        self,
        recipe: Recipe,
        kernel: Callable[Concatenate["ConvBlocks", Grouping, Arguments], None],
        programs: int,
        grouping: Grouping,
    ) -> Callable[Arguments, None]:
        """`recipe.launch` with these settings. The kernel's first two arguments are already bound."""
        run = recipe.launch(kernel, programs, self.num_warps, enable_fp_fusion=True, max_registers=self.max_registers)
        return partial(run, as_constants(self), as_constants(grouping))


@jit
def block_positions(blocks: ConvBlocks, block: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """The row and column of each position in a block of an image, and whether there is such a position."""
    block_rows: tl.constexpr = blocks.positions // _STRIP_WIDTH
    # A strip is at least a block long, so a block wraps into the next strip once at most, and divides only scalars.
    strip_rows = tl.maximum(rows, block_rows)
    index = tl.arange(0, blocks.positions)
    row = block * block_rows % strip_rows + index // _STRIP_WIDTH
    column = block * block_rows // strip_rows * _STRIP_WIDTH + index % _STRIP_WIDTH
    in_strip = row < strip_rows
    row = tl.where(in_strip, row, row - strip_rows)
    column = tl.where(in_strip, column, column + _STRIP_WIDTH)
    return row, column, (row < rows) & (column < columns)


@jit
def folded_lanes(blocks: ConvBlocks) -> tl.tensor:
    """`arange(lanes)`, as `(1, folds, lanes / folds)`."""
    width: tl.constexpr = blocks.lanes // blocks.folds
    return tl.arange(0, blocks.folds)[None, :, None] * width + tl.arange(0, width)[None, None, :]


@jit
def block_channels(blocks: ConvBlocks, grouping: Grouping, channel_block: tl.tensor, lane: tl.tensor) -> tl.tuple:
    """A channel block's weight group and offset group, each lane's input channel, and whether it has one."""
    span_start = channel_block // blocks.blocks_per_span * grouping.span
    within = channel_block % blocks.blocks_per_span * blocks.lanes + lane
    exists = lane >= 0 if grouping.span % blocks.lanes == 0 else within < grouping.span  # the first is always true
    return span_start // grouping.in_per_group, span_start // grouping.offset_channels, span_start + within, exists


@jit
def span_lanes(blocks: ConvBlocks, grouping: Grouping, channel_block: tl.tensor) -> tl.tuple:
    """What a gather reads of a channel block: its span, each lane's channel in the span, and whether it has one."""
    _, _, channel, exists = block_channels(
        blocks, grouping, channel_block % blocks.blocks_per_span, folded_lanes(blocks)
    )
    return channel_block // blocks.blocks_per_span, channel, exists


@jit
def step_taps(blocks: ConvBlocks, grouping: Grouping, group: tl.tensor, step: tl.tensor, index: tl.tensor) -> tl.tuple:
    """The channel block and the tap at each `index` of a weight group's step, and whether they exist."""
    channel_blocks: tl.constexpr = grouping.in_per_group // grouping.span * blocks.blocks_per_span
    number = step * blocks.taps + index if blocks.taps > 1 else step
    exists = (
        index >= 0 if channel_blocks * grouping.taps % blocks.taps == 0 else number < channel_blocks * grouping.taps
    )
    return group * channel_blocks + number // grouping.taps, number % grouping.taps, exists


@jit
def step_rows(blocks: ConvBlocks, grouping: Grouping, group: tl.tensor, step: tl.tensor) -> tl.tuple:
    """For a step's `(taps * lanes, 1)` rows of the weight: the input channel, the tap, and whether both exist."""
    row = tl.arange(0, blocks.taps * blocks.lanes)[:, None]
    channel_block, tap, has_tap = step_taps(blocks, grouping, group, step, row // blocks.lanes)
    _, _, channel, has_channel = block_channels(blocks, grouping, channel_block, row % blocks.lanes)
    return channel, tap, has_tap & has_channel


@jit
def zero_accumulator(data_ptr: tl.tensor, rows: tl.constexpr, columns: tl.constexpr) -> tl.tensor:
    """It is float64 for float64 data, and otherwise float32."""
    return tl.zeros((rows, columns), tl.float64 if data_ptr.dtype.element_ty == tl.float64 else tl.float32)
