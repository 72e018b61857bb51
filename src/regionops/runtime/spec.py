"""Arrays described without their values, and arithmetic on their sizes."""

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
        stride = 1
        for axis in (1, 3, 2, 0) if self.channels_last else reversed(range(len(self.shape))):
            strides[axis] = stride
            stride *= max(self.shape[axis], 1)
        return tuple(strides)


Specs = tuple[Spec, ...]


def arithmetic_type(dtype: str) -> str:
    """The type of the coordinates and the accumulators for a map stored as `dtype`."""
    return "float64" if dtype == "float64" else "float32"


def ceil_divide(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def next_power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def smallest_fitting(choices: Mapping[int, Choice], size: int) -> Choice:
    """The choice with the smallest key that is at least `size`, or else the one with the largest key."""
    return choices[min((key for key in choices if key >= size), default=max(choices))]
