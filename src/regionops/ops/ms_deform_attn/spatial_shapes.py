"""`spatial_shapes`, from the forms in which users bring it to one array beside the value."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from regionops.core.check import Check
from regionops.core.namespace import Array
from regionops.core.sizes import as_size, known
from regionops.frameworks.base import Framework, check_unmasked
from regionops.ops.common import arguments
from regionops.ops.common.maps import MAX_MAP_SIDE

Pairs = tuple[tuple[Any, ...], ...]


def as_array(check: Check, given: Any, framework: Framework, value: Array) -> Array:
    """`(L, 2)` integers on the device of `value`. They are checked against it if reading them takes no wait."""
    operator = check.operator
    if not isinstance(given, (list, tuple)):
        check_unmasked(operator, "spatial_shapes", given)
        array = given if isinstance(given, np.ndarray) else framework.adopt(given)
        if array is None:
            raise _wrong_form(operator, framework, given)
        given = framework.peek_list(array)
        if given is None:
            return arguments.whole(operator, "spatial_shapes", framework.from_host(array, value), framework)
        if len(array.shape) != 2 or array.shape[1] != 2:
            check.fail("spatial_shapes must have shape (levels, 2)", tuple(array.shape))

    pairs = _plain_pairs(given)
    if not pairs:
        if not given or not all(map(_is_pair, given)):
            raise _wrong_form(operator, framework, given)
        pairs = tuple([(_side(operator, pair[0], framework), _side(operator, pair[1], framework)) for pair in given])
        if not known(*[side for pair in pairs for side in pair]):
            return framework.namespace.constant(pairs, "int64", value)
    _check_pairs(check, pairs, value)
    return framework.table(pairs, value)


def _plain_pairs(given: Sequence[Any]) -> Pairs:
    """Empty unless all are pairs of ints. This is the usual case, which needs no conversion of each side."""
    for pair in given:
        if not isinstance(pair, (list, tuple)) or len(pair) != 2 or not (type(pair[0]) is type(pair[1]) is int):
            return ()
    return tuple([(height, width) for height, width in given])


def _is_pair(pair: Any) -> bool:
    if isinstance(pair, (list, tuple)) or hasattr(pair, "as_list"):  # which TensorFlow's shapes have
        return len(pair) == 2
    return tuple(getattr(pair, "shape", ())) == (2,)


def _side(operator: str, side: Any, framework: Framework) -> Any:
    """An int. A size that is being traced, or an element of an array on a GPU, is left unread."""
    xp = framework.namespace
    if xp.is_size(side):
        return side
    array = None if isinstance(side, np.ndarray) else framework.adopt(side)
    if array is not None and not len(array.shape) and arguments.is_integer(xp.dtype(array)):
        seen = framework.peek_list(array)
        return array if seen is None else seen
    return arguments.integer(operator, "each side in spatial_shapes", side)


def _check_pairs(check: Check, pairs: Pairs, value: Array) -> None:
    total = 0
    for height, width in pairs:
        if not (0 < height <= MAX_MAP_SIDE and 0 < width <= MAX_MAP_SIDE):
            check.fail(f"each side in spatial_shapes must be between 1 and {MAX_MAP_SIDE}", list(pairs))
        total += height * width
    shape = check.shape_of(value)
    if len(shape) != 4:
        check.shape("value", value, "N", "S", "heads", "channels")
    if not isinstance(shape[1], int) or shape[1] != total:
        rule = f"value must have the {total} pixels that spatial_shapes add up to"
        check.require(as_size(shape[1]) == total, rule, shape[1])


def _wrong_form(operator: str, framework: Framework, given: Any) -> TypeError:
    return TypeError(
        f"{operator}: spatial_shapes must be a list of (height, width), one for each level, "
        f"or a {framework.name} array of them, got {given!r}"
    )
