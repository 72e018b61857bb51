"""Rotated boxes and their overlap, by the steps of `common/rotated.py`. `DTYPE` is the boxes' own type.

Kernels that must select as the CPU does are launched without `enable_fp_fusion`.
"""

from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.common import rotated
from regionops.ops.common.cuda.iou import Box
from regionops.ops.common.rotated import AngleUnit, angle_unit
from regionops.runtime.cuda.language import clip, divide, divide_sparse, jit, polynomial
from regionops.runtime.cuda.recipe import Scalar, rebuilt

MIN_AREA = tl.constexpr(rotated.MIN_AREA)
MIN_SINE = tl.constexpr(rotated.MIN_SINE)

_MAX_SIDE = tl.constexpr(rotated.MAX_SIDE)
_BOUNDS_MARGIN = tl.constexpr(rotated.BOUNDS_MARGIN)
_COSINE_SERIES, _SINE_SERIES = tl.constexpr(rotated.COSINE_SERIES), tl.constexpr(rotated.SINE_SERIES)


class RotatedBox(NamedTuple):
    """In float64. A box that is empty or not finite has zeros for its centre and sides."""

    x: Any
    y: Any
    half_width: Any
    half_height: Any
    cos: Any
    sin: Any
    area: Any  # 0 if it is empty, and NaN if it is not finite


BOX_FIELDS = tl.constexpr(len(RotatedBox._fields))


class Pose(NamedTuple):
    """Where another box's sides lie along its own axes, from the centre of this one, and its relative angle."""

    left: Any
    top: Any
    right: Any
    bottom: Any
    cos: Any
    sin: Any


def as_angle_unit(degrees: bool, clockwise: bool) -> AngleUnit:
    unit = angle_unit(degrees, clockwise)
    return rebuilt(unit, [Scalar(value, "float64") for value in unit])


@jit
def cos_sin(angle: tl.tensor, unit: AngleUnit) -> tl.tuple:
    """Of finite float64 angles. Whole quarter turns in degrees are exact."""
    quarters = tl.floor(angle * (1 / (unit.quarter_high + unit.quarter_low)) + 0.5)
    rest = clip((angle - quarters * unit.quarter_high - quarters * unit.quarter_low) * unit.radians, -1.0, 1.0)
    cos, sin = polynomial(_COSINE_SERIES, rest * rest), polynomial(_SINE_SERIES, rest * rest) * rest
    quadrant = (quarters - 4 * tl.floor(quarters * 0.25)).to(tl.int32)
    is_odd, sign = quadrant % 2 == 1, tl.where(quadrant >= 2, -1.0, 1.0)
    return sign * tl.where(is_odd, -sin, cos), sign * unit.direction * tl.where(is_odd, cos, sin)


@jit
def read_box(row_ptrs: tl.tensor, stride: tl.tensor, mask: tl.tensor, unit: AngleUnit) -> RotatedBox:
    """From a caller's `(cx, cy, w, h, angle)`."""
    x, y = tl.load(row_ptrs, mask, 0).to(tl.float64), tl.load(row_ptrs + stride, mask, 0).to(tl.float64)
    width = tl.load(row_ptrs + 2 * stride, mask, 0).to(tl.float64)
    height = tl.load(row_ptrs + 3 * stride, mask, 0).to(tl.float64)
    angle = tl.load(row_ptrs + 4 * stride, mask, 0).to(tl.float64)
    is_finite = (x - x) + (y - y) + (angle - angle) == 0
    is_finite &= (tl.abs(width) <= _MAX_SIDE) & (tl.abs(height) <= _MAX_SIDE)
    has_area = is_finite & (width > 0) & (width * height >= MIN_AREA)
    x, y = tl.where(has_area, x, 0), tl.where(has_area, y, 0)
    width, height = tl.where(has_area, width, 0), tl.where(has_area, height, 0)
    cos, sin = cos_sin(tl.where(has_area, angle, 0), unit)
    return RotatedBox(x, y, 0.5 * width, 0.5 * height, cos, sin, tl.where(is_finite, width * height, float("nan")))


@jit
def store_box(x_ptrs: tl.tensor, stride: tl.tensor, box: RotatedBox, mask: tl.tensor) -> None:
    """In a float64 table with a row for each field."""
    for field in tl.static_range(BOX_FIELDS):
        tl.store(x_ptrs + field * stride, box[field], mask)


@jit
def box_at(x_ptrs: tl.tensor, stride: tl.tensor, mask: tl.tensor) -> RotatedBox:
    x, y, area = tl.load(x_ptrs, mask, 0), tl.load(x_ptrs + stride, mask, 0), tl.load(x_ptrs + 6 * stride, mask, 0)
    half_width, half_height = tl.load(x_ptrs + 2 * stride, mask, 0), tl.load(x_ptrs + 3 * stride, mask, 0)
    cos, sin = tl.load(x_ptrs + 4 * stride, mask, 0), tl.load(x_ptrs + 5 * stride, mask, 0)
    return RotatedBox(x, y, half_width, half_height, cos, sin, area)


