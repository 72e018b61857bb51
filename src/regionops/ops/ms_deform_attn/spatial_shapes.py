"""`spatial_shapes`, from the forms in which users bring it to one array beside the value."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from regionops.core.check import Check
from regionops.core.namespace import Array
from regionops.core.sizes import as_size, known
from regionops.frameworks.base import Framework, check_unmasked
from regionops.frameworks.numpy import NUMPY
from regionops.ops.common import arguments
from regionops.ops.common.maps import MAX_MAP_SIDE


def as_array(operator: str, given: Any, framework: Framework, value: Array) -> Array:
    """`(L, 2)` integers on the device of `value`. They are checked against it if reading them takes no wait."""
    if not isinstance(given, (list, tuple)):
        check_unmasked(operator, "spatial_shapes", given)
        array = given if isinstance(given, np.ndarray) else framework.adopt(given)
        if array is None:
            raise _wrong_form(operator, framework, given)
        given = framework.peek_list(array)
        if given is None:
            return arguments.whole(operator, "spatial_shapes", framework.from_host(array, value), framework)
        arguments.whole(operator, "spatial_shapes", array, NUMPY if isinstance(array, np.ndarray) else framework)
        Check(operator).shape("spatial_shapes", array, "levels", 2)

    if _are_plain(given):
        return _checked(operator, tuple(map(tuple, given)), framework, value)
    if not given or not all(map(_is_pair, given)):
        raise _wrong_form(operator, framework, given)
    pairs = tuple([(_side(operator, pair[0], framework), _side(operator, pair[1], framework)) for pair in given])
    if known(*[side for pair in pairs for side in pair]):
        return _checked(operator, pairs, framework, value)
    return framework.namespace.constant(pairs, "int64", value)


def _are_plain(given: Sequence[Any]) -> bool:
    """Whether these are pairs of ints. Converting each side would take longer than a decoder's call on a GPU."""
    for pair in given:
        if not isinstance(pair, (list, tuple)) or len(pair) != 2 or not (type(pair[0]) is type(pair[1]) is int):
            return False
    return len(given) > 0


def _is_pair(pair: Any) -> bool:
    return len(pair) == 2 if isinstance(pair, (list, tuple)) else tuple(getattr(pair, "shape", ())) == (2,)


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


def _checked(operator: str, pairs: tuple[tuple[int, ...], ...], framework: Framework, value: Array) -> Array:
    check, total = framework.check(operator), 0
    for height, width in pairs:
        if not (0 < height <= MAX_MAP_SIDE and 0 < width <= MAX_MAP_SIDE):
            check.fail(f"each side in spatial_shapes must be between 1 and {MAX_MAP_SIDE}", list(pairs))
        total += height * width
    shape = check.shape_of(value)
    if len(shape) != 4:
        check.shape("value", value, "N", "S", "heads", "channels")
    if not known(shape[1]) or shape[1] != total:
        rule = f"value must have the {total} pixels that spatial_shapes add up to"
        check.require(as_size(shape[1]) == total, rule, shape[1])
    return check.guard(framework.table(pairs, value))


def _wrong_form(operator: str, framework: Framework, given: Any) -> TypeError:
    return TypeError(
        f"{operator}: spatial_shapes must be a list of (height, width), one for each level, "
        f"or a {framework.name} array of them, got {given!r}"
    )
