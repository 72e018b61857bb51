"""How alike two boxes must be for their IoU to pass a threshold. The spatial grids of both devices rely on it."""

import math
from typing import NamedTuple

MIN_EXTENT, MAX_EXTENT = 2.0**-40, 2.0**60  # beyond them, areas may underflow or overflow
MARGIN = 2.0**-10  # by which a grid widens the limits
MAX_DISTANCE = 2.0**36  # in extents from the origin; beyond it, rounding moves a centre by more than the margin


class SearchLimits(NamedTuple):
    """On either axis, for the boxes that a kept one could suppress."""

    min_ratio: float  # of the shorter extent to the longer one; negative if there are no limits
    own_radius: float  # their centres are at most this times its extent apart,
    other_radius: float  # plus this times the other's


def upright_limits(threshold: float) -> SearchLimits:
    """Upright boxes have no more IoU than their projections on an axis."""
    radius = (1 - threshold) / (2 + 2 * threshold) if 0 <= threshold <= 1 else 0.0
    return SearchLimits(threshold, radius, radius)


def rotated_limits(threshold: float) -> SearchLimits:
    """For the upright bounds of rotated boxes, however long, thin and tilted those are.

    With an IoU above `t`, more than `t` of each box's area lies within the other's bounds. A strip that is `f` times as
    wide as a rectangle's bounds holds at most `1 - (1 - f)²` of its area. At one end, and up to the middle, it holds at
    most `f`, so a centre is at most `1/2 - t` of its extent outside the other's bounds.
    """
    return SearchLimits(1 - math.sqrt(1 - threshold), 0.5, max(0.5 - threshold, 0.0))
