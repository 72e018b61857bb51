"""Kernels inside XLA programs: as callbacks, on XLA's own buffers and stream."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from regionops.core.namespace import Array
from regionops.core.primitive import AnyPrimitive
from regionops.frameworks.jax import gpu
from regionops.frameworks.jax.arrays import output_specs, spec_of, varying_with
from regionops.frameworks.jax.namespace import NAMESPACE
from regionops.frameworks.jax.versions import CALLBACKS_UNAVAILABLE_REASON
from regionops.frameworks.settings import fall_back, host_unavailable_reason, uses_host_kernels
from regionops.runtime.cpu import threads
from regionops.runtime.cuda.lowering import KernelError
from regionops.runtime.spec import Spec, Specs


def run(primitive: AnyPrimitive, options: Any, backend: str, arrays: Sequence[Array], specs: Specs) -> Sequence[Array]:
    program = _program(primitive, options, backend, tuple(map(spec_of, arrays)), specs)
    try:
        outputs: Sequence[Array] = program(*arrays)
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        # Of an exception in a callback, XLA passes on only the words.
        if "KeyboardInterrupt" in str(error):
            raise KeyboardInterrupt from None
        raise
    return outputs


@functools.lru_cache(maxsize=256)
def _program(primitive: AnyPrimitive, options: Any, backend: str, given: Specs, specs: Specs) -> Callable[..., Any]:
    """Cached, because JAX compiles again for every new function object. Its executable goes when the function does."""

    def call(*arrays: Array) -> Sequence[Array]:
        return _stage(primitive, options, backend, [varying_with(array, arrays) for array in arrays], specs)

    output_specs(primitive, options, (*given, *specs))  # here, an error does not come wrapped in a trace
    return jax.jit(call)


def _stage(
    primitive: AnyPrimitive, options: Any, backend: str, arrays: Sequence[Array], specs: Specs
) -> Sequence[Array]:
    given = [*map(spec_of, arrays)]
    described = output_specs(primitive, options, (*given, *specs))

    def portable(*arrays: Array) -> Sequence[Array]:
        return primitive.run_portable(options, NAMESPACE, arrays, specs)

    if backend == "portable":
        return portable(*arrays)
    if CALLBACKS_UNAVAILABLE_REASON:
        fall_back(primitive.operator, backend, CALLBACKS_UNAVAILABLE_REASON, mendable=True)
        return portable(*arrays)
    on_host = functools.partial(_on_host, primitive, options, specs, described)
    platform = jax.default_backend()
    if platform == "cpu":
        return on_host(*arrays) if uses_host_kernels(primitive.operator, backend) else portable(*arrays)
    on_device: Callable[..., Sequence[Array]] = portable
    reason = gpu.unavailable_reason() if platform == "gpu" else f"there are no kernels for {platform} devices"
    if reason is None:
        try:
            on_device = _on_gpu(primitive, options, given, specs, described)
        except KernelError as error:
            reason = str(error)
    if reason is not None:
        fall_back(primitive.operator, backend, reason, mendable=platform == "gpu")
    # The device is not known until the program is compiled, and only its branch is kept.
    on_cpu = portable if host_unavailable_reason() else on_host
    outputs: Sequence[Array] = jax.lax.platform_dependent(*arrays, cpu=on_cpu, default=on_device)
    return outputs


def _on_host(
    primitive: AnyPrimitive, options: Any, specs: Specs, described: Sequence[Spec], *arrays: Array
) -> Sequence[Array]:
    def callback(ctx: Any, outputs: Sequence[Any], *buffers: Any) -> None:
        views = [*map(np.asarray, buffers)]
        primitive.run_cpu(options, threads.default_count(), views, specs, [*map(np.asarray, outputs)])

    return _call_back(callback, described, arrays)


def _on_gpu(
    primitive: AnyPrimitive, options: Any, given: Sequence[Spec], specs: Specs, described: Sequence[Spec]
) -> Callable[..., Sequence[Array]]:
    # Loading a kernel waits for its GPU. In the callback, that GPU could be in a collective that waits for this thread.
    allocations, plans = gpu.plan(primitive, options, given, specs, described)

    def callback(ctx: Any, allocated: Sequence[Any], *buffers: Any) -> None:
        _, ordinal = allocated[0].__dlpack_device__()
        plans[ordinal].launch(ctx.stream, [*map(_address, (*buffers, *allocated))])

    # XLA lends scratch memory as a further output, which nothing uses.
    return lambda *arrays: _call_back(callback, allocations, arrays)[: len(described)]


def _call_back(callback: Callable[..., None], described: Sequence[Spec], arrays: Sequence[Array]) -> Sequence[Array]:
    # Experimental in JAX, so nothing else may use it.
    from jax.experimental.buffer_callback import buffer_callback

    shapes = tuple(jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in described)
    outputs = buffer_callback(callback, shapes, vmap_method="sequential")(*arrays)
    return [varying_with(output, arrays) for output in outputs]


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _address(buffer: Any) -> int:
    """The first field of a DLPack tensor. `__cuda_array_interface__` would be simpler, but has no bfloat16."""
    capsule = buffer.__dlpack__()
    return ctypes.c_size_t.from_address(_capsule_pointer(capsule, b"dltensor")).value
