"""What `min`, `max`, `int` and `range` mean in kernels: narrower than in Numba, and quicker to compile.

Numba compiles a whole function for each of the first three, for each combination of types. Here they take scalars, and
`min` and `max` exactly two. Numba's `range` emits a hundred instructions a loop, nearly a third of a kernel's.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model

from regionops.runtime.cpu.simd import Lowering, intrinsic


def _extreme(compare: Callable[[Any, Any], Any], kind: Any) -> Lowering:
    """As in Python, the first argument wins unless the second beats it, which decides what becomes of a NaN."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first, second = values
        second_wins = context.get_function(compare, types.boolean(kind, kind))(builder, (second, first))
        return builder.select(second_wins, second, first)

    return kind(kind, kind), emit


@intrinsic
def _min(typing: Any, first: Any, second: Any) -> Lowering:
    return _extreme(operator.lt, typing.unify_types(types.unliteral(first), types.unliteral(second)))


@intrinsic
def _max(typing: Any, first: Any, second: Any) -> Lowering:
    return _extreme(operator.gt, typing.unify_types(types.unliteral(first), types.unliteral(second)))


@intrinsic
def _int(_: Any, value: Any) -> Lowering:
    kind = types.unliteral(value) if isinstance(value, types.Integer) else types.intp
    return kind(kind), lambda context, builder, _, values: values[0]  # Numba casts arguments to the signature's types


class _Range(types.SimpleIteratorType):  # type: ignore[misc]
    """A `range` for one `for` loop, whose step is not zero. It holds a pointer to its next value, its stop and step."""


class _RangeModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _Range) -> None:
        index = cgutils.intp_t
        super().__init__(manager, kind, ir.LiteralStructType([index.as_pointer(), index, index]))


register_model(_Range)(_RangeModel)
_RANGE = _Range("regionops_range", types.intp)


@intrinsic
def _range(_: Any, *bounds: Any) -> Lowering | None:
    if not all(isinstance(bound, types.Integer) for bound in bounds):
        return None

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given = cgutils.unpack_tuple(builder, values[0])
        start, stop = given[:2] if len(given) > 1 else (cgutils.intp_t(0), given[0])
        step = given[2] if len(given) > 2 else cgutils.intp_t(1)
        return cgutils.pack_struct(builder, [cgutils.alloca_once_value(builder, start), stop, step])

    return _RANGE(types.StarArgTuple.from_types([types.intp] * len(bounds))), emit


def _emit_next(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """The next value, and whether the loop goes on."""
    counter, stop, step = cgutils.unpack_tuple(builder, values[0], 3)
    value = builder.load(counter)
    builder.store(builder.add(value, step, flags=["nsw"]), counter)
    rises = builder.icmp_signed(">", step, step.type(0))
    is_valid = builder.select(rises, builder.icmp_signed("<", value, stop), builder.icmp_signed(">", value, stop))
    return cgutils.pack_struct(builder, [value, is_valid])


lower_builtin("iternext", _Range)(_emit_next)

REPLACEMENTS: dict[object, Callable[..., Any]] = {min: _min, max: _max, int: _int, range: _range}
