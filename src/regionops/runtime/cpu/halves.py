"""LLVM instructions that convert vectors between float32 and the two 16-bit formats.

They are plain integer and float32 operations. LLVM's own conversions call a support library on processors
without F16C, and Numba does not link it. No step has a subnormal operand, because TensorFlow's threads flush
those to zero.
"""

from typing import Any

import numba
from llvmlite import ir

from regionops.runtime.cpu.memory import STORAGE_TYPES

_FLOAT16 = numba.from_dtype(STORAGE_TYPES["float16"])
_BFLOAT16 = numba.from_dtype(STORAGE_TYPES["bfloat16"])

# As float32 bits:
_INFINITY = 0x7F800000
_FLOAT16_OVERFLOW = 0x47800000  # 2^16
_FLOAT16_SMALLEST_NORMAL = 0x38800000  # 2^-14
_ONE_HALF = 0x3F000000  # whose last place is worth 2^-24, the spacing of float16's subnormals
_BIAS_DIFFERENCE = (127 - 15) << 23


def widen(builder: Any, vector: Any, stored: Any) -> Any:
    """The values of a vector that was loaded from an array of type `stored`."""
    if stored not in (_FLOAT16, _BFLOAT16):
        return vector
    int32s, floats = _vector_types(vector)
    bits = builder.zext(vector, int32s)
    if stored == _BFLOAT16:
        return builder.bitcast(builder.shl(bits, int32s(16)), floats)

    magnitude = builder.and_(bits, int32s(0x7FFF))
    normal = builder.add(builder.shl(magnitude, int32s(13)), int32s(_BIAS_DIFFERENCE))
    subnormal = builder.fsub(builder.bitcast(builder.or_(magnitude, int32s(_ONE_HALF)), floats), floats(0.5))
    is_small = builder.icmp_signed("<", magnitude, int32s(0x0400))
    result = builder.select(is_small, builder.bitcast(subnormal, int32s), normal)
    is_finite = builder.icmp_signed("<", magnitude, int32s(0x7C00))
    result = builder.select(is_finite, result, builder.or_(normal, int32s(_INFINITY)))
    sign = builder.shl(builder.xor(bits, magnitude), int32s(16))
    return builder.bitcast(builder.or_(result, sign), floats)


def narrow(builder: Any, vector: Any, stored: Any) -> Any:
    """What to store in an array of type `stored`, rounded to the nearest value and on a tie to the even one."""
    if stored not in (_FLOAT16, _BFLOAT16):
        return vector
    int32s, floats = _vector_types(vector)
    bits = builder.bitcast(vector, int32s)
    is_nan = builder.fcmp_unordered("uno", vector, vector)
    if stored == _BFLOAT16:
        result = builder.select(is_nan, int32s(0x7FC0), _shift_rounding(builder, bits, 16))
    else:
        magnitude = builder.and_(bits, int32s(0x7FFFFFFF))
        normal = _shift_rounding(builder, builder.sub(magnitude, int32s(_BIAS_DIFFERENCE)), 13)
        shifted = builder.fadd(builder.bitcast(magnitude, floats), floats(0.5))
        subnormal = builder.sub(builder.bitcast(shifted, int32s), int32s(_ONE_HALF))
        is_small = builder.icmp_signed("<", magnitude, int32s(_FLOAT16_SMALLEST_NORMAL))
        fits = builder.icmp_signed("<", magnitude, int32s(_FLOAT16_OVERFLOW))
        result = builder.select(fits, builder.select(is_small, subnormal, normal), int32s(0x7C00))
        sign = builder.lshr(builder.xor(bits, magnitude), int32s(16))
        result = builder.select(is_nan, int32s(0x7E00), builder.or_(result, sign))
    return builder.trunc(result, ir.VectorType(ir.IntType(16), vector.type.count))


def _shift_rounding(builder: Any, bits: Any, shift: int) -> Any:
    """`bits >> shift`, rounded to the nearest integer and on a tie to the even one."""
    int32s = bits.type
    odd = builder.and_(builder.lshr(bits, int32s(shift)), int32s(1))
    return builder.lshr(builder.add(builder.add(bits, int32s((1 << (shift - 1)) - 1)), odd), int32s(shift))


def _vector_types(vector: Any) -> tuple[Any, Any]:
    return ir.VectorType(ir.IntType(32), vector.type.count), ir.VectorType(ir.FloatType(), vector.type.count)
