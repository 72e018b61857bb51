"""The exponential of `regionops.runtime.exponential`, for kernels that are launched without `enable_fp_fusion`."""

import triton.language as tl

from regionops.runtime import exponential
from regionops.runtime.cuda.language import jit

_FLOAT32 = tl.constexpr(exponential.FLOAT32)
_FLOAT64 = tl.constexpr(exponential.FLOAT64)
_LOG2_E = tl.constexpr(exponential.LOG2_E)


@jit
def exp(value: tl.tensor) -> tl.tensor:
    return _exp(value, _FLOAT32, tl.int32) if value.dtype == tl.float32 else _exp(value, _FLOAT64, tl.int64)


@jit
def _exp(value: tl.tensor, CONSTANTS: tl.constexpr, INTEGER: tl.constexpr) -> tl.tensor:
    x = tl.where(value == value, value, 0.0)
    x = tl.where(x > CONSTANTS.value.limit, CONSTANTS.value.limit, x)
    x = tl.where(x < -CONSTANTS.value.limit, -CONSTANTS.value.limit, x)

    k = tl.floor(x * _LOG2_E + 0.5)
    r = x - k * CONSTANTS.value.ln_2_high - k * CONSTANTS.value.ln_2_low
    series = tl.full(value.shape, CONSTANTS.value.series[0], value.dtype)
    for step in tl.static_range(1, len(CONSTANTS.value.series)):
        series = series * r + CONSTANTS.value.series[step]
    result = r * r * series + r + 1

    # In two steps, since 2^k alone may overflow or underflow where the result does not.
    exponent = k.to(tl.int32)
    for step in tl.static_range(2):
        biased = (((exponent + step) >> 1) + CONSTANTS.value.exponent_bias).to(INTEGER)
        result *= (biased << CONSTANTS.value.mantissa_bits).to(value.dtype, bitcast=True)
    return tl.where(value == value, result, value)
