"""The JAX adapter."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from regionops.frameworks.jax import versions  # noqa: F401  (first, since it refuses a release that is too old)

# isort: split
from regionops.core.namespace import Array
from regionops.core.op import AnyOp
from regionops.core.primitive import AnyPrimitive
from regionops.frameworks.base import Framework, varying_length
from regionops.frameworks.jax import eager
from regionops.frameworks.jax.arrays import are_on_host, device_of, is_traced, put_beside
from regionops.frameworks.jax.calls import PrimitiveCall
from regionops.frameworks.jax.derivatives import OpCall
from regionops.frameworks.jax.equations import bind
from regionops.frameworks.jax.namespace import NAMESPACE
from regionops.frameworks.settings import checks_on_device, uses_host_kernels
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cuda.lowering import KernelError
from regionops.runtime.spec import Specs


class JaxFramework(Framework):
    name = "JAX"
    namespace = NAMESPACE

    def adopt(self, value: object) -> Array | None:
        if isinstance(value, np.ndarray):
            return jax.device_put(np.array(value, value.dtype.newbyteorder("=")))  # a copy, which JAX may keep
        return value if isinstance(value, jax.Array) else None

    def _apply(self, op: AnyOp, options: Any, backend: str, arrays: Sequence[Array]) -> Sequence[Array]:
        return bind(OpCall(primitive=op.forward, options=options, backend=backend, op=op), arrays)

    def _call(
        self, primitive: AnyPrimitive, options: Any, backend: str, arrays: Sequence[Array], specs: Specs
    ) -> Sequence[Array]:
        call = PrimitiveCall(primitive=primitive, options=options, backend=backend, specs=specs)
        return bind(call, arrays if primitive.is_backward else [*map(_constant, arrays)])

    def call_trimmed(self, primitive: AnyPrimitive, options: Any, backend: str, inputs: Any) -> Sequence[Array]:
        arrays = [*map(_constant, primitive.inputs.flatten(inputs))]
        if are_on_host(arrays) and uses_host_kernels(primitive.operator, backend):
            return _trim_on_host(eager.on_host(primitive, options, arrays), arrays)
        if backend != "portable" and eager.can_launch(arrays):
            with contextlib.suppress(KernelError):  # `lowering` will meet it too, and fall back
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


def _constant(array: Array) -> Array:
    """Under an eager `grad`, this gives a concrete array back."""
    return jax.lax.stop_gradient(array) if is_traced(array) else array


def _trim_on_host(outputs: Sequence[HostArray], arrays: Sequence[Array]) -> list[Array]:
    """JAX would compile a slice for each new length."""
    *padded, length = outputs
    return [put_beside(output[: int(length)], arrays) for output in padded]