@jit
def upright_bounds(box: RotatedBox, DTYPE: tl.constexpr) -> Box:
    """They hold the box in spite of their rounding. They are NaN if it is not finite."""
    rounding: tl.constexpr = 2.0 ** (1 - DTYPE.fp_mantissa_width)
    margin = (box.half_width + box.half_height) * _BOUNDS_MARGIN + (box.area - box.area)
    reach_x = box.half_width * tl.abs(box.cos) + box.half_height * tl.abs(box.sin) + margin + rounding * tl.abs(box.x)
    reach_y = box.half_width * tl.abs(box.sin) + box.half_height * tl.abs(box.cos) + margin + rounding * tl.abs(box.y)
    x1, y1, x2, y2 = box.x - reach_x, box.y - reach_y, box.x + reach_x, box.y + reach_y
    return Box(x1.to(DTYPE), y1.to(DTYPE), x2.to(DTYPE), y2.to(DTYPE))


@jit
def overlap(first: RotatedBox, second: RotatedBox, is_iof: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The IoU, or the intersection over the area of `first`."""
    area, first_area, second_area = intersection(first, second, DTYPE), first.area.to(DTYPE), second.area.to(DTYPE)
    union = tl.maximum(first_area, second_area) + (tl.minimum(first_area, second_area) - area)
    nan_if_not_finite = (first_area - first_area) + (second_area - second_area)
    return divide_sparse(area, tl.maximum(tl.where(is_iof, first_area, union), MIN_AREA)) + nan_if_not_finite


@jit
def intersection(first: RotatedBox, second: RotatedBox, DTYPE: tl.constexpr) -> tl.tensor:
    """Their common area, with the same bits in either order. It is exactly 0 if they are apart."""
    is_in_order = _precedes(first, second)
    small, large = _select(is_in_order, first, second), _select(is_in_order, second, first)
    half_width, half_height = small.half_width.to(DTYPE), small.half_height.to(DTYPE)
    left, top, right, bottom, cos, sin = pose_of(small, large, DTYPE)
    # The small box is its own mirror image, so the pair may be mirrored until the angle is acute.
    is_mirrored = (cos < 0) != (sin < 0)
    top, bottom = tl.where(is_mirrored, -bottom, top), tl.where(is_mirrored, -top, bottom)
    cos, sin = tl.abs(cos), tl.abs(sin)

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
    one = tl.full(cos.shape, 1, DTYPE)
    inv_cos, inv_sin = divide(one, tl.maximum(cos, MIN_SINE)), divide(one, tl.maximum(sin, MIN_SINE))
    rising, falling = (cos, sin, inv_cos, inv_sin), (sin, cos, inv_sin, inv_cos)
    along_top = _edge_integral(top, rising, top_left, top_right, half_width)
    along_bottom = _edge_integral(bottom, rising, bottom_left, bottom_right, half_width)
    along_left = _edge_integral(left, falling, top_left, bottom_left, half_width)
    along_right = _edge_integral(right, falling, top_right, bottom_right, half_width)

    whole = small.area.to(DTYPE)
    area = clip((along_top - along_bottom) + (along_left - along_right), 0.0, whole)
    return tl.where(is_inside, whole, tl.where(is_beside, 0.0, area))


@jit
def pose_of(box: RotatedBox, other: RotatedBox, DTYPE: tl.constexpr) -> Pose:
    dx, dy = other.x - box.x, other.y - box.y
    u, v = dx * other.cos + dy * other.sin, dy * other.cos - dx * other.sin
    cos = (other.cos * box.cos + other.sin * box.sin).to(DTYPE)
    sin = (other.sin * box.cos - other.cos * box.sin).to(DTYPE)
    # Parallel sides must coincide exactly where they do, so the cosine of no angle is exactly 1.
    is_parallel = (cos == 0) | (sin == 0)
    cos, sin = tl.where(is_parallel, tl.floor(cos + 0.5), cos), tl.where(is_parallel, tl.floor(sin + 0.5), sin)
    left, right = (u - other.half_width).to(DTYPE), (u + other.half_width).to(DTYPE)
    return Pose(left, (v - other.half_height).to(DTYPE), right, (v + other.half_height).to(DTYPE), cos, sin)


@jit
def _precedes(box: RotatedBox, other: RotatedBox) -> tl.tensor:
    """Whether it has less area. Further fields break ties."""
    precedes = tl.where(box.sin == other.sin, box.cos < other.cos, box.sin < other.sin)
    precedes = tl.where(box.half_width == other.half_width, precedes, box.half_width < other.half_width)
    precedes = tl.where(box.y == other.y, precedes, box.y < other.y)
    precedes = tl.where(box.x == other.x, precedes, box.x < other.x)
    return tl.where(box.area == other.area, precedes, box.area < other.area)


@jit
def _select(condition: tl.tensor, chosen: RotatedBox, otherwise: RotatedBox) -> RotatedBox:
    fields: tl.tuple = ()
    for field in tl.static_range(len(chosen)):
        fields += (tl.where(condition, chosen[field], otherwise[field]),)
    return RotatedBox(fields[0], fields[1], fields[2], fields[3], fields[4], fields[5], fields[6])


@jit
def _edge_integral(
    offset: tl.tensor, direction: tl.tuple, start: tl.tensor, stop: tl.tensor, half_width: tl.tensor
) -> tl.tensor:
    """`∫ clip(x, -half_width, half_width) dy` from `start` to `stop`, along the line `y cos - x sin = offset`."""
    cos, sin, inv_cos, inv_sin = direction
    enters = clip((offset - half_width * sin) * inv_cos, start, stop)
    leaves = clip((offset + half_width * sin) * inv_cos, start, stop)
    middle = clip((0.5 * (enters + leaves) * cos - offset) * inv_sin, -half_width, half_width)
    return half_width * ((stop - leaves) - (enters - start)) + middle * (leaves - enters)
