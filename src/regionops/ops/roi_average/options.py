"""The two operators' options, and the rule for weights that each comes down to."""

import math
from typing import NamedTuple

MAX_SAMPLING_RATIO = 1024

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


class PreciseOptions(NamedTuple):
    pooled_height: int
    pooled_width: int
    spatial_scale: float
    layout: str

    def rule(self) -> Rule:
        return Rule(True, 0, 0.0, 0.0)


Averaging = AlignOptions | PreciseOptions
