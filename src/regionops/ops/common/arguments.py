"""Converting arguments, as users bring them, to plain Python values and to one framework's arrays."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from regionops.core.namespace import Array
from regionops.frameworks.base import Framework, check_unmasked
from regionops.runtime.spec import FLOAT_TYPES, arithmetic_type

ABSENT = (0,)
"""Primitives take a fixed list of arrays. One that is left out has this shape."""


def integer(operator: str, argument: str, value: Any) -> int:
    """Sizes read from a traced array's shape are not ints, but they can become one."""
    if type(value) is int or (isinstance(value, int) and not isinstance(value, bool)):
        return value
    if not isinstance(value, bool):
        with contextlib.suppress(TypeError, AttributeError):
            return int(value.__index__())
    raise TypeError(f"{operator}: {argument} must be an integer, got {value!r}")


def count(operator: str, argument: str, value: Any) -> int:
    """A positive integer."""
    positive = integer(operator, argument, value)
    if positive < 1:
        raise ValueError(f"{operator}: {argument} must be positive, got {positive}")
    return positive


def number(operator: str, argument: str, value: Any) -> float:
    if type(value) is float:
        return value
    if isinstance(value, int) and abs(value) >= 2**1023:
        raise ValueError(f"{operator}: {argument} must fit in a float, got an integer of {value.bit_length()} bits")
    if isinstance(value, (float, int)):
        return float(value)
    if hasattr(value, "__float__") and not getattr(value, "requires_grad", False):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            return float(value)
    raise TypeError(f"{operator}: {argument} must be a constant number, got {value!r}")


def positive_numbers(operator: str, argument: str, value: Any) -> tuple[float, ...]:
    """One or more."""
    is_many = hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0 and not isinstance(value, (str, set, dict))
    values = tuple([number(operator, argument, each) for each in (value if is_many else [value])])
    if not values or not all(0 < each < math.inf for each in values):
        raise ValueError(f"{operator}: {argument} must be one or more positive numbers, got {value!r}")
    return values


def flag(operator: str, argument: str, value: Any) -> bool:
    if type(value) is bool:
        return value
    if not isinstance(value, (int, np.bool_)) or value not in (0, 1):
        raise TypeError(f"{operator}: {argument} must be True or False, got {value!r}")
    return bool(value)


def height_and_width(operator: str, argument: str, value: Any) -> tuple[int, int]:
    if type(value) is int:
        return value, value
    if type(value) is tuple and len(value) == 2:
        height, width = value
        if type(height) is int and type(width) is int:
            return height, width
    elif isinstance(value, (int, str)) or not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0:
        height = width = value
    elif len(value) == 2 and not isinstance(value, (set, frozenset, dict)):
        height, width = value
    else:
        raise ValueError(f"{operator}: {argument} must be an integer or (height, width), got {value!r}")
    return integer(operator, argument, height), integer(operator, argument, width)


def layout_name(operator: str, value: Any) -> str:
    """Which string it is, `check_layout` tests with the primitive's other options."""
    if not isinstance(value, str):
        raise TypeError(f"{operator}: layout must be 'NCHW' or 'NHWC', got {value!r}")
    return value


def adopt(operator: str, argument: str, value: object, framework: Framework) -> Array | None:
    """The value as one of the framework's arrays, or `None` if it is no such thing."""
    if isinstance(value, np.ndarray):
        check_unmasked(operator, argument, value)
    return framework.adopt(value)


def array(operator: str, argument: str, value: object, framework: Framework, like: str) -> Array:
    """The value as an array of the framework that the argument `like` belongs to."""
    adopted = adopt(operator, argument, value, framework)
    if adopted is None:
        kind = f"{type(value).__module__}.{type(value).__name__}"
        raise TypeError(f"{operator}: {argument} must be a {framework.name} array like {like}, got {kind}")
    return adopted


def check_rank_is_known(operator: str, argument: str, values: Array) -> None:
    """Only a TensorFlow graph has arrays of unknown rank."""
    if getattr(values.shape, "rank", 0) is None:
        raise ValueError(f"{operator}: {argument} must have a known rank; use tf.ensure_shape")


def real(operator: str, argument: str, values: Array, framework: Framework, dtype: str) -> Array:
    """An array of floats or integers, in that type."""
    given = framework.namespace.dtype(values)
    if given == dtype:
        return values
    if given not in FLOAT_TYPES and not is_integer(given):
        raise TypeError(f"{operator}: {argument} must hold floats or integers, got {given}")
    return framework.namespace.astype(values, dtype)


def geometry(operator: str, argument: str, values: Array, framework: Framework, dtype: str) -> Array:
    """Offsets or sample weights for maps of `dtype`: in that type or its arithmetic type, the two that kernels read."""
    given = framework.namespace.dtype(values)
    if given in (dtype, arithmetic_type(dtype)):
        return values
    if given not in FLOAT_TYPES and not given.startswith(("int", "uint", "bool")):
        raise TypeError(f"{operator}: {argument} must hold real numbers, got {given}")
    return framework.namespace.astype(values, arithmetic_type(dtype))


def whole(operator: str, argument: str, values: Array, framework: Framework) -> Array:
    """An array of integers, as int32 or int64."""
    given = framework.namespace.dtype(values)
    if not is_integer(given):
        raise TypeError(f"{operator}: {argument} must hold integers, got {given}")
    return values if given in ("int32", "int64") else framework.namespace.astype(values, "int64")


def is_absent(shape: Sequence[Any]) -> bool:
    """Comparing with `ABSENT` would ask for the value of a size that is unknown until run time."""
    return len(shape) == 1 and isinstance(shape[0], int) and shape[0] == 0


def is_integer(dtype: str) -> bool:
    return dtype.startswith(("int", "uint"))


def check_device(operator: str, argument: str, given: Array, framework: Framework, like: str, other: Array) -> None:
    """For arrays that meet in stock operations. A primitive's are checked by the framework's adapter."""
    if framework.device(given) != framework.device(other):
        raise ValueError(
            f"{operator}: {argument} must be on the device of {like}, {framework.device(other)}, "
            f"got {framework.device(given)}"
        )
