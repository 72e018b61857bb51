"""The JAX adapter."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from regionops.frameworks.jax import versions  # noqa: F401  (first, since it refuses a release that is too old)

# isort: split
from regionops.core.namespace import Array
from regionops.core.op import AnyOp
from regionops.core.primitive import AnyPrimitive
from regionops.frameworks.base import Framework, varying_length
from regionops.frameworks.jax import callbacks, eager
from regionops.frameworks.jax.arrays import are_on_host, device_of, is_traced, put_beside, spec_of, varying_with
from regionops.frameworks.jax.namespace import NAMESPACE
from regionops.frameworks.settings import checks_on_device, uses_host_kernels
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cuda.lowering import KernelError
from regionops.runtime.spec import Spec, Specs


class JaxFramework(Framework):
    name = "JAX"
    namespace = NAMESPACE

    def adopt(self, value: object) -> Array | None:
        if isinstance(value, np.ndarray):
            return jax.device_put(np.array(value, value.dtype.newbyteorder("=")))  # a copy, which JAX may keep
        return value if isinstance(value, jax.Array) else None

    def _apply(self, op: AnyOp, options: Any, backend: str, arrays: Sequence[Array]) -> Sequence[Array]:
        if not any(map(is_traced, arrays)):
            return _run(backend, op.forward, options, arrays, ())
        pairs = zip([varying_with(array, arrays) for array in arrays], op.is_differentiable(options), strict=True)
        function = _differentiable(op, options, backend, *map(spec_of, arrays))
        if jax.sharding.get_abstract_mesh().manual_axes:  # an eager `shard_map` cannot take symbolic zeros
            function = jax.jit(function)
        outputs: Sequence[Array] = function(*(array if varies else _constant(array) for array, varies in pairs))
        return outputs

    def _call(
        self, primitive: AnyPrimitive, options: Any, backend: str, arrays: Sequence[Array], specs: Specs
    ) -> Sequence[Array]:
        return _run(backend, primitive, options, arrays if primitive.is_backward else [*map(_constant, arrays)], specs)

    def call_trimmed(self, primitive: AnyPrimitive, options: Any, backend: str, inputs: Any) -> Sequence[Array]:
        arrays = [*map(_constant, primitive.inputs.flatten(inputs))]
        if are_on_host(arrays) and uses_host_kernels(primitive.operator, backend):
            return _trim_on_host(eager.on_host(primitive, options, arrays), arrays)
        if backend != "portable" and eager.can_launch(arrays):
            with contextlib.suppress(KernelError):  # `callbacks` will meet it too, and fall back
                return _trim_on_host(eager.on_gpu(primitive, options, arrays), arrays)
        return super().call_trimmed(primitive, options, backend, inputs)

    def _trim(self, operator: str, arrays: Sequence[Array], length: Array) -> Sequence[Array]:
        if is_traced(length):
            raise varying_length(operator, "jit, vmap and JAX's other tracers")
        if device_of(arrays) is None:
            return super()._trim(operator, arrays, length)
        return _trim_on_host(jax.device_get([*arrays, length]), arrays)

    def peek(self, array: Array) -> HostArray | None:
        if is_traced(array):
            return None
        on_host = all(device.platform == "cpu" for device in array.devices())
        return np.asarray(array) if on_host or checks_on_device() else None


JAX = JaxFramework()


def _run(backend: str, primitive: AnyPrimitive, options: Any, arrays: Sequence[Array], specs: Specs) -> Sequence[Array]:
    if are_on_host(arrays) and uses_host_kernels(primitive.operator, backend):
        return [put_beside(output, arrays) for output in eager.on_host(primitive, options, arrays, specs)]
    return callbacks.run(primitive, options, backend, arrays, specs)


def _constant(array: Array) -> Array:
    """Under an eager `grad`, this gives a concrete array back."""
    return jax.lax.stop_gradient(array) if is_traced(array) else array


def _trim_on_host(outputs: Sequence[HostArray], arrays: Sequence[Array]) -> list[Array]:
    """JAX would compile a slice for each new length."""
    *padded, length = outputs
    return [put_beside(output[: int(length)], arrays) for output in padded]


class _Residuals(NamedTuple):
    saved: tuple[Array | None, ...]
    needs_grad: Array
    """Empty, with the flags for a shape: JAX remembers one tree for a function, whichever gradients are needed."""


@functools.lru_cache(maxsize=256)
def _differentiable(op: AnyOp, options: Any, backend: str, *specs: Spec) -> Callable[..., Any]:
    """Under an eager `grad`, both passes get concrete arrays."""
    varies, run = op.is_differentiable(options), functools.partial(_run, backend)

    @jax.custom_vjp
    def function(*arrays: Array) -> Sequence[Array]:
        return run(op.forward, options, arrays, ())

    def forward(*primals: CustomVJPPrimal) -> tuple[Sequence[Array], _Residuals]:
        arrays = [primal.value for primal in primals]
        needs_grad = jax.device_put(np.zeros((0, *(int(primal.perturbed) for primal in primals))))
        outputs = run(op.training_forward, options, arrays, ())
        return outputs[: op.output_count], _Residuals(op.saved_arrays(varies, arrays, outputs), needs_grad)

    def backward(residuals: _Residuals, gradients: Sequence[Array]) -> tuple[Array | None, ...]:
        if isinstance(gradients[0], SymbolicZero):
            return (None,) * len(specs)
        needs_grad = [*map(bool, residuals.needs_grad.shape[1:])]
        return op.gradients(run, options, needs_grad, specs, residuals.saved, gradients[0])

    function.defvjp(forward, backward, symbolic_zeros=True)
    return function
