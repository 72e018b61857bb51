"""Pointers and explicit vectors for Numba.

A vector has any number of lanes; LLVM spreads it over as many registers as the processor needs. Offsets count
elements and are not checked. Loads and stores convert between a vector's type and the 16-bit floats in memory.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as numba_intrinsic
from numba.extending import models, register_model

from regionops.runtime.cpu import halves

Pointer = Any
Vector = Any
Lowering = tuple[Any, Callable[..., Any]]
"""What defines an intrinsic: its signature, and the function that emits its instructions."""

TRANSPOSE_SIDE = 8

_INT32 = ir.IntType(32)


def intrinsic(definition: Callable[..., Lowering | None]) -> Callable[..., Any]:
    compiled: Callable[..., Any] = numba_intrinsic(prefer_literal=True)(definition)
    return compiled


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"Vector({element}, {lanes})")


class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: VectorType) -> None:
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


register_model(VectorType)(_VectorModel)


@intrinsic
def address(_: Any, array: Any) -> Lowering:
    """A pointer to the array's first element. Indexing it skips the test for negative indices."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.make_array(array)(context, builder, values[0]).data

    return types.CPointer(array.dtype)(array), emit


@intrinsic
def advance(_: Any, pointer: Any, offset: Any) -> Lowering:
    return pointer(pointer, types.intp), lambda context, builder, _, values: builder.gep(values[0], values[1:])


@intrinsic
def prefetch(_: Any, pointer: Any) -> Lowering:
    """Start loading a cache line. Any address is harmless."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for_reading, keep_close, as_data = _INT32(0), _INT32(3), _INT32(1)
        builder.call(function, [builder.bitcast(values[0], cgutils.voidptr_t), for_reading, keep_close, as_data])

    return types.void(pointer), emit


@intrinsic
def zeros(_: Any, pointer: Any, lanes: Any) -> Lowering | None:
    """A vector of the pointer's element type. `lanes` must be known at compile time."""
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    vector = VectorType(pointer.dtype, lanes.literal_value)
    return vector(pointer, lanes), lambda context, *_: context.get_constant_null(vector)


@intrinsic
def full(_: Any, like: VectorType, value: Any) -> Lowering:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit_broadcast(builder, values[1], like.lanes)

    return like(like, like.element), emit


@intrinsic
def load(_: Any, pointer: Any, offset: Any, like: VectorType) -> Lowering:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit_load(builder, pointer.dtype, values[0], values[1], like.lanes)

    return like(pointer, types.intp, like), emit


@intrinsic
def store(_: Any, pointer: Any, offset: Any, vector: VectorType) -> Lowering:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        emit_store(builder, pointer.dtype, *values)

    return types.void(pointer, types.intp, vector), emit


@intrinsic
def gather(_: Any, pointer: Any, offset: Any, step: Any, count: Any, like: VectorType) -> Lowering:
    """`load` for elements that lie `step` apart. Lanes beyond the first `count` repeat the last of those."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = context.get_constant_null(VectorType(pointer.dtype, like.lanes))
        for lane, place in enumerate(_places(builder, values[:4], like.lanes)):
            vector = builder.insert_element(vector, builder.load(place), _INT32(lane))
        return halves.widen(builder, vector, pointer.dtype)

    return like(pointer, types.intp, types.intp, types.intp, like), emit


@intrinsic
def scatter(_: Any, pointer: Any, offset: Any, step: Any, count: Any, vector: VectorType) -> Lowering:
    """The reverse of `gather`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        stored = halves.narrow(builder, values[4], pointer.dtype)
        for lane, place in reversed(list(enumerate(_places(builder, values[:4], vector.lanes)))):
            builder.store(builder.extract_element(stored, _INT32(lane)), place)

    return types.void(pointer, types.intp, types.intp, types.intp, vector), emit


def _places(builder: Any, arguments: Any, lanes: int) -> list[Any]:
    pointer, offset, step, count = arguments
    first, last = builder.gep(pointer, [offset]), builder.sub(count, count.type(1))
    numbers = map(count.type, range(1, lanes))
    clipped = (builder.select(builder.icmp_signed("<", number, count), number, last) for number in numbers)
    return [first, *(builder.gep(first, [builder.mul(number, step)]) for number in clipped)]


@intrinsic
def multiply_add(_: Any, factor: Any, vector: VectorType, total: VectorType) -> Lowering:
    """`factor * vector + total`, fused where the processor can. `factor` is a scalar or a vector."""
    is_vector = isinstance(factor, VectorType)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        factors = values[0] if is_vector else emit_broadcast(builder, values[0], vector.lanes)
        return emit_multiply_add(builder, factors, *values[1:])

    return vector(vector if is_vector else vector.element, vector, vector), emit


@intrinsic
def folded_product(_: Any, left: VectorType, right: VectorType, like: VectorType) -> Lowering:
    """The lanes' products, added up until only as many are left as `like` has."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        total = None
        for first in range(0, left.lanes, like.lanes):
            parts = [_shuffle(builder, side, side, range(first, first + like.lanes)) for side in values[:2]]
            product = builder.fmul(*parts, flags=["contract"])
            total = product if total is None else builder.fadd(total, product, flags=["contract"])
        return total

    return like(left, right, like), emit


@intrinsic
def add_dots(_: Any, vector: VectorType, others: Any, totals: VectorType) -> Lowering:
    """Each lane of `totals`, plus the dot product of `vector` with that one of a tuple of four others."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        others = cgutils.unpack_tuple(builder, values[1])
        products = [builder.fmul(values[0], other, flags=["contract"]) for other in others]
        return builder.fadd(values[2], emit_lane_sums(builder, products))

    return totals(vector, others, totals), emit


