"""The JAX adapter. Kernels run inside XLA programs as callbacks, on XLA's own buffers and stream."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

# Experimental in JAX, so nothing outside this file may use it.
from jax.experimental.buffer_callback import buffer_callback

from regionops.frameworks.base import Framework, State, run_on_host, varying_length
from regionops.frameworks.contract import Array, Kernel, Operator, Options
from regionops.frameworks.numpy import NumPyNamespace
from regionops.frameworks.settings import checks_on_device, fall_back
from regionops.runtime.cpu import threads
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cuda import launcher
from regionops.runtime.cuda.recipe import Recipe
from regionops.runtime.spec import Spec, Specs


class JaxNamespace(NumPyNamespace):
    def is_size(self, value: Any) -> bool:
        return type(value) is int or jax.export.is_symbolic_dim(value)

    def astype(self, array: Array, dtype: str) -> Array:
        return jnp.asarray(array).astype(jax.dtypes.canonicalize_dtype(dtype))

    def full(self, shape: Sequence[Any], value: float, dtype: str, like: Array) -> Array:
        return _varying_with(jnp.full(shape, value, jax.dtypes.canonicalize_dtype(dtype)), [like])

    def argsort(self, array: Array) -> Array:
        return jnp.argsort(array, stable=True)

    def scatter_add(self, array: Array, indices: Array, values: Array) -> Array:
        return array.at[indices].add(values)

    def divide(self, dividend: Array, divisor: Array) -> Array:
        # On a GPU, XLA's float32 quotient may be two units off. Products of half-length parts are exact, and give
        # the remainder that corrects it.
        quotient = dividend / divisor
        if quotient.dtype != jnp.float32:
            return quotient
        remainder = dividend
        for one, other in itertools.product(_halves(quotient), _halves(divisor)):
            remainder = remainder - one * other
        corrected = quotient + remainder / divisor
        return jnp.where(jnp.isfinite(corrected), corrected, quotient)

    def matmul(self, left: Array, right: Array) -> Array:
        # Left to itself, JAX rounds float32 factors on GPUs and TPUs.
        return jnp.matmul(left, right, precision=jax.default_matmul_precision.value or "highest")

    def largest(self, counts: Array) -> Any:
        return counts.max(initial=0).astype(jnp.int32)

    def repeat(self, count: Any, body: Callable[[Any, State], State], state: State) -> State:
        result: State = jax.lax.fori_loop(0, count, body, state)
        return result

    def repeat_while(self, flags: Callable[[State], Array], body: Callable[[State], State], state: State) -> State:
        return jax.lax.while_loop(lambda state: flags(state).any(), body, state)

    def number(self, value: Any, like: Array) -> Array:
        return jnp.asarray(value, like.dtype)


def _halves(array: Array) -> tuple[Array, Array]:
    leading = jax.lax.reduce_precision(array, exponent_bits=8, mantissa_bits=11)
    return leading, array - leading


class JaxFramework(Framework):
    name = "JAX"
    namespace = JaxNamespace(jnp)

    def adopt(self, value: object) -> Array | None:
        return jnp.asarray(value) if isinstance(value, (jax.Array, np.ndarray)) else None

    def apply(self, operator: Operator, options: Options, backend: str, *arrays: Array) -> Sequence[Array]:
        results: Sequence[Array] = _differentiable(operator, options, backend, *map(_spec, arrays))(*arrays)
        return results

    def evaluate(self, kernel: Kernel, options: Options, backend: str, *arrays: Array) -> Sequence[Array]:
        function = _constant(kernel, options, backend, *map(_spec, arrays))
        results: Sequence[Array] = function(*jax.lax.stop_gradient(arrays))
        return results

    def trim(self, operator: str, arrays: Sequence[Array], length: Array) -> Sequence[Array]:
        if isinstance(length, jax.core.Tracer):
            raise varying_length(operator, "jit, vmap and JAX's other tracers")
        return super().trim(operator, arrays, length)

    def peek(self, array: Array) -> HostArray | None:
        if isinstance(array, jax.core.Tracer):
            return None
        on_host = all(device.platform == "cpu" for device in array.devices())
        return np.asarray(array) if on_host or checks_on_device() else None


JAX = JaxFramework()


@functools.cache
def gpu_obstacle() -> str | None:
    """Why the Triton kernels cannot run on JAX's GPUs, if they cannot."""
    if "cuda" not in jax.local_devices()[0].client.platform_version.lower():
        return "there are no kernels for this kind of GPU"
    return launcher.obstacle(launcher.device(0).capability)


def _spec(array: Array) -> Spec:
    return Spec(tuple(array.shape), array.dtype.name)


class _Kept(NamedTuple):
    arrays: Mapping[str, Array]
    wanted: Array
    """Empty, with the flags for a shape: JAX remembers one tree for a function, whichever gradients are wanted."""


