"""XLA's foreign function interface (FFI), through ctypes: a Python function as the handler of a custom call.

The structures are those of `xla/ffi/api/c_api.h`, as far as they are needed. Most begin with their own size and a
pointer to extensions.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import tensorflow as tf

from regionops.frameworks.tensorflow import shutdown
from regionops.runtime.spec import Spec

# The versions of the interface, each with the number of stages for which a handler can be registered. They are those
# of TensorFlow 2.19 and 2.20, of 2.21, and of 2.22.
_STAGE_COUNTS = {(0, 1): 4, (0, 2): 4, (0, 4): 5}
_EXECUTE_STAGE = 3
_METADATA_EXTENSION = 1
_CANCELLED, _UNKNOWN, _INVALID_ARGUMENT, _RESOURCE_EXHAUSTED = 1, 2, 3, 8
_DTYPES = {4: "int32", 5: "int64", 8: "uint32", 10: "float16", 11: "float32", 12: "float64", 16: "bfloat16"}
_LARGEST_ALIGNMENT = 16

_Function = ctypes.CFUNCTYPE(c_void_p, c_void_p)
"""Takes a structure of arguments. Returns an error, or null."""


def _structure(**fields: Any) -> Any:
    header = [("struct_size", c_size_t), ("extension", c_void_p)]
    return type("Structure", (ctypes.Structure,), {"_fields_": [*header, *fields.items()]})


def _new(structure: Any, **fields: Any) -> Any:
    return structure(ctypes.sizeof(structure), **fields)


class _Span(ctypes.Structure):
    _fields_ = (("start", c_void_p), ("length", c_size_t))


_Version = _structure(major=c_int, minor=c_int)
_Api = _structure(
    version=_Version,
    internal=c_void_p,
    create_error=_Function,
    describe_error=_Function,
    destroy_error=_Function,
    register_handler=_Function,
    get_stream=_Function,
    register_type=c_void_p,
    get_user_data=c_void_p,
    set_state=c_void_p,
    get_state=c_void_p,
    allocate=_Function,
    free=_Function,
)
_Buffer = _structure(dtype=c_int, address=c_size_t, rank=c_int64, shape=POINTER(c_int64))
_Buffers = _structure(count=c_int64, types=c_void_p, items=POINTER(POINTER(_Buffer)))
_Attributes = _structure(count=c_int64, types=c_void_p, names=c_void_p, items=POINTER(POINTER(_Span)))
_Frame = _structure(
    api=c_void_p, context=c_void_p, stage=c_int, operands=_Buffers, results=_Buffers, attributes=_Attributes
)


class _Metadata(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("version", _Version))


class _MetadataExtension(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("type", c_int), ("next", c_void_p), ("metadata", POINTER(_Metadata)))


_CreateError = _structure(message=c_char_p, code=c_int)
_ErrorDetails = _structure(error=c_void_p, message=c_char_p, code=c_int)
_GetStream = _structure(context=c_void_p, stream=c_size_t)
_Allocate = _structure(context=c_void_p, size=c_size_t, alignment=c_size_t, address=c_size_t)
_Free = _structure(context=c_void_p, size=c_size_t, address=c_size_t)


class CallFrame:
    """What XLA gives the handler for one call. The buffers are dense, in row-major order."""

    def __init__(self, frame: Any) -> None:
        self._context = frame.context
        self.operand_specs, self.operand_addresses = _read_buffers(frame.operands)
        self.result_specs, self.result_addresses = _read_buffers(frame.results)
        text = frame.attributes.items[0][0]
        self.attribute = ctypes.string_at(text.start, text.length).decode()
        """The custom call's one attribute, a string."""

    def stream(self) -> int:
        """XLA's CUDA stream."""
        arguments = _new(_GetStream, context=self._context)
        _check(_api().get_stream(byref(arguments)), RuntimeError)
        return int(arguments.stream)

    @contextlib.contextmanager
    def scratch(self, size: int) -> Iterator[int]:
        """The address of GPU memory from TensorFlow's allocator, which reuses it only for later work on the stream."""
        arguments = _new(_Allocate, context=self._context, size=size, alignment=_LARGEST_ALIGNMENT)
        _check(_api().allocate(byref(arguments)), MemoryError)
        try:
            yield arguments.address
        finally:
            block = _new(_Free, context=self._context, size=size, address=arguments.address)
            _check(_api().free(byref(block)), RuntimeError)


