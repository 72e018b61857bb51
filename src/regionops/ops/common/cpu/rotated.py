"""Rotated boxes and their overlap, by the steps of `common/rotated.py`.

Nothing here branches, so loops that call it vectorise. `like` is any number of the boxes' own type.
"""

from typing import NamedTuple

import numpy as np

from regionops.ops.common.cpu.boxes import Real
from regionops.ops.common.rotated import (
    BOUNDS_MARGIN,
    COSINE_SERIES,
    MAX_SIDE,
    MIN_AREA,
    MIN_SINE,
    SINE_SERIES,
    AngleUnit,
)
from regionops.runtime.cpu.arithmetic import as_type_of, at_least, clip
from regionops.runtime.cpu.jit import inlined
from regionops.runtime.cpu.simd import Pointer


class RotatedBox(NamedTuple):
    """In float64. A box that is empty or not finite has zeros for its centre and sides."""

    x: float
    y: float
    half_width: float
    half_height: float
    cos: float
    sin: float
    area: float  # 0 if it is empty, and NaN if it is not finite


class Pose(NamedTuple):
    """Where another box's sides lie along its own axes, from the centre of this one, and its relative angle."""

    left: Real
    top: Real
    right: Real
    bottom: Real
    cos: Real
    sin: Real


@inlined
def cos_sin(angle: float, unit: AngleUnit) -> tuple[float, float]:
    """Of a finite float64 angle. Whole quarter turns in degrees are exact."""
    quarters = np.floor(angle * (1 / (unit.quarter_high + unit.quarter_low)) + 0.5)
    rest = clip((angle - quarters * unit.quarter_high - quarters * unit.quarter_low) * unit.radians, -1, 1)
    cos, sin = _polynomial(COSINE_SERIES, rest * rest), _polynomial(SINE_SERIES, rest * rest) * rest
    quadrant = quarters - 4 * np.floor(quarters * 0.25)
    cos, sin = (-sin, cos) if (quadrant == 1) | (quadrant == 3) else (cos, sin)
    sign = -1.0 if quadrant >= 2 else 1.0
    return sign * cos, sign * unit.direction * sin


@inlined
def _polynomial(coefficients: tuple[float, ...], x: float) -> float:
    total = coefficients[0]
    for term in range(1, len(coefficients)):
        total = total * x + coefficients[term]
    return total


@inlined
def make_box(row: Pointer, unit: AngleUnit) -> RotatedBox:
    x, y, angle = as_type_of(row[0], 0.0), as_type_of(row[1], 0.0), as_type_of(row[4], 0.0)
    width, height = as_type_of(row[2], 0.0), as_type_of(row[3], 0.0)
    is_finite = ((x - x) + (y - y) + (angle - angle) == 0) & (abs(width) <= MAX_SIDE) & (abs(height) <= MAX_SIDE)
    has_area = is_finite & (width > 0) & (width * height >= MIN_AREA)
    x, y, width, height, angle = (x, y, width, height, angle) if has_area else (0.0, 0.0, 0.0, 0.0, 0.0)
    cos, sin = cos_sin(angle, unit)
    return RotatedBox(x, y, 0.5 * width, 0.5 * height, cos, sin, width * height if is_finite else np.nan)


@inlined
def upright_bounds(box: RotatedBox, epsilon: float) -> tuple[float, float, float, float]:
    """`x1, y1, x2, y2` around a box, even when rounded to a type of that `epsilon`. NaN if it is not finite."""
    margin = (box.half_width + box.half_height) * BOUNDS_MARGIN + (box.area - box.area)
    reach_x = box.half_width * abs(box.cos) + box.half_height * abs(box.sin) + margin + 2 * epsilon * abs(box.x)
    reach_y = box.half_width * abs(box.sin) + box.half_height * abs(box.cos) + margin + 2 * epsilon * abs(box.y)
    return box.x - reach_x, box.y - reach_y, box.x + reach_x, box.y + reach_y


@inlined
def overlap(first: RotatedBox, second: RotatedBox, is_iof: bool, like: Real) -> Real:
    """The IoU, or the intersection over the area of `first`."""
    area = intersection(first, second, like)
    first_area, second_area = as_type_of(first.area, like), as_type_of(second.area, like)
    union = max(first_area, second_area) + (min(first_area, second_area) - area)
    nan_if_not_finite = (first_area - first_area) + (second_area - second_area)
    return area / at_least(first_area if is_iof else union, MIN_AREA) + nan_if_not_finite


