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
from regionops.runtime.cpu.instructions import (
    INT32,
    elements_in_line,
    emit_broadcast,
    emit_lane_sums,
    emit_load,
    emit_multiply_add,
    emit_no_unroll,
    emit_shuffle,
    emit_store,
)
from regionops.runtime.cpu.memory import CACHE_LINE

Pointer = Any
Vector = Any
Lowering = tuple[Any, Callable[..., Any]]
"""What defines an intrinsic: its signature, and the function that emits its instructions."""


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
def element_strides(_: Any, array: Any) -> Lowering:
    """The array's strides in elements. Dividing by `array.itemsize` would be a real division, at run time."""
    kind, shift = types.UniTuple(types.intp, array.ndim), (array.dtype.bitwidth // 8).bit_length() - 1

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        strides = cgutils.unpack_tuple(builder, context.make_array(array)(context, builder, values[0]).strides)
        return context.make_tuple(builder, kind, [builder.ashr(stride, stride.type(shift)) for stride in strides])

    return kind(array), emit


@intrinsic
def line_length(_: Any, pointer: Any) -> Lowering:
    """The number of elements in a cache line."""
    return types.intp(pointer), lambda *_: cgutils.intp_t(elements_in_line(pointer))


@intrinsic
def rest_of_line(_: Any, pointer: Any) -> Lowering:
    """The number of elements up to the next cache line boundary. The pointer must be aligned for its type."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rest = builder.and_(builder.neg(builder.ptrtoint(values[0], cgutils.intp_t)), cgutils.intp_t(CACHE_LINE - 1))
        return builder.udiv(rest, cgutils.intp_t(pointer.dtype.bitwidth // 8))

    return types.intp(pointer), emit


@intrinsic
def on_stack(_: Any, like: Any, count: Any) -> Lowering | None:
    """A stack array of `count` elements, until the calling function returns. `count` must be known at compile time."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        with builder.goto_entry_block():
            array = builder.alloca(context.get_data_type(like.dtype), count.literal_value)
            array.align = CACHE_LINE
        return array

    return like(like, count), emit


@intrinsic
def no_unroll(_: Any) -> Lowering:
    """Stop LLVM from unrolling the loop that calls this. It emits no instruction.

    An unrolled loop takes several branches to deal with a few iterations, and each can be mispredicted.
    """
    return types.void(), lambda context, builder, *_: emit_no_unroll(builder)


@intrinsic
def prefetch(_: Any, pointer: Any) -> Lowering:
    """Start loading a cache line. Any address is harmless."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INT32, INT32, INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for_reading, keep_close, as_data = INT32(0), INT32(3), INT32(1)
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
def gather(_: Any, pointer: Any, offset: Any, stride: Any, count: Any, like: VectorType) -> Lowering:
    """`load` for elements that lie `stride` apart. Lanes beyond the first `count` repeat the last of those."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = context.get_constant_null(VectorType(pointer.dtype, like.lanes))
        for lane, lane_pointer in enumerate(_lane_pointers(builder, values[:4], like.lanes)):
            vector = builder.insert_element(vector, builder.load(lane_pointer), INT32(lane))
        return halves.widen(builder, vector, pointer.dtype)

    return like(pointer, types.intp, types.intp, types.intp, like), emit


@intrinsic
def scatter(_: Any, pointer: Any, offset: Any, stride: Any, count: Any, vector: VectorType) -> Lowering:
    """The reverse of `gather`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        stored = halves.narrow(builder, values[4], pointer.dtype)
        for lane, lane_pointer in reversed(list(enumerate(_lane_pointers(builder, values[:4], vector.lanes)))):
            builder.store(builder.extract_element(stored, INT32(lane)), lane_pointer)

    return types.void(pointer, types.intp, types.intp, types.intp, vector), emit


def _lane_pointers(builder: Any, arguments: Any, lanes: int) -> list[Any]:
    pointer, offset, stride, count = arguments
    first, last = builder.gep(pointer, [offset]), builder.sub(count, count.type(1))
    indices = map(count.type, range(1, lanes))
    clipped = (builder.select(builder.icmp_signed("<", index, count), index, last) for index in indices)
    return [first, *(builder.gep(first, [builder.mul(index, stride)]) for index in clipped)]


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
            parts = [emit_shuffle(builder, side, side, range(first, first + like.lanes)) for side in values[:2]]
            product = builder.fmul(*parts, flags=["contract"])
            total = product if total is None else builder.fadd(total, product, flags=["contract"])
        return total

    return like(left, right, like), emit


@intrinsic
def add_dots(_: Any, vector: VectorType, others: Any, totals: VectorType) -> Lowering:
    """`totals[i] + dot(vector, others[i])` in each of four lanes, for a tuple of four `others`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        others = cgutils.unpack_tuple(builder, values[1])
        products = [builder.fmul(values[0], other, flags=["contract"]) for other in others]
        return builder.fadd(values[2], emit_lane_sums(builder, products))

    return totals(vector, others, totals), emit


@intrinsic
def lane_sum(_: Any, vector: VectorType) -> Lowering:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        total = builder.extract_element(values[0], INT32(0))
        for lane in range(1, vector.lanes):
            total = builder.fadd(total, builder.extract_element(values[0], INT32(lane)))
        return total

    return vector.element(vector), emit


@intrinsic
def where_greater(_: Any, left: VectorType, right: VectorType, chosen: Any, otherwise: Any) -> Lowering:
    """`chosen` in the lanes where `left > right`, and `otherwise` in the rest."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *values[:2]), *values[2:])

    return chosen(left, right, chosen, otherwise), emit


@intrinsic
def where_equal(_: Any, integers: VectorType, value: Any, chosen: VectorType, otherwise: VectorType) -> Lowering:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        wanted = emit_broadcast(builder, values[1], integers.lanes)
        return builder.select(builder.icmp_signed("==", values[0], wanted), *values[2:])

    return chosen(integers, integers.element, chosen, otherwise), emit


@intrinsic
def where_nan(_: Any, tested: VectorType, chosen: VectorType, otherwise: VectorType) -> Lowering:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(builder.fcmp_unordered("uno", values[0], values[0]), *values[1:])

    return chosen(tested, chosen, otherwise), emit
