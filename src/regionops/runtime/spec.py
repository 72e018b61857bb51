"""Arrays described without their values."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

Choice = TypeVar("Choice")

FLOAT_TYPES = ("float32", "float64", "float16", "bfloat16")
ITEM_SIZES = {"float32": 4, "float64": 8, "float16": 2, "bfloat16": 2, "int32": 4, "int64": 8}


class Spec(NamedTuple):
    """An array's shape and type. While a graph is traced, a size may be symbolic or `None`."""

    shape: tuple[int, ...]
    dtype: str
    channels_last: bool = False
    """Whether the four axes lie in memory in the order 0, 2, 3, 1."""

    def strides(self) -> tuple[int, ...]:
        """The strides, in elements, of a dense array like this."""
        strides = [0] * len(self.shape)
        step = 1
        for axis in (1, 3, 2, 0) if self.channels_last else reversed(range(len(self.shape))):
            strides[axis] = step
            step *= max(self.shape[axis], 1)
        return tuple(strides)


Specs = tuple[Spec, ...]


def arithmetic_type(dtype: str) -> str:
    """The type of the geometry and the sums for a map stored as `dtype`."""
    return "float64" if dtype == "float64" else "float32"


def ceil_divide(total: int, part: int) -> int:
    return -(-total // part)


def next_power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def tightest(choices: Mapping[int, Choice], size: int) -> Choice:
    """Of choices by the largest size that each serves, the first that serves this one, or else the last."""
    return choices[min((most for most in choices if most >= size), default=max(choices))]
