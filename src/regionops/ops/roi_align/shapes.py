"""The operators' options, and the rule for weights that each comes down to."""

import math
from typing import NamedTuple

from regionops.ops.regions.arguments import FARTHEST

MAX_SAMPLING_RATIO = 1024
MAX_LEVELS = 16

NEARBY_SAMPLES = 7
"""Adaptive samples lie over half a cell apart, so at most five weigh on one cell. Two more allow for rounding."""


class Rule(NamedTuple):
    """How a box becomes weights."""

    precise: bool
    """Whether bins are integrated rather than sampled."""
    samples: int
    """For each bin and axis, or 0 if their number depends on the box."""
    offset: float
    """Subtracted from the scaled coordinates."""
    smallest_extent: float
    """What a box's height and width are raised to, in cells."""


class Level(NamedTuple):
    """One map of a pyramid. A box is pooled from the last level whose `least_area` it has, or else from the first."""

    scale: float
    least_area: float = 0.0


class AlignOptions(NamedTuple):
    pooled_height: int
    pooled_width: int
    spatial_scale: float
    layout: str
    sampling_ratio: int
    aligned: bool
    box_grad: bool

    def rule(self) -> Rule:
        samples = max(self.sampling_ratio, 0)
        return Rule(False, samples, 0.5, -math.inf) if self.aligned else Rule(False, samples, 0.0, 1.0)

    def levels(self) -> tuple[Level, ...]:
        return (Level(self.spatial_scale),)


class PreciseOptions(NamedTuple):
    pooled_height: int
    pooled_width: int
    spatial_scale: float
    layout: str

    def rule(self) -> Rule:
        return Rule(True, 0, 0.0, 0.0)

    def levels(self) -> tuple[Level, ...]:
        return (Level(self.spatial_scale),)


class PyramidOptions(NamedTuple):
    pooled_height: int
    pooled_width: int
    spatial_scales: tuple[float, ...]
    layout: str
    sampling_ratio: int
    aligned: bool
    canonical_scale: float
    canonical_level: int

    def rule(self) -> Rule:
        return self.of_level(0).rule()

    def levels(self) -> tuple[Level, ...]:
        """As in torchvision, a millionth of a level is given away, so that rounding keeps no box below a boundary."""
        cells = self.canonical_scale * 2 ** (-self.canonical_level - 1e-6)
        return tuple(Level(scale, min((cells / scale) * (cells / scale), FARTHEST)) for scale in self.spatial_scales)

    def of_level(self, level: int) -> AlignOptions:
        bins = self.pooled_height, self.pooled_width
        return AlignOptions(*bins, self.spatial_scales[level], self.layout, self.sampling_ratio, self.aligned, False)


SingleMap = AlignOptions | PreciseOptions
Averaging = SingleMap | PyramidOptions
