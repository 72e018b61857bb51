"""Rotated boxes and their overlap, by the steps of `common/rotated.py`, with `extended` in the place of float64."""

import math
from typing import NamedTuple

from regionops.core.namespace import Array, Namespace
from regionops.ops.common.portable.extended import Split, cos_sin, dot, split, two_sum
from regionops.ops.common.rotated import MAX_SIDE, MIN_AREA, MIN_SINE, AngleUnit

_FARTHEST = 2.0**100  # of centres, so that their difference can be split


class RotatedBox(NamedTuple):
    """A box that is empty or not finite has zeros for its centre and sides."""

    x: Array
    y: Array
    half_width: Array
    half_height: Array
    cos_high: Array
    cos_low: Array
    sin_high: Array
    sin_low: Array
    area: Array  # 0 if it is empty, and NaN if it is not finite

    @property
    def cos(self) -> Split:
        return Split(self.cos_high, self.cos_low)

    @property
    def sin(self) -> Split:
        return Split(self.sin_high, self.sin_low)


class Pose(NamedTuple):
    """Where another box's sides lie along its own axes, from the centre of this one, and its relative angle."""

    left: Array
    top: Array
    right: Array
    bottom: Array
    cos: Array
    sin: Array


def read_boxes(xp: Namespace, boxes: Array, unit: AngleUnit) -> RotatedBox:
    columns = x, y, width, height, angle = [boxes[..., column] for column in range(5)]
    is_finite = xp.isfinite(x) & xp.isfinite(y) & xp.isfinite(angle)
    is_finite = is_finite & (xp.abs(width) <= MAX_SIDE) & (xp.abs(height) <= MAX_SIDE)
    has_area = is_finite & (width > 0) & (width * height >= MIN_AREA)
    x, y, width, height, angle = (xp.where(has_area, column, 0) for column in columns)
    cos, sin = cos_sin(xp, angle, unit)
    x, y = xp.clip(x, -_FARTHEST, _FARTHEST), xp.clip(y, -_FARTHEST, _FARTHEST)
    return RotatedBox(x, y, width / 2, height / 2, *cos, *sin, xp.where(is_finite, width * height, math.nan))


def iou(xp: Namespace, first: RotatedBox, second: RotatedBox) -> Array:
    area = intersection(xp, first, second)
    return xp.divide(area, xp.clip(union(xp, first, second, area), MIN_AREA))


def union(xp: Namespace, first: RotatedBox, second: RotatedBox, intersection: Array) -> Array:
    is_in_order = first.area < second.area
    small, large = xp.where(is_in_order, first.area, second.area), xp.where(is_in_order, second.area, first.area)
    return large + (small - intersection)


def intersection(xp: Namespace, first: RotatedBox, second: RotatedBox) -> Array:
    """Their common area, with the same bits in either order. The framework's derivative of it is not accurate."""
    is_in_order = _precedes(xp, first, second)
    small = RotatedBox(*(xp.where(is_in_order, one, other) for one, other in zip(first, second, strict=True)))
    large = RotatedBox(*(xp.where(is_in_order, other, one) for one, other in zip(first, second, strict=True)))
    half_width, half_height = small.half_width, small.half_height
    left, top, right, bottom, cos, sin = pose_of(xp, small, large)
    # The small box is its own mirror image, so the pair may be mirrored until the angle is acute.
    is_mirrored = cos * sin < 0
    top, bottom = xp.where(is_mirrored, -bottom, top), xp.where(is_mirrored, -top, bottom)
    cos, sin = xp.abs(cos), xp.abs(sin)

    def clip(value: Array, lowest: Array, highest: Array) -> Array:
        return xp.minimum(xp.maximum(value, lowest), highest)

    across, down = half_width * cos + half_height * sin, half_width * sin + half_height * cos
    is_inside = (left <= -across) & (right >= across) & (top <= -down) & (bottom >= down)
    # The kernels' sums cancel exactly for boxes that are apart. A compiler that fuses products may spoil that.
    is_apart = (left >= across) | (right <= -across) | (top >= down) | (bottom <= -down)
    left, right = clip(left, -across, across), clip(right, -across, across)
    top, bottom = clip(top, -down, down), clip(bottom, -down, down)
    is_apart = is_apart | (left * cos - bottom * sin >= half_width) | (right * cos - top * sin <= -half_width)

    def edge_integral(offset: Array, cos: Array, sin: Array, start: Array, stop: Array) -> Array:
        """`∫ clip(x, -half_width, half_width) dy` from `start` to `stop`, along the line `y cos - x sin = offset`."""
        enters = clip((offset - half_width * sin) / xp.clip(cos, MIN_SINE), start, stop)
        leaves = clip((offset + half_width * sin) / xp.clip(cos, MIN_SINE), start, stop)
        middle = clip(((enters + leaves) / 2 * cos - offset) / xp.clip(sin, MIN_SINE), -half_width, half_width)
        return half_width * ((stop - leaves) - (enters - start)) + middle * (leaves - enters)

    top_left, top_right, bottom_left, bottom_right = (
        clip(u * sin + v * cos, -half_height, half_height) for v in (top, bottom) for u in (left, right)
    )
    rising = edge_integral(top, cos, sin, top_left, top_right) - edge_integral(
        bottom, cos, sin, bottom_left, bottom_right
    )
    falling = edge_integral(left, sin, cos, top_left, bottom_left) - edge_integral(
        right, sin, cos, top_right, bottom_right
    )
    return xp.where(is_inside, small.area, xp.where(is_apart, 0, xp.clip(rising + falling, 0, small.area)))


def pose_of(xp: Namespace, box: RotatedBox, other: RotatedBox) -> Pose:
    dx, dy = split(xp, *two_sum(other.x, -box.x)), split(xp, *two_sum(other.y, -box.y))
    u, u_error = dot(dx, other.cos, dy, other.sin)
    v, v_error = dot(dy, other.cos, dx, other.sin.negated())
    cos, sin = (
        _snapped(xp, value + error)
        for value, error in (
            dot(other.cos, box.cos, other.sin, box.sin),
            dot(other.sin, box.cos, other.cos, box.sin.negated()),
        )
    )
    # Parallel sides must coincide exactly where they do, so the cosine of no angle is exactly 1.
    is_parallel = xp.equal(cos, 0) | xp.equal(sin, 0)
    cos, sin = (each + xp.detach(xp.where(is_parallel, xp.floor(each + 0.5) - each, 0)) for each in (cos, sin))
    # Differences, and not sums, since TensorFlow's optimiser reorders a chain of sums.
    left, right = (u - other.half_width) + u_error, u_error - (-other.half_width - u)
    top, bottom = (v - other.half_height) + v_error, v_error - (-other.half_height - v)
    return Pose(left, top, right, bottom, cos, sin)


def _snapped(xp: Namespace, sine: Array) -> Array:
    """Zero in the place of a rounding error, with the derivative kept."""
    noise = 2.0**-50 if xp.dtype(sine) == "float64" else 2.0**-33
    return sine - xp.detach(xp.where(xp.abs(sine) < noise, sine, 0))


def _precedes(xp: Namespace, box: RotatedBox, other: RotatedBox) -> Array:
    """Whether it has less area. Further fields break ties."""
    precedes = box.cos.rounded() < other.cos.rounded()
    for field in "sin_low", "sin_high", "half_height", "half_width", "y", "x", "area":
        one, another = getattr(box, field), getattr(other, field)
        precedes = (one < another) | (precedes & xp.equal(one, another))
    return precedes
