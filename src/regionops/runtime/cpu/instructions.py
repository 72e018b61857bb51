"""The LLVM vector instructions that intrinsics emit at compile time. `stored` is the Numba type in memory."""

from typing import Any

from llvmlite import ir
from numba import types

from regionops.runtime.cpu import halves
from regionops.runtime.cpu.memory import CACHE_LINE

INT32 = ir.IntType(32)
_FLOATS = {types.float32: ir.FloatType(), types.float64: ir.DoubleType()}


def elements_in_line(pointer: Any) -> int:
    return int(8 * CACHE_LINE // pointer.dtype.bitwidth)


def emit_no_unroll(builder: Any) -> None:
    nothing = ir.InlineAsm(ir.FunctionType(ir.VoidType(), []), "", "", side_effect=True)
    builder.call(nothing, [], attrs=("convergent", "nounwind"))


def emit_shuffle(builder: Any, left: Any, right: Any, lanes: list[int] | range) -> Any:
    return builder.shuffle_vector(left, right, ir.Constant(ir.VectorType(INT32, len(lanes)), list(lanes)))


def emit_interleaved(builder: Any, left: Any, right: Any, run: int) -> list[Any]:
    """Runs of one or two lanes from `left` and `right` by turns.

    The first result takes the lower half of each group of four lanes, and the second the upper half.
    """
    lanes = left.type.count
    pattern = (0, lanes, 1, lanes + 1) if run == 1 else (0, 1, lanes, lanes + 1)
    starts = [group + start for group in range(0, lanes, 4) for start in pattern]
    return [emit_shuffle(builder, left, right, [start + half for start in starts]) for half in (0, 2)]


def emit_broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    vector = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, lanes), None), scalar, INT32(0))
    return emit_shuffle(builder, vector, vector, [0] * lanes)


def emit_multiply_add(builder: Any, left: Any, right: Any, total: Any) -> Any:
    return builder.fadd(builder.fmul(left, right, flags=["contract"]), total, flags=["contract"])


def emit_lane_sums(builder: Any, vectors: list[Any]) -> Any:
    """A vector with the sum of each of one or four vectors, whose lanes are a power of two.

    Four are merged by shuffles that stay within groups of four lanes, which are the cheapest.
    """

    def folded(vector: Any, lanes: int) -> Any:
        while (half := vector.type.count // 2) >= lanes:
            low, high = (emit_shuffle(builder, vector, vector, range(start, start + half)) for start in (0, half))
            vector = builder.fadd(low, high, flags=["contract"])
        return vector

    def merged(left: Any, right: Any, run: int) -> Any:
        """Runs of lanes that come from `left` and `right` by turns, each the sum of two runs."""
        lanes = left.type.count
        if lanes == run:
            return emit_shuffle(builder, left, right, range(2 * lanes))
        return builder.fadd(*emit_interleaved(builder, left, right, run))

    if len(vectors) == 1:
        return folded(vectors[0], 1)
    first, second, third, fourth = (folded(vector, 8) for vector in vectors)
    return folded(merged(merged(first, second, 1), merged(third, fourth, 1), 2), 4)


def emit_load(builder: Any, stored: Any, pointer: Any, offset: Any, lanes: int) -> Any:
    vector = builder.load(emit_vector_pointer(builder, stored, pointer, offset, lanes), align=1)
    return halves.widen(builder, vector, stored)


def emit_vector_pointer(builder: Any, stored: Any, pointer: Any, offset: Any, lanes: int) -> Any:
    element = ir.IntType(stored.bitwidth) if stored in types.integer_domain else _FLOATS[stored]
    return builder.bitcast(builder.gep(pointer, [offset]), ir.VectorType(element, lanes).as_pointer())


def emit_store(builder: Any, stored: Any, pointer: Any, offset: Any, vector: Any) -> Any:
    vector = halves.narrow(builder, vector, stored)
    return builder.store(vector, builder.bitcast(builder.gep(pointer, [offset]), vector.type.as_pointer()), align=1)
