"""Matrix products small enough for one core's cache, for kernels to call.

A BLAS would bring threads of its own, which fight with ours, and would choose the order of its sums by their
number. These products need no packing: they work on *tiles*, matrices whose rows are `PITCH` elements apart and
whose columns in use are a multiple of `PANEL`.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target

from regionops.runtime.cpu.instructions import (
    emit_broadcast,
    emit_lane_sums,
    emit_load,
    emit_multiply_add,
    emit_no_unroll,
    emit_store,
)
from regionops.runtime.cpu.jit import helper
from regionops.runtime.cpu.memory import CACHE_LINE
from regionops.runtime.cpu.simd import Lowering, Pointer, advance, intrinsic

PANEL = 16
# An odd number of cache lines, so that a column of a tile spreads over all of a cache's sets.
PITCH = 13 * PANEL

# A microkernel's accumulators fill the registers: 16 of 32 bytes, or 32 of 64 with AVX-512. On a Xeon with the latter,
# the larger blocks take `multiply` from 110 to 170 GFLOPS a core, and `add_dot_products` from 65 to 120.
_HAS_AVX_512 = "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2]
_REGISTER_BYTES = 64 if _HAS_AVX_512 else 32
_MAX_ROWS = 8 if _HAS_AVX_512 else 6
_BLOCK_LINES = (2, 1) if _HAS_AVX_512 else (1,)
"""The widths of `multiply`'s blocks, in cache lines. Each is used for as long as it fits, and then the next."""
_ROWS_IN_CACHE = 16  # of a tile: 13 KB in float32, which leaves most of the L1 cache to the other factor
# For AMD's cores, Numba 0.61's LLVM unrolls `multiply`'s largest block and spills its sums, which halves its speed.
_SPILLS_IF_UNROLLED = binding.llvm_version_info[0] <= 15


@helper
def multiply(
    left: Pointer, left_stride: int, right: Pointer, target: Pointer, rows: int, depth: int, columns: int, add: bool
) -> None:
    """Set the tile `target` to `left @ right`, or add that to it.

    `left` is any `(rows, depth)` matrix, and `right` is a `(depth, columns)` tile.
    """
    row = 0
    while row < rows:
        # Fewer than four rows leave AVX2's multipliers waiting for their own results.
        remaining = rows - row
        src, dst = advance(left, row * left_stride), advance(target, row * PITCH)
        arguments = src, left_stride, right, dst, depth, columns, add
        if remaining >= _MAX_ROWS and remaining != _MAX_ROWS + 2:
            row += _multiply_rows(_MAX_ROWS, arguments)
        elif remaining >= 4:
            row += _multiply_rows(4, arguments)
        elif remaining >= 2:
            row += _multiply_rows(2, arguments)
        else:
            row += _multiply_rows(1, arguments)


@helper
def add_dot_products(
    left: Pointer, right: Pointer, target: Pointer, target_stride: int, left_rows: int, right_rows: int, columns: int
) -> None:
    """Add `left @ right.T` of two tiles to `target`, which is any `(left_rows, right_rows)` matrix."""
    for first in range(0, right_rows, _ROWS_IN_CACHE):
        others, count = advance(right, first * PITCH), min(_ROWS_IN_CACHE, right_rows - first)
        row = 0
        while row < left_rows:
            remaining, dst = left_rows - row, advance(target, row * target_stride + first)
            arguments = advance(left, row * PITCH), others, dst, target_stride, count, columns
            if remaining >= 3 and remaining != 4:
                row += _dot_rows(3, arguments)
            elif remaining >= 2:
                row += _dot_rows(2, arguments)
            else:
                row += _dot_rows(1, arguments)


# The two microkernels are written as LLVM instructions because they are the same for any number of rows, and Numba
# has no list of vectors that stays in registers. Each returns its number of rows.


