"""The checks of options and shapes that all operators share."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from regionops.runtime.spec import Spec

MAX_MAP_SIDE = 2**20  # float32 still resolves an eighth of a cell there
MAX_COUNT = 2**31 - 1  # of cells in an image, of channels, and of bins in a call


def integer(operator: str, argument: str, value: Any) -> int:
    """Sizes read from a traced array's shape are not ints, but they can become one."""
    if isinstance(value, int) and not isinstance(value, bool):
        return value
    if not isinstance(value, bool):
        with contextlib.suppress(TypeError, AttributeError):
            return int(value.__index__())
    raise TypeError(f"{operator}: {argument} must be an integer, got {value!r}")


def number(operator: str, argument: str, value: Any) -> float:
    if isinstance(value, (float, int)):
        return float(value)
    if hasattr(value, "__float__") and not getattr(value, "requires_grad", False):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            return float(value)
    raise TypeError(f"{operator}: {argument} must be a constant number, got {value!r}")


def flag(operator: str, argument: str, value: Any) -> bool:
    if not isinstance(value, (int, np.bool_)) or value not in (0, 1):
        raise TypeError(f"{operator}: {argument} must be True or False, got {value!r}")
    return bool(value)


def height_and_width(operator: str, argument: str, value: Any) -> tuple[int, int]:
    if isinstance(value, (int, str)) or not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0:
        height = width = value
    elif len(value) == 2 and not isinstance(value, (set, frozenset, dict)):
        height, width = value
    else:
        raise ValueError(f"{operator}: {argument} must be an integer or (height, width), got {value!r}")
    return integer(operator, argument, height), integer(operator, argument, width)


def map_sizes(shape: Sequence[Any], layout: str) -> tuple[Any, Any, Any, Any]:
    """A shape as `(N, C, H, W)`."""
    first, second, third, fourth = shape
    return (first, second, third, fourth) if layout == "NCHW" else (first, fourth, second, third)


def check_matches(operator: str, argument: str, given: Spec, wanted: Spec) -> None:
    """For the arrays that a backward kernel gets from the forward pass."""
    same_rank = len(given.shape) == len(wanted.shape)
    if given.dtype != wanted.dtype or not same_rank or any(map(differs, given.shape, wanted.shape)):
        raise ValueError(
            f"{operator}: {argument} must be {wanted.dtype} of shape {wanted.shape}, "
            f"got {given.dtype} of shape {given.shape}"
        )


def known(*sizes: object) -> bool:
    """Limits are tested on plain ints alone. Testing a symbolic size would tie the traced graph to the answer."""
    return all(isinstance(size, int) for size in sizes)


def differs(size: Any, wanted: Any) -> bool:
    return known(size, wanted) and bool(size != wanted)
