"""Kernels inside XLA programs: as callbacks, on XLA's own buffers and stream."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

# Experimental in JAX, so nothing outside this file may use it.
from jax.experimental.buffer_callback import buffer_callback

from regionops.frameworks.base import run_on_host
from regionops.frameworks.contract import Array, Kernel, Options
from regionops.frameworks.jax import gpu
from regionops.frameworks.jax.arrays import result_specs, spec_of, varying_with
from regionops.frameworks.jax.namespace import NAMESPACE
from regionops.frameworks.settings import fall_back
from regionops.runtime.cpu import threads
from regionops.runtime.cuda.compiler import KernelError
from regionops.runtime.spec import Spec, Specs


def run(kernel: Kernel, options: Options, backend: str, arrays: Sequence[Array], like: Specs) -> Sequence[Array]:
    program = _program(kernel, options, backend, tuple(map(spec_of, arrays)), like)
    try:
        results: Sequence[Array] = program(*arrays)
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        # Of an exception in a callback, XLA passes on only the words.
        if "KeyboardInterrupt" in str(error):
            raise KeyboardInterrupt from None
        raise
    return results


@functools.lru_cache(maxsize=256)
def _program(kernel: Kernel, options: Options, backend: str, given: Specs, like: Specs) -> Callable[..., Any]:
    """Cached, because JAX compiles again for every new function object. Its executable goes when the function does."""

    def call(*arrays: Array) -> Sequence[Array]:
        return _stage(kernel, options, backend, [varying_with(array, arrays) for array in arrays], like)

    kernel.results(options, *given, *like)  # here, an error does not come wrapped in a trace
    return jax.jit(call)


def _stage(kernel: Kernel, options: Options, backend: str, arrays: Sequence[Array], like: Specs) -> Sequence[Array]:
    given = [*map(spec_of, arrays)]
    specs = result_specs(kernel, options, (*given, *like))

    def portable(*arrays: Array) -> Sequence[Array]:
        return list(kernel.portable(options, NAMESPACE, *arrays, *like))  # both branches below must give lists

    if backend == "portable":
        return portable(*arrays)
    on_host = functools.partial(_on_host, kernel, options, specs)
    platform = jax.default_backend()
    if platform == "cpu":
        return on_host(*arrays)
    on_device: Callable[..., Sequence[Array]] = portable
    obstacle = gpu.gpu_obstacle() if platform == "gpu" else f"there are no kernels for {platform} devices"
    if obstacle is None:
        try:
            on_device = _on_gpu(kernel, options, given, specs)
        except KernelError as error:
            obstacle = str(error)
    if obstacle is not None:
        fall_back(kernel.operator, backend, obstacle, mendable=platform == "gpu")
    # The device is not known until the program is compiled, and only its branch is kept.
    results: Sequence[Array] = jax.lax.platform_dependent(*arrays, cpu=on_host, default=on_device)
    return results


def _on_host(kernel: Kernel, options: Options, specs: Sequence[Spec], *arrays: Array) -> Sequence[Array]:
    def callback(context: Any, results: Sequence[Any], *buffers: Any) -> None:
        views = [*map(np.asarray, buffers)], [*map(np.asarray, results)]
        run_on_host(kernel, options, threads.default_count(), *views)

    return _call_back(callback, specs, arrays)


def _on_gpu(
    kernel: Kernel, options: Options, given: Sequence[Spec], specs: Sequence[Spec]
) -> Callable[..., Sequence[Array]]:
    # Loading a kernel waits for its GPU. In the callback, that GPU could be in a collective that waits for this thread.
    allocations, plans = gpu.plan(kernel, options, given, specs)

    def callback(context: Any, allocated: Sequence[Any], *buffers: Any) -> None:
        _, ordinal = allocated[0].__dlpack_device__()
        plans[ordinal].launch(context.stream, [*map(_address, (*buffers, *allocated))])

    # XLA lends scratch memory as a further result, which nothing uses.
    return lambda *arrays: _call_back(callback, allocations, arrays)[: len(specs)]


def _call_back(callback: Callable[..., None], specs: Sequence[Spec], arrays: Sequence[Array]) -> Sequence[Array]:
    shapes = tuple(jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in specs)
    results = buffer_callback(callback, shapes, vmap_method="sequential")(*arrays)
    return [varying_with(result, arrays) for result in results]


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _address(buffer: Any) -> int:
    """The first field of a DLPack tensor. `__cuda_array_interface__` would be simpler, but has no bfloat16."""
    capsule = buffer.__dlpack__()
    return ctypes.c_size_t.from_address(_capsule_pointer(capsule, b"dltensor")).value
