"""Carrying out a recipe's launches through the CUDA driver."""

import contextlib
import ctypes
import functools
import sys
import threading
from collections.abc import Iterator, Sequence
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

import numpy as np

from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cuda import compiler
from regionops.runtime.cuda.compiler import BackwardLaunches
from regionops.runtime.cuda.lowering import Binary, KernelError
from regionops.runtime.cuda.parameters import Parameters
from regionops.runtime.cuda.recipe import Launch, Recipe
from regionops.runtime.spec import Spec

# From cuda.h.
_COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR = 75, 76
_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
_MAX_THREADS_PER_BLOCK, _MAX_DYNAMIC_SHARED_SIZE_BYTES = 0, 8
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_POINTER_DEVICE_ORDINAL = 9

# The `CUlaunchAttribute` for programmatic dependent launch (PDL): its number, padding, and 64 bytes for its value.
_PDL_ATTRIBUTE = (c_int * 18)(_PROGRAMMATIC_STREAM_SERIALIZATION, 0, 1)
_FIRST_DRIVER_TO_CAPTURE_PDL = 12030


class _LaunchConfig(ctypes.Structure):
    """A `CUlaunchConfig`."""

    _fields_ = (
        ("programs", c_uint * 3),
        ("threads", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


class Device:
    """A GPU's primary context, which all frameworks share, and the kernels loaded into it."""

    def __init__(self, ordinal: int) -> None:
        _call("cuInit", 0)
        handle = c_int(_query("cuDeviceGet", ordinal))
        major = _query("cuDeviceGetAttribute", _COMPUTE_CAPABILITY_MAJOR, handle)
        self.capability = 10 * major + _query("cuDeviceGetAttribute", _COMPUTE_CAPABILITY_MINOR, handle)
        self._shared_bytes = _query("cuDeviceGetAttribute", _MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, handle)
        self.supports_pdl = _query("cuDriverGetVersion") >= _FIRST_DRIVER_TO_CAPTURE_PDL
        self.context = c_void_p()
        _call("cuDevicePrimaryCtxRetain", byref(self.context), handle)
        self._functions: dict[Binary, c_void_p] = {}

    def load(self, binary: Binary) -> c_void_p:
        """The binary's function, or a `KernelError` if this GPU could not launch it."""
        if binary not in self._functions:
            try:
                with self._as_current():
                    self._functions[binary] = self._load(binary)
            except RuntimeError as error:
                raise KernelError(f"the GPU cannot load {binary.name}: {error}") from error
        return self._functions[binary]

    def _load(self, binary: Binary) -> c_void_p:
        if binary.shared_bytes > self._shared_bytes:
            raise KernelError(f"it needs {binary.shared_bytes} bytes of shared memory, of {self._shared_bytes}")
        module, function = c_void_p(), c_void_p()
        _call("cuModuleLoadData", byref(module), binary.cubin)
        try:
            _call("cuModuleGetFunction", byref(function), module, binary.name.encode())
            _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, binary.shared_bytes)
            max_threads = _query("cuFuncGetAttribute", _MAX_THREADS_PER_BLOCK, function)
            if binary.threads > max_threads:
                raise KernelError(f"it needs {binary.threads} threads, and the registers suffice for {max_threads}")
        except RuntimeError:
            _driver().cuModuleUnload(module)
            raise
        return function

    def read(self, address: int, spec: Spec) -> HostArray:
        """A copy of a dense array in this GPU's memory. It waits for the launches on the default stream."""
        array = np.empty(spec.shape, spec.dtype)
        with self._as_current():
            _call("cuMemcpyDtoH_v2", c_void_p(array.ctypes.data), c_uint64(address), c_size_t(array.nbytes))
        return array

    def synchronize(self, stream: int) -> None:
        with self._as_current():
            _call("cuStreamSynchronize", c_void_p(stream))

    @contextlib.contextmanager
    def _as_current(self) -> Iterator[None]:
        _call("cuCtxPushCurrent_v2", self.context)
        try:
            yield
        finally:
            _call("cuCtxPopCurrent_v2", byref(c_void_p()))


device = functools.cache(Device)
_searched: set[object] = set()


def ordinal_of(address: int) -> int:
    """The GPU whose memory this is."""
    return _query("cuPointerGetAttribute", _POINTER_DEVICE_ORDINAL, c_uint64(address))


def prepare(recipe: Recipe, capability: int) -> None:
    """Compile the recipe's kernels, and with them those that other sizes would choose."""
    compiler.build([*recipe.launches, *_launches_of_other_sizes(recipe)], capability)


def _binaries_for_call(recipe: Recipe, capability: int, backward: BackwardLaunches | None = None) -> list[Binary]:
    """It waits only for the recipe's own kernels. Each kind of recipe is searched for those of other sizes once."""
    kind = frozenset([(id(launch.kernel), launch.num_warps, launch.forms) for launch in recipe.launches])
    key = kind, recipe.traits, capability
    other_sizes = () if key in _searched else _launches_of_other_sizes(recipe)
    _searched.add(key)
    return compiler.build(recipe.launches, capability, other_sizes, backward)


def _launches_of_other_sizes(recipe: Recipe) -> list[Launch]:
    return [launch for other in recipe.alternatives() for launch in other.launches]


class Plan:
    """A recipe's launches with everything filled in but the stream and the buffers' addresses."""

    def __init__(self, recipe: Recipe, device: Device, backward: BackwardLaunches | None = None) -> None:
        self._context = device.context
        self._lock = threading.Lock()
        self._current_context = c_void_p()
        self._current_context_ptr = byref(self._current_context)
        self._parameters = Parameters(recipe.launches)
        self._launches = []
        binaries = _binaries_for_call(recipe, device.capability, backward)
        for launch, binary, table in zip(recipe.launches, binaries, self._parameters.tables, strict=True):
            shape = (launch.programs, 1, 1), (binary.threads, 1, 1), binary.shared_bytes
            attributes = ctypes.addressof(_PDL_ATTRIBUTE), binary.has_pdl_wait and device.supports_pdl
            config = _LaunchConfig(*shape, None, *attributes)
            self._launches.append((config, (byref(config), device.load(binary), table, None)))

    def launch(self, stream: int, addresses: Sequence[int]) -> None:
        driver = _driver()
        with self._lock:
            self._parameters.point_at(addresses)
            driver.cuCtxGetCurrent(self._current_context_ptr)
            switches_context = self._current_context.value != self._context.value
            if switches_context:
                _call("cuCtxPushCurrent_v2", self._context)
            try:
                for config, arguments in self._launches:
                    config.stream = stream
                    if status := driver.cuLaunchKernelEx(*arguments):
                        raise _error("cuLaunchKernelEx", status)
            finally:
                if switches_context:
                    _call("cuCtxPopCurrent_v2", self._current_context_ptr)


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_driver(), function)(*arguments):
        raise _error(function, status)


def _query(function: str, *arguments: Any) -> int:
    """The int that a function writes to its first parameter."""
    answer = c_int()
    _call(function, byref(answer), *arguments)
    return answer.value


def _error(function: str, status: int) -> RuntimeError:
    message = ctypes.c_char_p()
    _driver().cuGetErrorString(status, byref(message))
    return RuntimeError(f"regionops: {function} failed: {(message.value or b'unknown error').decode()} ({status})")
