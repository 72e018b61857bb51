"""Host memory the way the kernels like it."""

import ctypes
import math
import mmap
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

HostArray = NDArray[Any]

# Numba has no 16-bit floats, so kernels get their bits, and tell the two formats apart by signedness.
STORAGE_TYPES = {"float16": np.dtype(np.uint16), "bfloat16": np.dtype(np.int16)}

CACHE_LINE = 64
_HUGE_PAGE = 2 << 20


def as_stored(array: HostArray) -> HostArray:
    """The view of `array` that kernels take."""
    if array.itemsize == 2 and array.dtype.kind not in "iu":
        return array.view(STORAGE_TYPES[array.dtype.name])
    return array


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> HostArray:
    """An array that starts on a cache line, so that no vector straddles two. TensorFlow insists on it."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % CACHE_LINE)


def prefer_huge_pages(result: HostArray) -> None:
    """Ask Linux to back a fresh, dense array with huge pages, as NumPy does for its own.

    Faulting a large result in 4 KB at a time takes longer than computing it.
    """
    if result.nbytes >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -result.ctypes.data % mmap.PAGESIZE
        start, size = ctypes.c_void_p(result.ctypes.data + skipped), ctypes.c_size_t(result.nbytes - skipped)
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_HUGEPAGE)
