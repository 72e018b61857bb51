"""Host arrays for kernels: how 16-bit floats are passed, aligned allocation, and pre-faulting of outputs."""

import ctypes
import functools
import math
import mmap
import sys
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from regionops.runtime.cpu import threads
from regionops.runtime.spec import ceil_divide

HostArray = NDArray[Any]

# Numba has no 16-bit floats, so kernels get their bits, and tell the two formats apart by signedness.
STORAGE_TYPES = {"float16": np.dtype(np.uint16), "bfloat16": np.dtype(np.int16)}

CACHE_LINE = 64
_HUGE_PAGE = 2 << 20
_MADV_POPULATE_WRITE = 23  # since Linux 5.14; Python does not name it


class ForeignMemory(ctypes.Array[ctypes.c_char]):
    """With `from_address`, a buffer for a view of a framework's memory, from that address on.

    A type for each length would take longer to make than a small call.
    """

    _type_, _length_ = ctypes.c_char, sys.maxsize
    owner: object
    """Whatever the view must keep alive."""


def as_stored(array: HostArray) -> HostArray:
    """The view of `array` that kernels take."""
    if array.itemsize == 2 and array.dtype.kind not in "iu":
        return array.view(STORAGE_TYPES[array.dtype.name])
    return array


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> HostArray:
    """An array that starts on a cache line, so that no vector straddles two. TensorFlow insists on it."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + CACHE_LINE, np.uint8)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))  # quicker than `memory.ctypes`
    return np.ndarray(shape, dtype, memory, -start % CACHE_LINE)


def fault_in(output: HostArray, thread_count: int) -> None:
    """Have Linux back a fresh, dense array with memory, in huge pages if it can. This is only a hint.

    Otherwise pages would fault in 4 KB at a time, and threads that write side by side would each clear the
    same ones. That takes longer than computing the output.
    """
    if output.nbytes < 2 * _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return
    start = output.ctypes.data + -output.ctypes.data % mmap.PAGESIZE
    stop = output.ctypes.data + output.nbytes
    base = start - start % _HUGE_PAGE
    if _is_resident(start, stop):
        return

    def advise(low: int, high: int, advice: int) -> None:
        low, high = max(low, start), min(high, stop - stop % mmap.PAGESIZE)
        _c_library().madvise(ctypes.c_void_p(low), ctypes.c_size_t(max(high - low, 0)), advice)

    def worker(jobs: threads.JobRanges) -> None:
        for first, last in jobs:
            advise(base + first * _HUGE_PAGE, base + last * _HUGE_PAGE, _MADV_POPULATE_WRITE)

    advise(start, stop, mmap.MADV_HUGEPAGE)
    threads.parallel_for(worker, ceil_divide(stop - base, _HUGE_PAGE), thread_count)


def _is_resident(start: int, stop: int) -> bool:
    """Memory that the allocator has used before needs no help, and populating it would still walk every page."""
    pages = ctypes.create_string_buffer(ceil_divide(stop - start, mmap.PAGESIZE))
    _c_library().mincore(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), pages)
    return 0 not in pages.raw


@functools.cache
def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL(None)
