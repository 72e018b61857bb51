"""Arithmetic that rounds exactly as it is written, on floats and vectors alike.

Importing this gives vectors `+`, `-`, `*` and `/`. A scalar that meets a vector is broadcast to every lane.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable

from regionops.runtime import exponential
from regionops.runtime.cpu.instructions import emit_broadcast
from regionops.runtime.cpu.simd import Lowering, VectorType, intrinsic


def _result_type(left: Any, right: Any) -> Any:
    return right if isinstance(right, VectorType) else left


def _operands(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    """Both values in the type of `_result_type`. A literal such as 0 does not widen the other side."""
    kind = _result_type(*signature.args)

    def converted(value: Any, given: Any) -> Any:
        if isinstance(kind, VectorType) and not isinstance(given, VectorType):
            return emit_broadcast(builder, context.cast(builder, value, given, kind.element), kind.lanes)
        return context.cast(builder, value, given, kind)

    return [*map(converted, values, signature.args)]


def _define_operator(function: Callable[[Any, Any], Any], instruction: str) -> None:
    def infer(left: Any, right: Any) -> Any:
        kind = _result_type(left, right)
        return kind if isinstance(kind, VectorType) else None

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return getattr(builder, instruction)(*_operands(context, builder, signature, values))

    type_callable(function)(lambda _: infer)
    for kinds in (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType):
        lower_builtin(function, *kinds)(emit)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def _limit(comparison: str, value: Any, bound: Any) -> Lowering:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit_limit(builder, comparison, *_operands(context, builder, signature, values))

    return _result_type(value, bound)(value, bound), emit


def _emit_limit(builder: Any, comparison: str, value: Any, bound: Any) -> Any:
    return builder.select(builder.fcmp_ordered(comparison, value, bound), bound, value)


@intrinsic
def at_least(_: Any, value: Any, lowest: Any) -> Lowering:
    """Clamp from below. A NaN value stays NaN, and a NaN bound has no effect."""
    return _limit("<", value, lowest)


@intrinsic
def at_most(_: Any, value: Any, highest: Any) -> Lowering:
    """Clamp from above. A NaN value stays NaN, and a NaN bound has no effect."""
    return _limit(">", value, highest)


@intrinsic
def clip(_: Any, value: Any, lowest: Any, highest: Any) -> Lowering:
    """`at_most(at_least(value, lowest), highest)` for a scalar, in its type."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit_limit(builder, ">", _emit_limit(builder, "<", values[0], values[1]), values[2])

    return value(value, value, value), emit


@intrinsic
def as_type_of(_: Any, value: Any, like: Any) -> Lowering:
    return like(like, like), lambda context, builder, _, values: values[0]  # Numba casts to the signature's types


def _llvm_function(name: str, vector: VectorType, arguments: int) -> Lowering:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(values[0].type, [value.type for value in values])
        full_name = f"llvm.{name}.v{vector.lanes}f{vector.element.bitwidth}"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, full_name), values)

    return vector(*[vector] * arguments), emit


@intrinsic
def floor(_: Any, vector: VectorType) -> Lowering:
    return _llvm_function("floor", vector, 1)


@intrinsic
def fused_multiply_add(_: Any, left: VectorType, right: VectorType, total: VectorType) -> Lowering:
    """`left * right + total`, rounded once if the processor can. `simd.multiply_add` leaves LLVM free not to."""
    return _llvm_function("fmuladd", left, 3)


@intrinsic
def flat_index(_: Any, rows: VectorType, columns: VectorType, width: Any, first: Any) -> Lowering:
    """`first + rows * width + columns` as int32, from floats that are rounded towards zero and must fit."""
    kind = VectorType(types.int32, rows.lanes)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        row, column = (builder.fptosi(value, context.get_value_type(kind)) for value in values[:2])
        stride, start = (emit_broadcast(builder, value, rows.lanes) for value in values[2:])
        return builder.add(builder.add(builder.mul(row, stride), column), start)

    return kind(rows, columns, types.int32, types.int32), emit


def _lanes_where(compare: Callable[..., Any], vector: VectorType, scalar: Any) -> Lowering:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        flags = compare(builder, *_operands(context, builder, signature, values))
        return builder.zext(builder.bitcast(flags, ir.IntType(vector.lanes)), ir.IntType(64))

    return types.int64(vector, scalar), emit


@intrinsic
def lanes_above(_: Any, floats: VectorType, bound: Any) -> Lowering:
    """A bitmask of the lanes that are greater than `bound`."""
    return _lanes_where(lambda builder, *sides: builder.fcmp_ordered(">", *sides), floats, bound)


@intrinsic
def lanes_below(_: Any, floats: VectorType, bound: Any) -> Lowering:
    return _lanes_where(lambda builder, *sides: builder.fcmp_ordered("<", *sides), floats, bound)


@intrinsic
def lanes_equal(_: Any, integers: VectorType, value: Any) -> Lowering:
    """A bitmask of the lanes that hold `value`."""
    return _lanes_where(lambda builder, *sides: builder.icmp_signed("==", *sides), integers, value)


@intrinsic
def lowest_bit(_: Any, mask: Any) -> Lowering:
    """The position of the lowest bit that is set."""
    return types.int64(types.int64), lambda context, builder, _, values: builder.cttz(values[0], cgutils.false_bit)


@intrinsic
def to_bits(_: Any, value: Any) -> Lowering:
    """A float's bits, as a signed integer of its width."""
    kind = types.Integer.from_bitwidth(value.bitwidth)
    return kind(value), lambda context, builder, _, values: builder.bitcast(values[0], context.get_value_type(kind))


@intrinsic
def from_bits(_: Any, bits: Any) -> Lowering:
    kind = types.float32 if bits.bitwidth == 32 else types.float64
    return kind(bits), lambda context, builder, _, values: builder.bitcast(values[0], context.get_value_type(kind))


@intrinsic
def exp(_: Any, value: Any) -> Lowering:
    """The exponential of `regionops.runtime.exponential`. Loops that call it can be vectorised."""
    constants = exponential.FLOAT32 if value.bitwidth == 32 else exponential.FLOAT64

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        real, integer = values[0].type, ir.IntType(value.bitwidth)
        floor = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(real, [real]), f"llvm.floor.f{value.bitwidth}"
        )
        is_nan = builder.fcmp_unordered("uno", values[0], values[0])
        x = builder.select(is_nan, real(0), values[0])
        x = _emit_limit(builder, ">", x, real(constants.limit))
        x = _emit_limit(builder, "<", x, real(-constants.limit))

        k = builder.call(floor, [builder.fadd(builder.fmul(x, real(exponential.LOG2_E)), real(0.5))])
        r = builder.fsub(x, builder.fmul(k, real(constants.ln_2_high)))
        r = builder.fsub(r, builder.fmul(k, real(constants.ln_2_low)))
        series = real(constants.series[0])
        for coefficient in constants.series[1:]:
            series = builder.fadd(builder.fmul(series, r), real(coefficient))
        result = builder.fadd(builder.fadd(builder.fmul(builder.fmul(r, r), series), r), real(1))

        # In two steps, since 2^k alone may overflow or underflow where the result does not.
        exponent = builder.fptosi(k, ir.IntType(32))
        first = builder.ashr(exponent, exponent.type(1))
        for part in first, builder.sub(exponent, first):
            biased = builder.zext(builder.add(part, part.type(constants.exponent_bias)), integer)
            result = builder.fmul(result, builder.bitcast(builder.shl(biased, integer(constants.mantissa_bits)), real))
        return builder.select(is_nan, values[0], result)

    return value(value), emit
