"""The constants of an exponential that gives the same bits on the CPU and the GPU, as library functions do not.

With `k = round(x / ln 2)` and `r = x - k ln 2`, `exp(x) = 2^k exp(r)`, and `|r|` is small enough for a Taylor series.
Numba and Triton take the same steps, without fused multiply-adds. The result is within one unit in the last place.
"""

import math
from decimal import Decimal
from typing import NamedTuple

_LN_2 = Decimal("0.693147180559945309417232121458176568")

LOG2_E = 1 / math.log(2)


class Exponential(NamedTuple):
    mantissa_bits: int
    exponent_bias: int
    limit: float
    """Where `|x|` exceeds this, the result is zero or infinite."""
    ln_2_high: float
    """The leading bits of ln 2, so few that their product with any `k` is exact."""
    ln_2_low: float
    series: tuple[float, ...]
    """The coefficients of `(exp(r) - 1 - r) / r²`, highest power first."""


def _constants(mantissa_bits: int, exponent_bias: int, limit: float, degree: int) -> Exponential:
    high_bits = mantissa_bits // 2
    high = round(_LN_2 * 2**high_bits) / 2**high_bits
    series = tuple(1 / math.factorial(power) for power in range(degree, 1, -1))
    return Exponential(mantissa_bits, exponent_bias, limit, high, float(_LN_2 - Decimal(high)), series)


FLOAT32 = _constants(23, 127, 105.0, 7)
FLOAT64 = _constants(52, 1023, 750.0, 13)
