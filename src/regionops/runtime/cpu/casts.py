"""Casts between float types. Kernels hold 16-bit floats as their bits, which NumPy would cast as integers."""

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


def contiguous_as(array: HostArray, dtype: DTypeLike) -> HostArray:
    """A contiguous array of that type, which may be the array itself. At most one of the two types has 16 bits."""
    array = np.ascontiguousarray(array)
    if array.dtype == dtype:
        return array
    result = np.empty(array.shape, dtype)
    _cast_kernel(array.reshape(-1), result.reshape(-1))
    return result


@kernel
def _cast_kernel(source: HostArray, target: HostArray) -> None:
    """Convert all of `source` into `target`. Both are contiguous and `(n,)`."""
    vectorised = len(source) - len(source) % _LANES
    for offset in range(0, vectorised, _LANES):
        move(advance(address(source), offset), advance(address(target), offset), _LANES)
    for offset in range(vectorised, len(source)):
        move(advance(address(source), offset), advance(address(target), offset), 1)
