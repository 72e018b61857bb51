"""The JAX adapter."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from regionops.frameworks.base import Framework, varying_length
from regionops.frameworks.contract import Array, Kernel, Operator, Options
from regionops.frameworks.jax import callbacks, eager
from regionops.frameworks.jax.arrays import are_on_host, device_of, is_traced, put_beside, spec_of, varying_with
from regionops.frameworks.jax.namespace import NAMESPACE
from regionops.frameworks.settings import checks_on_device
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cuda.compiler import KernelError
from regionops.runtime.spec import Spec, Specs


class JaxFramework(Framework):
    name = "JAX"
    namespace = NAMESPACE

    def adopt(self, value: object) -> Array | None:
        if isinstance(value, np.ndarray):
            return jax.device_put(np.array(value, value.dtype.newbyteorder("=")))  # a copy, which JAX may keep
        return value if isinstance(value, jax.Array) else None

    def apply(self, operator: Operator, options: Options, backend: str, *arrays: Array) -> Sequence[Array]:
        if not any(map(is_traced, arrays)):
            return _run(backend, operator.forward, options, *arrays)
        pairs = zip([varying_with(array, arrays) for array in arrays], operator.differentiable(options), strict=True)
        function = _differentiable(operator, options, backend, *map(spec_of, arrays))
        if jax.sharding.get_abstract_mesh().manual_axes:  # an eager `shard_map` cannot take symbolic zeros
            function = jax.jit(function)
        results: Sequence[Array] = function(*(array if varies else _constant(array) for array, varies in pairs))
        return results

    def evaluate(self, kernel: Kernel, options: Options, backend: str, *arrays: Array) -> Sequence[Array]:
        return _run(backend, kernel, options, *map(_constant, arrays))

    def evaluate_trimmed(self, kernel: Kernel, options: Options, backend: str, *arrays: Array) -> Sequence[Array]:
        arrays = tuple(map(_constant, arrays))
        if backend != "portable" and are_on_host(arrays):
            return _trim_on_host(eager.on_host(kernel, options, arrays), arrays)
        if backend != "portable" and eager.can_launch(arrays):
            with contextlib.suppress(KernelError):  # `callbacks` will meet it too, and fall back
                return _trim_on_host(eager.on_gpu(kernel, options, arrays), arrays)
        return super().evaluate_trimmed(kernel, options, backend, *arrays)

    def trim(self, operator: str, arrays: Sequence[Array], length: Array) -> Sequence[Array]:
        if is_traced(length):
            raise varying_length(operator, "jit, vmap and JAX's other tracers")
        if device_of(arrays) is None:
            return super().trim(operator, arrays, length)
        return _trim_on_host(jax.device_get([*arrays, length]), arrays)

    def peek(self, array: Array) -> HostArray | None:
        if is_traced(array):
            return None
        on_host = all(device.platform == "cpu" for device in array.devices())
        return np.asarray(array) if on_host or checks_on_device() else None


JAX = JaxFramework()


def _run(backend: str, kernel: Kernel, options: Options, *arrays: Array, like: Specs = ()) -> Sequence[Array]:
    if backend != "portable" and are_on_host(arrays):
        return [put_beside(result, arrays) for result in eager.on_host(kernel, options, arrays, like)]
    return callbacks.run(kernel, options, backend, arrays, like)


def _constant(array: Array) -> Array:
    """Under an eager `grad`, this gives a concrete array back."""
    return jax.lax.stop_gradient(array) if is_traced(array) else array


def _trim_on_host(results: Sequence[HostArray], arrays: Sequence[Array]) -> list[Array]:
    """JAX would compile a slice for each new length."""
    *padded, length = results
    return [put_beside(result[: int(length)], arrays) for result in padded]


class _Kept(NamedTuple):
    arrays: Mapping[str, Array]
    wanted: Array
    """Empty, with the flags for a shape: JAX remembers one tree for a function, whichever gradients are wanted."""


@functools.lru_cache(maxsize=256)
def _differentiable(operator: Operator, options: Options, backend: str, *specs: Spec) -> Callable[..., Any]:
    """Under an eager `grad`, both passes get concrete arrays."""
    varies, run = operator.differentiable(options), functools.partial(_run, backend)

    @jax.custom_vjp
    def function(*arrays: Array) -> Sequence[Array]:
        return run(operator.forward, options, *arrays)

    def forward(*primals: CustomVJPPrimal) -> tuple[Sequence[Array], _Kept]:
        arrays = [primal.value for primal in primals]
        wanted = jax.device_put(np.zeros((0, *(int(primal.perturbed) for primal in primals))))
        results = run(operator.training, options, *arrays)
        return results[: operator.forward.result_count], _Kept(operator.keep(varies, arrays, results), wanted)

    def backward(kept: _Kept, gradients: Sequence[Array]) -> tuple[Array | None, ...]:
        if isinstance(gradients[0], SymbolicZero):
            return (None,) * len(specs)
        wanted = [*map(bool, kept.wanted.shape[1:])]
        return operator.backward(run, options, wanted, specs, gradients[0], **kept.arrays)

    function.defvjp(forward, backward, symbolic_zeros=True)
    return function
