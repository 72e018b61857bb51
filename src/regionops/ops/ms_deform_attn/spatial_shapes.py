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
from regionops.ops.ms_deform_attn.shapes import USUAL_NAMES, Names

Pairs = tuple[tuple[Any, ...], ...]


def as_spatial_shapes(
    check: Check, given: Any, framework: Framework, value: Array, names: Names = USUAL_NAMES
) -> Array:
    """`(L, 2)` integers on the device of `value`. They are checked against it if reading them takes no wait."""
    operator = check.operator
    if not isinstance(given, (list, tuple)):
        check_unmasked(operator, names.shapes, given)
        array = given if isinstance(given, np.ndarray) else framework.adopt(given)
        if array is None:
            raise _wrong_form(operator, names, framework, given)
        given = framework.peek_list(array)
        if given is None:
            return arguments.whole(operator, names.shapes, framework.from_host(array, value), framework)
        if len(array.shape) != 2 or array.shape[1] != 2:
            check.fail(f"{names.shapes} must have shape (levels, 2)", tuple(array.shape))

    pairs = _plain_pairs(given)
    if not pairs:
        if not given or not all(map(_is_pair, given)):
            raise _wrong_form(operator, names, framework, given)
        pairs = tuple([tuple([_side(operator, names, pair[axis], framework) for axis in (0, 1)]) for pair in given])
        if not known(*[side for pair in pairs for side in pair]):
            return framework.namespace.constant(pairs, "int64", value)
    _check_pairs(check, names, pairs, value)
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


def _side(operator: str, names: Names, side: Any, framework: Framework) -> Any:
    """An int. A size that is being traced, or an element of an array on a GPU, is left unread."""
    xp = framework.namespace
    if xp.is_size(side):
        return side
    array = None if isinstance(side, np.ndarray) else framework.adopt(side)
    if array is not None and not len(array.shape) and arguments.is_integer(xp.dtype(array)):
        seen = framework.peek_list(array)
        return array if seen is None else seen
    return arguments.integer(operator, f"each side in {names.shapes}", side)


def _check_pairs(check: Check, names: Names, pairs: Pairs, value: Array) -> None:
    total = 0
    for height, width in pairs:
        if not (0 < height <= MAX_MAP_SIDE and 0 < width <= MAX_MAP_SIDE):
            check.fail(f"each side in {names.shapes} must be between 1 and {MAX_MAP_SIDE}", list(pairs))
        total += height * width
    shape = check.shape_of(value)
    if len(shape) != 4:
        check.shape("value", value, "N", "S", "heads", "channels")
    if not isinstance(shape[1], int) or shape[1] != total:
        rule = f"{names.value} must have the {total} pixels that {names.shapes} add up to"
        check.require(as_size(shape[1]) == total, rule, shape[1])


def _wrong_form(operator: str, names: Names, framework: Framework, given: Any) -> TypeError:
    return TypeError(
        f"{operator}: {names.shapes} must be a list of (height, width), one for each level, "
        f"or a {framework.name} array of them, got {given!r}"
    )