@intrinsic
def _multiply_rows(_: Any, rows: Any, arguments: Any) -> Lowering:
    element = arguments[0].dtype

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        left, left_stride, right, target, depth, columns, add = cgutils.unpack_tuple(builder, values[1])
        factors = [_row(builder, left, row, left_stride) for row in range(rows.literal_value)]

        def multiply_block(column: Any, lanes: int) -> None:
            totals = _accumulators(context, builder, element, lanes, len(factors))
            with cgutils.for_range(builder, depth) as loop:
                if _SPILLS_IF_UNROLLED and len(factors) == _MAX_ROWS:
                    emit_no_unroll(builder)
                vector = emit_load(builder, element, _row(builder, right, PITCH, loop.index), column, lanes)
                for weights, total in zip(factors, totals, strict=True):
                    factor = emit_broadcast(builder, builder.load(builder.gep(weights, [loop.index])), lanes)
                    _accumulate(builder, factor, vector, total)
            dsts = [_row(builder, target, row, _index(PITCH)) for row in range(len(totals))]
            with builder.if_else(add) as (adding, setting):
                for branch, write in (adding, _add_to), (setting, emit_store):
                    with branch:
                        for dst, total in zip(dsts, totals, strict=True):
                            write(builder, element, dst, column, builder.load(total))

        start = _index(0)
        for lines in _BLOCK_LINES:
            lanes = lines * CACHE_LINE * 8 // element.bitwidth
            stop = builder.sub(columns, builder.urem(builder.sub(columns, start), _index(lanes)))
            with cgutils.for_range_slice(builder, start, stop, _index(lanes)) as (column, _):
                multiply_block(column, lanes)
            start = stop
        return _index(len(factors))

    return types.intp(rows, arguments), emit


@intrinsic
def _dot_rows(_: Any, rows: Any, arguments: Any) -> Lowering:
    element, lanes = arguments[0].dtype, _REGISTER_BYTES * 8 // arguments[0].dtype.bitwidth

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        left, right, target, target_stride, count, columns = cgutils.unpack_tuple(builder, values[1])

        def add_block(first: Any, size: int) -> None:
            others = _row(builder, right, PITCH, first)
            totals = [_accumulators(context, builder, element, lanes, size) for _ in range(rows.literal_value)]
            with cgutils.for_range_slice(builder, _index(0), columns, _index(lanes)) as (column, _):
                vectors = [_tile_vector(builder, element, left, row, column, lanes) for row in range(len(totals))]
                for other in range(size):
                    factor = _tile_vector(builder, element, others, other, column, lanes)
                    for vector, sums in zip(vectors, totals, strict=True):
                        _accumulate(builder, factor, vector, sums[other])
            for row, sums in enumerate(totals):
                dst = _row(builder, target, row, target_stride)
                _add_to(builder, element, dst, first, emit_lane_sums(builder, [*map(builder.load, sums)]))

        in_fours = builder.and_(count, _index(-4))
        for start, stop, size in (_index(0), in_fours, 4), (in_fours, count, 1):
            with cgutils.for_range_slice(builder, start, stop, _index(size)) as (first, _):
                add_block(first, size)
        return _index(rows.literal_value)

    return types.intp(rows, arguments), emit


def _index(value: int) -> Any:
    return cgutils.intp_t(value)


def _row(builder: Any, pointer: Any, constant: int, variable: Any) -> Any:
    """The pointer, advanced by the product of a row's number and the stride between rows, in either order."""
    return builder.gep(pointer, [builder.mul(_index(constant), variable)])


def _tile_vector(builder: Any, element: Any, tile: Any, row: int, column: Any, lanes: int) -> Any:
    return emit_load(builder, element, _row(builder, tile, row, _index(PITCH)), column, lanes)


def _accumulators(context: Any, builder: Any, element: Any, lanes: int, count: int) -> list[Any]:
    """Variables that start as zeros, and that LLVM will keep in registers."""
    zeros = ir.VectorType(context.get_value_type(element), lanes)(None)
    return [cgutils.alloca_once_value(builder, zeros) for _ in range(count)]


def _accumulate(builder: Any, left: Any, right: Any, total: Any) -> None:
    builder.store(emit_multiply_add(builder, left, right, builder.load(total)), total)


def _add_to(builder: Any, element: Any, pointer: Any, offset: Any, vector: Any) -> None:
    before = emit_load(builder, element, pointer, offset, vector.type.count)
    emit_store(builder, element, pointer, offset, builder.fadd(before, vector))