@intrinsic
def lane_sum(_: Any, vector: VectorType) -> Lowering:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        total = builder.extract_element(values[0], _INT32(0))
        for lane in range(1, vector.lanes):
            total = builder.fadd(total, builder.extract_element(values[0], _INT32(lane)))
        return total

    return vector.element(vector), emit


@intrinsic
def where_greater(_: Any, left: VectorType, right: VectorType, chosen: Any, otherwise: Any) -> Lowering:
    """`chosen` in the lanes where `left > right`, and `otherwise` in the rest."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *values[:2]), *values[2:])

    return chosen(left, right, chosen, otherwise), emit


@intrinsic
def where_nan(_: Any, tested: VectorType, chosen: VectorType, otherwise: VectorType) -> Lowering:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(builder.fcmp_unordered("uno", values[0], values[0]), *values[1:])

    return chosen(tested, chosen, otherwise), emit


@intrinsic
def move(_: Any, source: Any, target: Any, lanes: Any) -> Lowering | None:
    """Copy `lanes` adjacent elements. `lanes` must be known at compile time."""
    if not isinstance(lanes, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        vector = emit_load(builder, source.dtype, values[0], _INT32(0), lanes.literal_value)
        emit_store(builder, target.dtype, values[1], _INT32(0), vector)

    return types.void(source, target, lanes), emit


@intrinsic
def move_transposed(_: Any, source: Any, source_step: Any, target: Any, target_step: Any) -> Lowering:
    """Copy an 8×8 square whose rows are `source_step` apart to one whose columns are `target_step` apart."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def offsets(step: Any) -> list[Any]:
            return [builder.mul(step, cgutils.intp_t(row)) for row in range(TRANSPOSE_SIDE)]

        rows = [emit_load(builder, source.dtype, values[0], at, TRANSPOSE_SIDE) for at in offsets(values[1])]
        # Each round exchanges the off-diagonal corners of squares twice the size of the last round's.
        for size in (1, 2, 4):
            upper = [lane + TRANSPOSE_SIDE - size if lane & size else lane for lane in range(TRANSPOSE_SIDE)]
            lower = [lane + size for lane in upper]
            for row in range(TRANSPOSE_SIDE):
                if not row & size:
                    pair = rows[row], rows[row + size]
                    rows[row], rows[row + size] = (_shuffle(builder, *pair, upper), _shuffle(builder, *pair, lower))
        for column, at in zip(rows, offsets(values[3]), strict=True):
            emit_store(builder, target.dtype, values[2], at, column)

    return types.void(source, types.intp, target, types.intp), emit


def _shuffle(builder: Any, left: Any, right: Any, lanes: list[int] | range) -> Any:
    return builder.shuffle_vector(left, right, ir.Constant(ir.VectorType(_INT32, len(lanes)), list(lanes)))


def emit_broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    vector = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, lanes), None), scalar, _INT32(0))
    return _shuffle(builder, vector, vector, [0] * lanes)


def emit_multiply_add(builder: Any, left: Any, right: Any, total: Any) -> Any:
    return builder.fadd(builder.fmul(left, right, flags=["contract"]), total, flags=["contract"])


def emit_lane_sums(builder: Any, vectors: list[Any]) -> Any:
    """A vector with the sum of each of one or four vectors, whose lanes are a power of two.

    Four are merged by shuffles that stay within groups of four lanes, which are the cheapest.
    """

    def folded(vector: Any, lanes: int) -> Any:
        while (half := vector.type.count // 2) >= lanes:
            low, high = (_shuffle(builder, vector, vector, range(start, start + half)) for start in (0, half))
            vector = builder.fadd(low, high, flags=["contract"])
        return vector

    def merged(left: Any, right: Any, run: int) -> Any:
        """Runs of lanes that come from `left` and `right` by turns, each the sum of two runs."""
        lanes = left.type.count
        if lanes == run:
            return _shuffle(builder, left, right, range(2 * lanes))
        starts = (0, lanes, 1, lanes + 1) if run == 1 else (0, 1, lanes, lanes + 1)
        low = [group + start for group in range(0, lanes, 4) for start in starts]
        high = [lane + 2 for lane in low]
        return builder.fadd(_shuffle(builder, left, right, low), _shuffle(builder, left, right, high))

    if len(vectors) == 1:
        return folded(vectors[0], 1)
    first, second, third, fourth = (folded(vector, 8) for vector in vectors)
    return folded(merged(merged(first, second, 1), merged(third, fourth, 1), 2), 4)


def emit_load(builder: Any, stored: Any, pointer: Any, offset: Any, lanes: int) -> Any:
    element = ir.IntType(stored.bitwidth) if stored in types.integer_domain else _FLOATS[stored]
    place = builder.bitcast(builder.gep(pointer, [offset]), ir.VectorType(element, lanes).as_pointer())
    return halves.widen(builder, builder.load(place, align=1), stored)


def emit_store(builder: Any, stored: Any, pointer: Any, offset: Any, vector: Any) -> None:
    vector = halves.narrow(builder, vector, stored)
    builder.store(vector, builder.bitcast(builder.gep(pointer, [offset]), vector.type.as_pointer()), align=1)


_FLOATS = {types.float32: ir.FloatType(), types.float64: ir.DoubleType()}
