"""Carrying out a recipe's launches through the CUDA driver."""

import contextlib
import ctypes
import functools
import importlib.util
import sys
import threading
from collections.abc import Sequence
from ctypes import byref, c_int, c_uint, c_void_p
from typing import Any

from regionops.runtime.cuda import compiler
from regionops.runtime.cuda.parameters import Parameters
from regionops.runtime.cuda.recipe import Recipe
from regionops.runtime.loading import undisturbed

# From cuda.h.
_COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR = 75, 76
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_PROGRAMMATIC_STREAM_SERIALIZATION = 6

# A `CUlaunchAttribute`: its number, padding, and 64 bytes for its value.
_START_EARLY = (c_int * 18)(_PROGRAMMATIC_STREAM_SERIALIZATION, 0, 1)
_FIRST_DRIVER_TO_CAPTURE_EARLY_STARTS = 12030


class _Configuration(ctypes.Structure):
    """A `CUlaunchConfig`."""

    _fields_ = (
        ("programs", c_uint * 3),
        ("threads", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


def obstacle(capability: int) -> str | None:
    """Why kernels cannot run on an NVIDIA GPU of this compute capability, and how to mend it."""
    if capability < 80:
        return f"Triton needs compute capability 8.0 or later, and this GPU has {capability / 10}"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed; install regionops with its 'cuda' extra"
    tensorflow = getattr(sys.modules.get("tensorflow"), "__version__", "")
    if tensorflow.startswith(("2.20.", "2.21.")) and "triton" not in sys.modules:
        return f"importing Triton after TensorFlow {tensorflow} crashes; import triton first, or upgrade TensorFlow"
    with undisturbed():
        import triton

    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
        return f"Triton {triton.__version__} is too old; install 3.6 or later"
    return None


def capabilities() -> list[int]:
    """The compute capability of each of this machine's GPUs."""
    count = c_int()
    with contextlib.suppress(OSError, RuntimeError):  # no driver, or no GPU
        _call("cuInit", 0)
        _call("cuDeviceGetCount", byref(count))
    return [_capability(_handle(ordinal)) for ordinal in range(count.value)]


def _handle(ordinal: int) -> c_int:
    handle = c_int()
    _call("cuInit", 0)
    _call("cuDeviceGet", byref(handle), ordinal)
    return handle


def _capability(handle: c_int) -> int:
    major, minor = c_int(), c_int()
    _call("cuDeviceGetAttribute", byref(major), _COMPUTE_CAPABILITY_MAJOR, handle)
    _call("cuDeviceGetAttribute", byref(minor), _COMPUTE_CAPABILITY_MINOR, handle)
    return 10 * major.value + minor.value


class Device:
    """A GPU's primary context, which all frameworks share, and the kernels loaded into it."""

    def __init__(self, ordinal: int) -> None:
        handle, version = _handle(ordinal), c_int()
        self.capability = _capability(handle)
        _call("cuDriverGetVersion", byref(version))
        self.starts_early = version.value >= _FIRST_DRIVER_TO_CAPTURE_EARLY_STARTS
        self.context = c_void_p()
        _call("cuDevicePrimaryCtxRetain", byref(self.context), handle)
        self._functions: dict[compiler.Binary, c_void_p] = {}

    def load(self, binary: compiler.Binary) -> c_void_p:
        if binary not in self._functions:
            module, function = c_void_p(), c_void_p()
            _call("cuCtxPushCurrent_v2", self.context)
            try:
                _call("cuModuleLoadData", byref(module), binary.cubin)
                _call("cuModuleGetFunction", byref(function), module, binary.name.encode())
                _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, binary.shared_bytes)
            finally:
                _call("cuCtxPopCurrent_v2", byref(c_void_p()))
            self._functions[binary] = function
        return self._functions[binary]


device = functools.cache(Device)
_prepared: set[object] = set()


def prepare(recipe: Recipe, capability: int) -> list[compiler.Binary]:
    """Compile the recipe's kernels, and with them those that other sizes would choose."""
    binaries = [compiler.build(launch, capability) for launch in recipe.launches]
    kind = frozenset(binaries), recipe.traits
    if kind not in _prepared:
        for other in recipe.alternatives():
            for launch in other.launches:
                compiler.build(launch, capability)
        _prepared.add(kind)
    return binaries


class Plan:
    """A recipe's launches with everything filled in but the stream and the buffers' addresses."""

    def __init__(self, recipe: Recipe, device: Device) -> None:
        self._context = device.context
        self._lock = threading.Lock()
        self._current_context = c_void_p()
        self._context_place = byref(self._current_context)
        self._parameters = Parameters(recipe.launches)
        self._launches = []
        binaries = prepare(recipe, device.capability)
        for launch, binary, places in zip(recipe.launches, binaries, self._parameters.tables, strict=True):
            shape = (launch.programs, 1, 1), (binary.threads, 1, 1), binary.shared_bytes
            attributes = ctypes.addressof(_START_EARLY), binary.awaits and device.starts_early
            configuration = _Configuration(*shape, None, *attributes)
            self._launches.append((configuration, (byref(configuration), device.load(binary), places, None)))

    def launch(self, stream: int, addresses: Sequence[int]) -> None:
        driver = _driver()
        with self._lock:
            self._parameters.point_at(addresses)
            driver.cuCtxGetCurrent(self._context_place)
            elsewhere = self._current_context.value != self._context.value
            if elsewhere:
                _call("cuCtxPushCurrent_v2", self._context)
            try:
                for configuration, arguments in self._launches:
                    configuration.stream = stream
                    if status := driver.cuLaunchKernelEx(*arguments):
                        raise _error("cuLaunchKernelEx", status)
            finally:
                if elsewhere:
                    _call("cuCtxPopCurrent_v2", self._context_place)


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_driver(), function)(*arguments):
        raise _error(function, status)


def _error(function: str, status: int) -> RuntimeError:
    message = ctypes.c_char_p()
    _driver().cuGetErrorString(status, byref(message))
    return RuntimeError(f"regionops: {function} failed: {(message.value or b'unknown error').decode()} ({status})")
