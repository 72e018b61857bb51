"""Sharing out the bins of pooled results, for the kernels that gather from the maps.

Their tiles are `(bins, groups, lanes)`, and a block of channels is `groups * lanes`. Threads spread over lanes and
bins, so each thread has all groups of one bin, and works out that bin's geometry once for all of them.
"""

import math
from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.common.cuda.arrays import BROKEN, Maps, element, is_channels_last
from regionops.runtime.cuda.language import jit
from regionops.runtime.cuda.recipe import Buffer, Recipe, as_constants
from regionops.runtime.spec import ITEM_SIZES, ceil_divide, next_power_of_two

# About the threads that an H100 holds. Ten boxes with bins of 700 cells then take `roi_pool` 80 µs rather than 600.
_FEW_RESULTS = 2**18


class Share(NamedTuple):
    """What one program takes of one box."""

    bins: int
    groups: int
    lanes: int
    warps: int
    unrolled: int = 1
    """Cells of a bin that are loaded together."""
    registers: int = 0
    """For a thread. Left to itself, the compiler saves a few by loading one cell after the other."""

    def launch(self, recipe: Recipe, kernel: Any, pooled: Buffer, *arguments: Any, **constants: Any) -> None:
        """Run `kernel(share, *arguments)` on all of `pooled`."""
        count, _, bin_rows, bin_columns = pooled.shape
        recipe.launch(
            kernel, count * self.programs_per_box(pooled), num_warps=self.warps, max_registers=self.registers
        )(as_constants(self), *arguments, BIN_ROWS=bin_rows, BIN_COLUMNS=bin_columns, **constants)

    def fit(self, pooled: Buffer) -> "Share":
        """This share, cut down if there are few bins or channels."""
        _, channels, bin_rows, bin_columns = pooled.shape
        bins = min(self.bins, next_power_of_two(bin_rows * bin_columns))
        lanes = min(self.lanes, next_power_of_two(channels))
        groups = min(self.groups, next_power_of_two(channels) // lanes)
        return self._replace(
            bins=bins, groups=groups, lanes=lanes, warps=min(self.warps, ceil_divide(bins * lanes, 32))
        )

    def programs_per_box(self, pooled: Buffer) -> int:
        _, channels, bin_rows, bin_columns = pooled.shape
        return ceil_divide(bin_rows * bin_columns, self.bins) * ceil_divide(channels, self.groups * self.lanes)


class Shares(NamedTuple):
    """A kernel's fastest shares on an H100, by how the maps are stored."""

    planar: Share
    channels_last: Share
    half_channels_last: Share

    def pick(self, maps: Buffer, pooled: Buffer) -> Share:
        """The share for these maps, cut down to the result."""
        share = self.planar
        if is_channels_last(maps):
            share = self.half_channels_last if ITEM_SIZES[maps.dtype] == 2 else self.channels_last
        return share._replace(registers=0 if maps.dtype == "float64" else share.registers).fit(pooled)

    def pick_for_any_bins(self, recipe: Recipe, maps: Buffer, pooled: Buffer) -> Share:
        """For a kernel that reads all of a bin, however large. In a small call, each thread gets one result."""
        if not recipe.either("few_outputs", math.prod(pooled.shape) < _FEW_RESULTS, pooled.shape[1]):
            return self.pick(maps, pooled)
        bins = min(4 if is_channels_last(maps) else 64, next_power_of_two(math.prod(pooled.shape[2:])))
        return Share(bins, 1, 128 // bins, warps=4, unrolled=8).fit(pooled)


@jit
def own_share(share: Share, box_count: tl.tensor, BINS: tl.constexpr) -> tl.tensor:
    """This program's box, first bin, and `(1, groups, lanes)` channels.

    Channels change slowest, so that the programs running at one time read a slice of the maps that fits in L2.
    """
    bin_blocks: tl.constexpr = (BINS + share.bins - 1) // share.bins
    program = tl.program_id(0)
    group = program // bin_blocks // box_count * share.groups + tl.arange(0, share.groups)[None, :, None]
    channel = group * share.lanes + tl.arange(0, share.lanes)[None, None, :]
    return program // bin_blocks % box_count, program % bin_blocks * share.bins, channel


@jit
def store_bins(
    pooled: Maps, box: tl.tensor, bin: tl.tensor, channel: tl.tensor, values: tl.tensor, BINS: tl.constexpr
) -> None:
    """Store a tile in a dense result, whose rows follow on without a gap."""
    tl.store(element(pooled, box, channel, 0, bin), values, (bin < BINS) & (channel < pooled.channels))


@jit
def mark_broken(values: tl.tensor, image: tl.tensor) -> tl.tensor:
    return tl.where(image == BROKEN, float("nan"), values)
