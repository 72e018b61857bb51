"""The operators' options, and the rule for weights that each comes down to."""

from typing import NamedTuple

# How a box becomes weights:
CELLS = 0
"""torchvision's whole cells, from corners that are scaled and then rounded."""
MXNET_CELLS = 1
"""MXNet's whole cells, from corners that are rounded and then scaled."""
ALIGNED = 2
"""The samples of an aligned `roi_align`."""
DEFORMED = 3
"""Samples that start at a shifted bin's corner, in MXNet's box. Those off the map are left out of the mean."""

SMALLEST_MXNET_EXTENT = 0.1
"""In cells."""


class Rule(NamedTuple):
    kind: int
    samples: int
    """For each bin and axis, or 0 if there are none or their number depends on the box."""
    bin_rows: int
    bin_columns: int
    group_rows: int
    """With `group_columns`, the grid of positions."""
    group_columns: int


class PoolOptions(NamedTuple):
    pooled_height: int
    pooled_width: int
    spatial_scale: float
    layout: str

    def rule(self) -> Rule:
        bins = self.pooled_height, self.pooled_width
        return Rule(CELLS, 0, *bins, *bins)


class MXNetOptions(NamedTuple):
    pooled_height: int
    pooled_width: int
    spatial_scale: float
    layout: str
    group_size: int

    def rule(self) -> Rule:
        return Rule(MXNET_CELLS, 0, self.pooled_height, self.pooled_width, self.group_size, self.group_size)


class AlignOptions(NamedTuple):
    pooled_height: int
    pooled_width: int
    spatial_scale: float
    layout: str
    sampling_ratio: int

    def rule(self) -> Rule:
        bins = self.pooled_height, self.pooled_width
        return Rule(ALIGNED, max(self.sampling_ratio, 0), *bins, *bins)


class DeformOptions(NamedTuple):
    """The grid of parts is not among these: the offsets' shape gives it."""

    pooled_height: int
    pooled_width: int
    spatial_scale: float
    layout: str
    group_height: int
    group_width: int
    sample_per_part: int
    trans_std: float

    def rule(self) -> Rule:
        bins = self.pooled_height, self.pooled_width
        return Rule(DEFORMED, self.sample_per_part, *bins, self.group_height, self.group_width)


PositionSensitive = PoolOptions | MXNetOptions | AlignOptions | DeformOptions
