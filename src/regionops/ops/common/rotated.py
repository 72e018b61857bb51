"""Rotated boxes: the angle convention, and the formulas and constants that every backend shares.

A box is `(cx, cy, w, h, angle)`. With y pointing down, a positive angle turns it clockwise on the screen, so its point
`(u, v)`, with `|u| ≤ w/2` and `|v| ≤ h/2`, lies at `(cx + u cos - v sin, cy + u sin + v cos)`.

The intersection of two boxes takes no list of vertices, no sort and no tolerance, so shared edges are no special case:

1. The *pose* of the larger box is taken from the centre of the smaller one: the signed distance to each of its four
   sides, and the sine and cosine of the angle between the boxes. Digits cancel only in this step, so it is done in
   float64. The rest is done in the boxes' type.
2. The larger box is cropped to the reach of the smaller one, so that no number is larger than that box.
3. In the smaller box's frame, with half sides `X` and `Y`, Green's theorem gives the area as an integral around the
   larger box: `∮ clip(x, -X, X) d clip(y, -Y, Y)`. Along each edge that has a closed form.

The error is then a few roundings of the smaller box's area, however thin the boxes are and wherever they lie. Numba and
Triton take the same steps, without fused multiply-adds and with a sine of our own, so NMS keeps the same boxes in both.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from regionops.ops.common.arguments import flag

COLUMNS_HINT = ", with rows of (cx, cy, w, h, angle)"
ANGLE_SCHEMA = "bool degrees, bool clockwise"

MIN_AREA = float(np.float32(1e-14))
"""A box with less area, or with a negative side, is empty: its IoU with every box is 0."""
MAX_SIDE = 2.0**60
"""A longer side counts as infinite, since areas could overflow."""
MIN_SINE = 2.0**-60
"""Stands in for a smaller sine or cosine in a divisor."""
BOUNDS_MARGIN = 2.0**-16
"""Upright bounds are widened by this part of a box's size, so that they hold all that rounding lets it touch."""

SINE_SERIES = tuple((-1) ** term / math.factorial(2 * term + 1) for term in range(8, -1, -1))
COSINE_SERIES = tuple((-1) ** term / math.factorial(2 * term) for term in range(8, -1, -1))
"""In the square of the angle, highest power first. Within an eighth of a turn they have float64's accuracy."""


class AngleUnit(NamedTuple):
    """How to read a caller's angles. A quarter turn has two parts, and whole multiples of the first are exact."""

    quarter_high: Any
    quarter_low: Any
    radians: Any  # in one unit
    direction: Any  # 1 if angles turn clockwise, else -1


def angle_unit(degrees: bool, clockwise: bool) -> AngleUnit:
    direction = 1.0 if clockwise else -1.0
    if degrees:
        return AngleUnit(90.0, 0.0, math.pi / 180, direction)
    high = math.floor(math.pi * 2**28) / 2**29
    # `math.pi` falls short of π by its own sine.
    return AngleUnit(high, (math.pi / 2 - high) + math.sin(math.pi) / 2, 1.0, direction)


def angle_options(operator: str, degrees: Any, clockwise: Any) -> tuple[bool, bool]:
    return flag(operator, "degrees", degrees), flag(operator, "clockwise", clockwise)
