"""Dividing a pooled array among programs, for kernels that read the feature map bin by bin.

One program takes a block of bins and a block of channels of one box, as a `(bins, groups, lanes)` tensor. Threads
are laid out over bins and lanes, so each holds all groups of one bin, and computes that bin's geometry only once.
"""

import math
from collections.abc import Callable
from typing import Concatenate, NamedTuple, ParamSpec

import triton.language as tl

from regionops.ops.common.cuda.arrays import Maps, element, is_channels_last
from regionops.runtime.cuda.language import jit
from regionops.runtime.cuda.recipe import Buffer, Recipe, as_constants
from regionops.runtime.spec import ITEM_SIZES, ceil_divide, next_power_of_two

P = ParamSpec("P")

# With fewer outputs than this, about the threads that an H100 holds, give each thread one output.
# H100, roi_pool, 10 boxes with bins of 700 pixels: 80 µs rather than 600.
_FEW_OUTPUTS = 2**18


class BlockConfig(NamedTuple):
    """One program's block sizes. Its block of channels is `groups * lanes`."""

    bins: int
    groups: int
    lanes: int
    num_warps: int
    unroll: int = 1  # pixels of a bin whose loads are issued together
    max_registers: int = 0  # per thread. With 0, no limit, the compiler saves a few by loading pixel after pixel

    def launch(
        self,
        recipe: Recipe,
        pooled: Buffer,
        kernel: Callable[Concatenate["BlockConfig", P], None],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> None:
        """Run `kernel(config, ...)` with one program for each block of `pooled`."""
        programs = pooled.shape[0] * self.programs_per_box(pooled)
        launch = recipe.launch(kernel, programs, num_warps=self.num_warps, max_registers=self.max_registers)
        launch(as_constants(self), *args, **kwargs)

    def shrink_to(self, pooled: Buffer) -> "BlockConfig":
        _, channels, bin_rows, bin_columns = pooled.shape
        bins = min(self.bins, next_power_of_two(bin_rows * bin_columns))
        lanes = min(self.lanes, next_power_of_two(channels))
        groups = min(self.groups, next_power_of_two(channels) // lanes)
        num_warps = min(self.num_warps, ceil_divide(bins * lanes, 32))
        return self._replace(bins=bins, groups=groups, lanes=lanes, num_warps=num_warps)

    def programs_per_box(self, pooled: Buffer) -> int:
        _, channels, bin_rows, bin_columns = pooled.shape
        return ceil_divide(bin_rows * bin_columns, self.bins) * ceil_divide(channels, self.groups * self.lanes)


class ConfigsByLayout(NamedTuple):
    """A kernel's fastest block sizes on an H100, by how the feature map is stored."""

    channels_first: BlockConfig
    channels_last: BlockConfig
    half_channels_last: BlockConfig

    def pick(self, maps: Buffer, pooled: Buffer) -> BlockConfig:
        config = self.channels_first
        if is_channels_last(maps):
            config = self.half_channels_last if ITEM_SIZES[maps.dtype] == 2 else self.channels_last
        return config._replace(max_registers=0 if maps.dtype == "float64" else config.max_registers).shrink_to(pooled)

    def pick_for_any_bin_size(self, recipe: Recipe, maps: Buffer, pooled: Buffer) -> BlockConfig:
        """`pick` for a kernel that reads all of a bin, however large. In a small call, each thread gets one output."""
        if not recipe.either("few_outputs", math.prod(pooled.shape) < _FEW_OUTPUTS, pooled.shape[1]):
            return self.pick(maps, pooled)
        bins = min(4 if is_channels_last(maps) else 64, next_power_of_two(math.prod(pooled.shape[2:])))
        return BlockConfig(bins, groups=1, lanes=128 // bins, num_warps=4, unroll=8).shrink_to(pooled)


@jit
def program_block(config: BlockConfig, num_boxes: tl.tensor, BINS: tl.constexpr) -> tl.tensor:
    """This program's box, its first bin, and its `(1, groups, lanes)` channels.

    Channels change slowest, so that the programs running at one time read a part of the feature map that fits in L2.
    """
    bin_blocks: tl.constexpr = (BINS + config.bins - 1) // config.bins
    program = tl.program_id(0)
    channel_block = program // bin_blocks // num_boxes
    group = channel_block * config.groups + tl.arange(0, config.groups)[None, :, None]
    channel = group * config.lanes + tl.arange(0, config.lanes)[None, None, :]
    return program // bin_blocks % num_boxes, program % bin_blocks * config.bins, channel


@jit
def store_bins(
    pooled: Maps, box: tl.tensor, bin: tl.tensor, channel: tl.tensor, values: tl.tensor, BINS: tl.constexpr
) -> None:
    """Store a block in a dense pooled array. Its rows follow on without a gap, so `bin` can serve as the column."""
    tl.store(element(pooled, box, channel, 0, bin), values, (bin < BINS) & (channel < pooled.channels))
