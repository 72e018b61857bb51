"""The constants of an exponential that has the same bits on every device, which no library's has.

With `k = round(x / ln 2)` and `r = x - k ln 2`, `exp(x) = 2^k exp(r)`, and `|r|` is small enough for a Taylor series.
Each kernel language takes the same steps, and rounds each product before it adds to it. The result is within one
unit in the last place.
"""

import math
from decimal import Decimal
from typing import NamedTuple

_LN_2 = Decimal("0.693147180559945309417232121458176568")

LOG2_E = 1 / math.log(2)


class Exponential(NamedTuple):
    mantissa_bits: int
    exponent_bias: int
    reach: float
    """Beyond this, either way, the result is zero or infinite."""
    ln_2_high: float
    """So short that its product with any `k` is exact."""
    ln_2_low: float
    series: tuple[float, ...]
    """The coefficients of `(exp(r) - 1 - r) / r²`, highest power first."""


def _constants(mantissa_bits: int, exponent_bias: int, reach: float, degree: int) -> Exponential:
    places = mantissa_bits // 2
    high = round(_LN_2 * 2**places) / 2**places
    series = tuple(1 / math.factorial(power) for power in range(degree, 1, -1))
    return Exponential(mantissa_bits, exponent_bias, reach, high, float(_LN_2 - Decimal(high)), series)


FLOAT32 = _constants(23, 127, 105.0, 7)
FLOAT64 = _constants(52, 1023, 750.0, 13)
