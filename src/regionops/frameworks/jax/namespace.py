"""JAX's stock operations, for the portable path and for converting arguments."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from regionops.core.namespace import Array, State
from regionops.frameworks.jax.arrays import are_on_host, put_beside
from regionops.frameworks.jax.sharding import replicated_alike
from regionops.frameworks.numpy import NumPyNamespace


class JaxNamespace(NumPyNamespace):
    """JAX compiles each eager operation for each new shape. On the CPU, NumPy does those that convert arguments."""

    def __init__(self) -> None:
        super().__init__(jnp)
        self.concatenate, self.transpose = _concatenate, _transpose

    def is_size(self, value: Any) -> bool:
        return type(value) is int or jax.export.is_symbolic_dim(value)

    def astype(self, array: Array, dtype: str) -> Array:
        wanted = jax.dtypes.canonicalize_dtype(dtype)
        if are_on_host([array]) and array.dtype != wanted:
            return put_beside(np.asarray(array).astype(wanted), [array])
        return jnp.asarray(array).astype(wanted)

    def full(self, shape: Sequence[Any], value: float, dtype: str, like: Array) -> Array:
        wanted = jax.dtypes.canonicalize_dtype(dtype)
        if are_on_host([like]) and not any(map(jax.export.is_symbolic_dim, shape)):
            return put_beside(np.full(shape, value, wanted), [like])
        return jnp.full(shape, value, wanted)

    def constant(self, values: Sequence[Sequence[Any]], dtype: str, like: Array) -> Array:
        return jnp.asarray(values, jax.dtypes.canonicalize_dtype(dtype))

    def argsort(self, array: Array) -> Array:
        return jnp.argsort(array, stable=True)

    def scatter_add(self, array: Array, indices: Array, values: Array) -> Array:
        return array.at[indices].add(values)

    def detach(self, array: Array) -> Array:
        return jax.lax.stop_gradient(array)

    def derivative_order(self, array: Array, in_backward: bool) -> float:
        # `derivatives.py` takes only forward-mode derivatives of portable code.
        return 1 + self.derivative_order(array.primal, in_backward) if isinstance(array, ad.JVPTracer) else 0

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


def _concatenate(arrays: Sequence[Array], axis: int) -> Array:
    if are_on_host(arrays):
        return put_beside(np.concatenate([*map(np.asarray, arrays)], axis), arrays)
    return jnp.concatenate(replicated_alike(arrays), axis)


def _transpose(array: Array, axes: Sequence[int]) -> Array:
    if are_on_host([array]):
        return put_beside(np.ascontiguousarray(np.asarray(array).transpose(axes)), [array])
    return jnp.transpose(array, axes)


NAMESPACE = JaxNamespace()
