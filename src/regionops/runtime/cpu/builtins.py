"""What kernels get in place of some of Python's builtins: the same results as Numba's own, in less compile time.

Numba compiles a whole function for `min`, `max` and `int`, for each combination of types.
"""

import operator
from collections.abc import Callable
from typing import Any

from numba import types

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
    return kind(kind), lambda context, builder, _, values: values[0]


REPLACEMENTS: dict[object, Callable[..., Any]] = {min: _min, max: _max, int: _int}