@inlined
def intersection(first: RotatedBox, second: RotatedBox, like: Real) -> Real:
    """Their common area, with the same bits in either order. It is exactly 0 if they are apart."""
    small, large = (first, second) if _precedes(first, second) else (second, first)
    half_width, half_height = as_type_of(small.half_width, like), as_type_of(small.half_height, like)
    left, top, right, bottom, cos, sin = pose_of(small, large, like)
    # The small box is its own mirror image, so the pair may be mirrored until the angle is acute.
    top, bottom = (-bottom, -top) if (cos < 0) != (sin < 0) else (top, bottom)
    cos, sin = abs(cos), abs(sin)

    across, down = half_width * cos + half_height * sin, half_width * sin + half_height * cos
    is_inside = (left <= -across) & (right >= across) & (top <= -down) & (bottom >= down)
    left, right = clip(left, -across, across), clip(right, -across, across)
    top, bottom = clip(top, -down, down), clip(bottom, -down, down)
    is_beside = (left * cos - bottom * sin >= half_width) | (right * cos - top * sin <= -half_width)

    # The clipped y of each corner.
    top_left = clip(left * sin + top * cos, -half_height, half_height)
    top_right = clip(right * sin + top * cos, -half_height, half_height)
    bottom_left = clip(left * sin + bottom * cos, -half_height, half_height)
    bottom_right = clip(right * sin + bottom * cos, -half_height, half_height)
    inv_cos, inv_sin = as_type_of(1, like) / at_least(cos, MIN_SINE), as_type_of(1, like) / at_least(sin, MIN_SINE)
    rising, falling = (cos, sin, inv_cos, inv_sin), (sin, cos, inv_sin, inv_cos)
    along_top = _edge_integral(top, rising, top_left, top_right, half_width)
    along_bottom = _edge_integral(bottom, rising, bottom_left, bottom_right, half_width)
    along_left = _edge_integral(left, falling, top_left, bottom_left, half_width)
    along_right = _edge_integral(right, falling, top_right, bottom_right, half_width)

    whole = as_type_of(small.area, like)
    area = clip((along_top - along_bottom) + (along_left - along_right), 0, whole)
    return whole if is_inside else as_type_of(0, like) if is_beside else area


@inlined
def pose_of(box: RotatedBox, other: RotatedBox, like: Real) -> Pose:
    dx, dy = other.x - box.x, other.y - box.y
    u, v = dx * other.cos + dy * other.sin, dy * other.cos - dx * other.sin
    cos = as_type_of(other.cos * box.cos + other.sin * box.sin, like)
    sin = as_type_of(other.sin * box.cos - other.cos * box.sin, like)
    # Parallel sides must coincide exactly where they do, so the cosine of no angle is exactly 1.
    half = np.float32(0.5)
    cos, sin = (np.floor(cos + half), np.floor(sin + half)) if (cos == 0) | (sin == 0) else (cos, sin)
    left, right = as_type_of(u - other.half_width, like), as_type_of(u + other.half_width, like)
    top, bottom = as_type_of(v - other.half_height, like), as_type_of(v + other.half_height, like)
    return Pose(left, top, right, bottom, cos, sin)


@inlined
def _precedes(box: RotatedBox, other: RotatedBox) -> bool:
    """Whether it has less area. Further fields break ties."""
    precedes = (box.cos < other.cos) if box.sin == other.sin else (box.sin < other.sin)
    precedes = precedes if box.half_width == other.half_width else box.half_width < other.half_width
    precedes = precedes if box.y == other.y else box.y < other.y
    precedes = precedes if box.x == other.x else box.x < other.x
    return precedes if box.area == other.area else box.area < other.area


@inlined
def _edge_integral(offset: Real, direction: tuple[Real, ...], start: Real, stop: Real, half_width: Real) -> Real:
    """`∫ clip(x, -half_width, half_width) dy` from `start` to `stop`, along the line `y cos - x sin = offset`."""
    cos, sin, inv_cos, inv_sin = direction
    enters = clip((offset - half_width * sin) * inv_cos, start, stop)
    leaves = clip((offset + half_width * sin) * inv_cos, start, stop)
    middle = clip((np.float32(0.5) * (enters + leaves) * cos - offset) * inv_sin, -half_width, half_width)
    return half_width * ((stop - leaves) - (enters - start)) + middle * (leaves - enters)
