"""Changing the float type of arrays in their stored form, which NumPy would take for integers."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from regionops.runtime.cpu.jit import kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.moves import move
from regionops.runtime.cpu.simd import address, advance

_LANES = 8
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103


def rounded(value: float, dtype: np.dtype[Any]) -> Any:
    """A float32 or float64 scalar. One that is too large becomes infinite, without NumPy's warning."""
    return dtype.type(value * math.inf if dtype.itemsize == 4 and abs(value) >= _FLOAT32_OVERFLOW else value)


def dense_as(array: HostArray, dtype: DTypeLike) -> HostArray:
    """The array in row-major order and in that type; it may be the array itself. One of the two types is no half."""
    array = np.ascontiguousarray(array)
    if array.dtype == dtype:
        return array
    result = np.empty(array.shape, dtype)
    _cast(array.reshape(-1), result.reshape(-1))
    return result


@kernel
def _cast(source: HostArray, target: HostArray) -> None:
    vectorised = len(source) - len(source) % _LANES
    for offset in range(0, vectorised, _LANES):
        move(advance(address(source), offset), advance(address(target), offset), _LANES)
    for offset in range(vectorised, len(source)):
        move(advance(address(source), offset), advance(address(target), offset), 1)
