"""Arithmetic with 12 more bits than float32 has, for devices and formats that have no float64.

A `Split` number is the sum of a high part of 12 bits, and a low part for the rest. Products of high parts are exact.
"""

import math
from typing import NamedTuple

from regionops.core.namespace import Array, Namespace
from regionops.ops.common.portable.pooling import unfused
from regionops.ops.common.rotated import AngleUnit

_STEPS = 32  # in a quarter turn, for which sines are looked up
_MAX_STEPS = {"float32": 2**24, "float64": 2**53}  # beyond them, an angle has no direction to speak of, and counts as 0
_BITS = 12


class Split(NamedTuple):
    high: Array
    low: Array

    def negated(self) -> "Split":
        return Split(-self.high, -self.low)

    def rounded(self) -> Array:
        return self.high + self.low


def _split_constant(value: float) -> Split:
    mantissa, exponent = math.frexp(value)
    high = math.ldexp(round(mantissa * 2**_BITS), exponent - _BITS)
    return Split(high, value - high)


_QUARTER = [math.sin(step * math.pi / 2 / _STEPS) for step in range(_STEPS + 1)]
_HALF = _QUARTER + _QUARTER[-2:0:-1]
_SINES = [[*_split_constant(sign * sine)] for sign in (1, -1) for sine in _HALF]


def split(xp: Namespace, value: Array, error: Array) -> Split:
    """Veltkamp's splitting of `value + error`. The value must be below 2^110."""
    scaled = unfused(xp, value * (2**_BITS + 1))
    high = scaled - (scaled - value)
    return Split(high, (value - high) + error)


def two_sum(left: Array, right: Array) -> tuple[Array, Array]:
    """Knuth's sum, and its rounding error."""
    total = left + right
    from_right = total - left
    return total, (left - (total - from_right)) - (from_right - right)


def dot(a: Split, b: Split, c: Split, d: Split) -> tuple[Array, Array]:
    """`a * b + c * d`, as a value and a small correction to it."""
    value, error = two_sum(a.high * b.high, c.high * d.high)
    return value, error + _low_product(a, b) + _low_product(c, d)


def _low_product(left: Split, right: Split) -> Array:
    return left.high * right.low + left.low * right.rounded()


def cos_sin(xp: Namespace, angle: Array, unit: AngleUnit) -> tuple[Split, Split]:
    """Of finite angles: those of the nearest step, turned on by the rest."""
    step_high, step_rest = _split_constant(unit.quarter_high / _STEPS)
    step_middle, step_low = _split_constant(step_rest + unit.quarter_low / _STEPS)
    angle = xp.where(xp.abs(angle) < _MAX_STEPS[xp.dtype(angle)] * step_high, angle, 0)
    steps = xp.floor(angle * (_STEPS / (unit.quarter_high + unit.quarter_low)) + 0.5)
    rest, error = angle - steps * step_high, 0
    if step_middle:
        rest, error = two_sum(rest, steps * -step_middle)
        error = error - steps * step_low
    turn = split(xp, rest, error)
    if unit.radians != 1:
        radians = _split_constant(unit.radians)
        turn = split(xp, turn.high * radians.high, _low_product(turn, radians))

    table = xp.constant(_SINES, xp.dtype(angle), angle)

    def look_up(index: Array) -> Split:
        rows = xp.take(table, xp.astype(index - 4 * _STEPS * xp.floor(index / (4 * _STEPS)), "int32"))
        return Split(rows[..., 0], rows[..., 1])

    square = turn.rounded() * turn.rounded()
    cos_less_one = square * (-1 / 2 + square * (1 / 24 + square * (-1 / 720 + square / 40320)))
    sin_less_turn = turn.rounded() * square * (-1 / 6 + square * (1 / 120 - square / 5040))

    def turned(value: Split, slope: Split) -> Split:
        total, error = two_sum(value.high, slope.high * turn.high)
        curvature = value.rounded() * cos_less_one + slope.rounded() * sin_less_turn
        return split(xp, total, error + value.low + _low_product(slope, turn) + curvature)

    cos, sin = look_up(steps + _STEPS), look_up(steps)
    cos, sin = turned(cos, sin.negated()), turned(sin, cos)
    return cos, sin if unit.direction > 0 else sin.negated()