@functools.lru_cache(maxsize=1024)
def _differentiable(operator: Operator, options: Options, backend: str, *specs: Spec) -> Callable[..., Any]:
    """Cached, because JAX compiles again for every new function object."""
    varies = operator.differentiable(options)

    def run(kernel: Kernel, options: Options, *arrays: Array, like: Specs = ()) -> Sequence[Array]:
        return _run(kernel, options, backend, arrays, like)

    @jax.custom_vjp
    def function(*arrays: Array) -> Sequence[Array]:
        return run(operator.forward, options, *arrays)

    def forward(*primals: CustomVJPPrimal) -> tuple[Sequence[Array], _Kept]:
        arrays = [primal.value for primal in primals]
        wanted = jnp.zeros((0, *(int(primal.perturbed) for primal in primals)))
        results = run(operator.training, options, *arrays)
        return results[: operator.forward.result_count], _Kept(operator.keep(varies, arrays, results), wanted)

    def backward(kept: _Kept, gradients: Sequence[Array]) -> tuple[Array | None, ...]:
        if isinstance(gradients[0], SymbolicZero):
            return (None,) * len(specs)
        wanted = [*map(bool, kept.wanted.shape[1:])]
        return operator.backward(run, options, wanted, specs, gradients[0], **kept.arrays)

    function.defvjp(forward, backward, symbolic_zeros=True)

    def call(*arrays: Array) -> Sequence[Array]:
        pairs = zip([_varying_with(array, arrays) for array in arrays], varies, strict=True)
        return function(*(array if variable else jax.lax.stop_gradient(array) for array, variable in pairs))

    operator.forward.results(options, *specs)  # here, an error does not come wrapped in a trace
    return jax.jit(call)


@functools.lru_cache(maxsize=1024)
def _constant(kernel: Kernel, options: Options, backend: str, *specs: Spec) -> Callable[..., Any]:
    def call(*arrays: Array) -> Sequence[Array]:
        return _run(kernel, options, backend, [_varying_with(array, arrays) for array in arrays], ())

    kernel.results(options, *specs)
    return jax.jit(call)


def _run(kernel: Kernel, options: Options, backend: str, arrays: Sequence[Array], like: Specs) -> Sequence[Array]:
    # Without JAX's 64-bit mode, indices are int32. Kernels write the type that they are given.
    specs = [
        spec._replace(dtype=jax.dtypes.canonicalize_dtype(spec.dtype).name)
        for spec in kernel.results(options, *map(_spec, arrays), *like)
    ]

    def portable(*arrays: Array) -> Sequence[Array]:
        return kernel.portable(options, JAX.namespace, *arrays, *like)

    if backend == "portable":
        return portable(*arrays)
    on_host = functools.partial(_on_host, kernel, options, specs)
    platform = jax.default_backend()
    if platform == "cpu":
        return on_host(*arrays)
    obstacle = gpu_obstacle() if platform == "gpu" else f"there are no kernels for {platform} devices"
    if obstacle is not None:
        fall_back(kernel.operator, backend, obstacle, mendable=platform == "gpu")
    # The device is not known until the program is compiled, and only its branch is kept.
    on_device = portable if obstacle else functools.partial(_on_gpu, kernel, options, specs)
    results: Sequence[Array] = jax.lax.platform_dependent(*arrays, cpu=on_host, default=on_device)
    return results


def _on_host(kernel: Kernel, options: Options, specs: Sequence[Spec], *arrays: Array) -> Sequence[Array]:
    def callback(context: Any, results: Sequence[Any], *buffers: Any) -> None:
        views = [*map(np.asarray, buffers)], [*map(np.asarray, results)]
        run_on_host(kernel, options, threads.default_count(), *views)

    return _call_back(callback, specs, arrays)


def _on_gpu(kernel: Kernel, options: Options, specs: Sequence[Spec], *arrays: Array) -> Sequence[Array]:
    given = [(spec, spec.strides(), True) for spec in map(_spec, arrays)]
    recipe = Recipe(functools.partial(kernel.cuda, options), given, specs)
    launcher.prepare(recipe, launcher.device(0).capability)  # now, rather than on XLA's thread
    plan_for = functools.cache(lambda ordinal: launcher.Plan(recipe, launcher.device(ordinal)))

    def callback(context: Any, allocations: Sequence[Any], *buffers: Any) -> None:
        _, ordinal = allocations[0].__dlpack_device__()
        plan_for(ordinal).launch(context.stream, [*map(_address, (*buffers, *allocations))])

    # XLA lends scratch memory as a further result, which nothing uses.
    return _call_back(callback, recipe.allocations, arrays)[: len(specs)]


def _call_back(callback: Callable[..., None], specs: Sequence[Spec], arrays: Sequence[Array]) -> Sequence[Array]:
    shapes = tuple(jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in specs)
    results = buffer_callback(callback, shapes, vmap_method="sequential")(*arrays)
    return [_varying_with(result, arrays) for result in results]


def _varying_with(array: Array, others: Sequence[Array]) -> Array:
    """Under `shard_map`, mark an array as differing between devices wherever the others do.

    JAX would otherwise take it to be the same everywhere, and leave a sum out of the gradient.
    """
    axes = {axis for other in others for axis in jax.typeof(other).mat.varying} - jax.typeof(array).mat.varying
    return jax.lax.pcast(array, tuple(axes), to="varying") if axes else array


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _address(buffer: Any) -> int:
    """The first field of a DLPack tensor. `__cuda_array_interface__` would be simpler, but has no bfloat16."""
    capsule = buffer.__dlpack__()
    return ctypes.c_size_t.from_address(_capsule_pointer(capsule, b"dltensor")).value