@functools.cache
def unavailable_reason() -> str | None:
    """Why no handler can be registered, if none can."""
    try:
        major, minor = _version()
    except (OSError, AttributeError):
        return f"this build of TensorFlow {tf.__version__} does not export XLA's interface"
    if (major, minor) not in _STAGE_COUNTS:
        return f"TensorFlow {tf.__version__} has the unknown version {major}.{minor} of XLA's interface"
    return None


def register(target: str, platform: str, handler: Callable[[CallFrame], None]) -> None:
    """Have custom calls of `target` run `handler`. The platform is `"Host"` or `"CUDA"`."""
    stages = (c_void_p * _STAGE_COUNTS[_version()])()
    stages[_EXECUTE_STAGE] = _entry_point(handler)
    fields = {"name": c_char_p, "name_length": c_size_t, "platform": c_char_p, "platform_length": c_size_t}
    registration = _new(
        _structure(**fields, stages=type(stages), traits=c_int),
        name=target.encode(),
        name_length=len(target),
        platform=platform.encode(),
        platform_length=len(platform),
        stages=stages,
    )
    _check(_api().register_handler(byref(registration)), RuntimeError)


@functools.cache
def _api() -> Any:
    """This is `xla::ffi::GetXlaFfiApi`. The builds for the CPU lack the plain C name."""
    library = ctypes.CDLL(str(Path(tf.__file__).with_name("libtensorflow_cc.so.2")))
    return ctypes.CFUNCTYPE(POINTER(_Api))(("_ZN3xla3ffi12GetXlaFfiApiEv", library))().contents


def _version() -> tuple[int, int]:
    return _api().version.major, _api().version.minor


def _entry_point(handler: Callable[[CallFrame], None]) -> int:
    from regionops.runtime.cpu.entry_point import EntryPoint

    def respond(address: int) -> int:
        """XLA's error, or 0."""
        frame = _Frame.from_address(address)
        if frame.extension:
            extension = _MetadataExtension.from_address(frame.extension)
            if extension.type == _METADATA_EXTENSION:  # no call: XLA asks which version the handler is made for
                extension.metadata[0].version = _api().version
                return 0
        try:
            with shutdown.in_callback():
                handler(CallFrame(frame))
        except Exception as error:
            return _as_xla_error(error)
        return 0

    cancelled = _new(_CreateError, message=b"regionops: the program was interrupted, or is ending", code=_CANCELLED)
    entry_point = EntryPoint(respond, _api().create_error, cancelled)
    shutdown.close_at_exit(entry_point.close)
    return entry_point.address


def _read_buffers(buffers: Any) -> tuple[list[Spec], list[int]]:
    items = [pointer[0] for pointer in buffers.items[: buffers.count]]
    specs = [Spec(tuple(item.shape[: item.rank]), _DTYPES[item.dtype]) for item in items]
    return specs, [item.address for item in items]


def _as_xla_error(error: Exception) -> int:
    """With the codes that `tf.py_function` gives."""
    code = _UNKNOWN
    if isinstance(error, (ValueError, TypeError)):
        code = _INVALID_ARGUMENT
    elif isinstance(error, MemoryError):
        code = _RESOURCE_EXHAUSTED
    message = f"{type(error).__name__}: {error}".encode(errors="replace")
    return int(_api().create_error(byref(_new(_CreateError, message=message, code=code))))


def _check(error: int | None, kind: type[Exception]) -> None:
    if error:
        arguments = _new(_ErrorDetails, error=error)
        _api().describe_error(byref(arguments))
        message = arguments.message.decode(errors="replace")
        _api().destroy_error(byref(arguments))
        raise kind(f"regionops: {message}")
