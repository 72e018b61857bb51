"""Intrinsics that copy a vector, a transposed square or a cache line, and convert between any two float types."""

from typing import Any

from llvmlite import ir
from numba import types

from regionops.runtime.cpu import halves
from regionops.runtime.cpu.instructions import (
    INT32,
    elements_in_line,
    emit_interleaved,
    emit_load,
    emit_shuffle,
    emit_store,
    emit_vector_pointer,
)
from regionops.runtime.cpu.memory import CACHE_LINE
from regionops.runtime.cpu.simd import Lowering, intrinsic

TRANSPOSE_SIDE = 8
WIDE_SIDE = 16
"""The side of a square whose float32 rows and columns are whole cache lines."""


@intrinsic
def move(_: Any, source: Any, target: Any, lanes: Any) -> Lowering | None:
    """Copy `lanes` adjacent elements. `lanes` must be known at compile time."""
    if not isinstance(lanes, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        vector = emit_load(builder, source.dtype, values[0], INT32(0), lanes.literal_value)
        emit_store(builder, target.dtype, values[1], INT32(0), vector)

    return types.void(source, target, lanes), emit


@intrinsic
def move_transposed(_: Any, source: Any, source_stride: Any, target: Any, target_stride: Any) -> Lowering:
    """Copy an 8×8 square whose rows are `source_stride` apart to one whose columns are `target_stride` apart."""
    return _transposition(source, target, TRANSPOSE_SIDE)


@intrinsic
def move_wide_transposed(_: Any, source: Any, source_stride: Any, target: Any, target_stride: Any) -> Lowering:
    return _transposition(source, target, WIDE_SIDE)


def _transposition(source: Any, target: Any, lanes: int) -> Lowering:
    """Load four elements at a time straight into their lanes of a vector.

    That leaves only shuffles within groups of four lanes, which are cheap for registers of any width.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def lines(pointer: Any, stride: Any) -> list[Any]:
            """LLVM would keep an offset for each line, and run out of registers. Four lines can share a base."""
            offsets = [builder.mul(stride, stride.type(line)) for line in range(5)]
            bases = [_opaque(builder, pointer)]
            while len(bases) < lanes // 4:
                bases.append(_opaque(builder, builder.gep(bases[-1], offsets[4:])))
            return [builder.gep(base, [offset]) for base in bases for offset in offsets[:4]]

        def joined(rows: list[Any], column: int) -> Any:
            """Four elements of each row."""
            if len(rows) == 1:
                return builder.load(emit_vector_pointer(builder, source.dtype, rows[0], INT32(column), 4), align=1)
            half = len(rows) // 2
            return emit_shuffle(builder, joined(rows[:half], column), joined(rows[half:], column), range(4 * len(rows)))

        rows, targets = lines(*values[:2]), iter(lines(*values[2:]))
        for first in range(0, lanes, 4):
            parts = [joined(rows[row::4], first) for row in range(4)]
            upper, lower = (emit_interleaved(builder, parts[row], parts[row + 1], 1) for row in (0, 2))
            for left, right in zip(upper, lower, strict=True):
                for column in emit_interleaved(builder, left, right, 2):
                    converted = halves.widen(builder, column, source.dtype)
                    emit_store(builder, target.dtype, next(targets), INT32(0), converted)

    return types.void(source, types.intp, target, types.intp), emit


@intrinsic
def stream_line(_: Any, source: Any, target: Any) -> Lowering:
    """Fill the cache line that starts at `target` with a non-temporal store, which neither reads nor caches it.

    Other threads see it after this one's next locked instruction, as when it takes the GIL.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        vector = emit_load(builder, source.dtype, values[0], INT32(0), elements_in_line(target))
        stored = emit_store(builder, target.dtype, values[1], INT32(0), vector)
        stored.align = CACHE_LINE
        stored.set_metadata("nontemporal", builder.module.add_metadata([INT32(1)]))

    return types.void(source, target), emit


def _opaque(builder: Any, value: Any) -> Any:
    """The same value, passed through empty inline assembly so that LLVM cannot see where it came from."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=r,0", [value], side_effect=False)
