"""A pytest plugin that makes a kernel's stray reads and writes show: `--guard-pages` and `--separate-scratch`."""

import contextlib
import ctypes
import math
import mmap
import threading
from unittest import mock

import numpy as np

from regionops.runtime.cuda.recipe import Buffer, Recipe, rebuilt
from regionops.runtime.spec import ITEM_SIZES, Spec, ceil_divide
from tests.support.versions import byte_bounds

GUARD_BYTES = 1 << 28  # a wrong row or image lands far from its array, and addresses are free
LARGEST_COPY = 1 << 28  # an array that spans more, of which tests touch only a corner, stays where it is


def pytest_addoption(parser):
    parser.addoption("--guard-pages", action="store_true", help="run Numba kernels between inaccessible pages")
    parser.addoption("--separate-scratch", action="store_true", help="allocate each GPU scratch buffer by itself")


def pytest_configure(config):
    patches = contextlib.ExitStack()
    config.add_cleanup(patches.close)
    if config.getoption("--guard-pages"):
        patches.enter_context(guard_pages())
    if config.getoption("--separate-scratch"):
        patches.enter_context(separate_scratch())


def guard_pages():
    """Run each Numba kernel twice on copies of all its arrays, which first start at a guard and then end at one.

    A single byte beyond an input, a result or scratch is then a segmentation fault.
    """
    from regionops.runtime.cpu.jit import kernel

    call, one_at_a_time = kernel.__call__, threading.Lock()

    def guarded_call(self, *arguments):
        # Threads share arrays, and would undo each other's writes when copying back.
        with one_at_a_time:
            call(self, *_moved(arguments, [], at_end=False))
            copies = []
            result = call(self, *_moved(arguments, copies, at_end=True))
            for original, copy in [pair for pair in copies if not np.array_equal(*pair)]:
                original[:] = copy
        return result

    return mock.patch.object(kernel, "__call__", guarded_call)


def _moved(value, copies, at_end):
    """The value with its arrays next to guards. `copies` gets the bytes of each original and of its copy."""
    if isinstance(value, tuple):
        return rebuilt(value, [_moved(field, copies, at_end) for field in value])
    if not isinstance(value, np.ndarray):
        return value
    start = value.ctypes.data
    low, high = byte_bounds(value) if value.size else (start, start)
    if high - low > LARGEST_COPY:
        return value
    original, copy = (
        np.frombuffer((ctypes.c_char * (high - low)).from_address(low), np.uint8),
        guarded(high - low, at_end),
    )
    copy[:] = original
    copies.append((original, copy))
    return np.ndarray(value.shape, value.dtype, copy, start - low, value.strides)


def guarded(size, at_end):
    """So many bytes, with inaccessible ones directly after them or else directly before."""
    room = ceil_divide(size, mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * GUARD_BYTES, mmap.MAP_PRIVATE), np.uint8)
    for guard in memory[:GUARD_BYTES], memory[-GUARD_BYTES:]:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.ctypes.data), ctypes.c_size_t(GUARD_BYTES), 0) == 0
    return np.ndarray(size, np.uint8, memory, GUARD_BYTES + (room - size if at_end else 0))


def separate_scratch():
    """Give each of a GPU recipe's scratch buffers an allocation of its own, whose ends `compute-sanitizer` knows."""
    record = Recipe.__init__

    def record_apart(self, *arguments, **keywords):
        self.scratch = []
        record(self, *arguments, **keywords)
        self.allocations += self.scratch

    def allocate_apart(self, shape, dtype, channels_last=False):
        slot = self._scratch_slot + len(self.scratch)
        # As words, since JAX would narrow a 64-bit type.
        self.scratch.append(Spec((ceil_divide(max(math.prod(shape), 1) * ITEM_SIZES[dtype], 4),), "int32"))
        return Buffer(slot, shape, Spec(shape, dtype, channels_last).strides(), dtype, True)

    return mock.patch.multiple(Recipe, __init__=record_apart, allocate=allocate_apart)
