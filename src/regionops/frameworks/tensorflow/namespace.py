"""TensorFlow's stock operations, for portable code."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from regionops.core.namespace import Array, Namespace, State
from regionops.runtime.spec import Spec


class TensorFlowNamespace(Namespace):
    def __init__(self) -> None:
        self.abs, self.floor, self.ceil, self.exp = tf.abs, tf.floor, tf.math.ceil, tf.exp
        self.minimum, self.maximum, self.any, self.argmax = tf.minimum, tf.maximum, tf.reduce_any, tf.argmax
        self.isfinite, self.isnan, self.where = tf.math.is_finite, tf.math.is_nan, _where
        self.reshape, self.transpose = _reshape, tf.transpose
        self.concatenate, self.sum, self.atan2 = tf.concat, tf.reduce_sum, tf.atan2

    def dtype(self, array: Array) -> str:
        return str(array.dtype.name)

    def shape(self, array: Array) -> Sequence[Any]:
        sizes = enumerate(static_shape(array))
        return tuple(tf.shape(array, out_type=tf.int64)[axis] if size is None else size for axis, size in sizes)

    def is_size(self, value: Any) -> bool:
        return type(value) is int or (tf.is_symbolic_tensor(value) and value.dtype.is_integer and value.shape == ())

    def astype(self, array: Array, dtype: str) -> Array:
        return tf.cast(array, dtype)

    def full(self, shape: Sequence[Any], value: float, dtype: str, like: Array) -> Array:
        return tf.fill(shape, tf.constant(value, dtype))

    def constant(self, values: Sequence[Sequence[Any]], dtype: str, like: Array) -> Array:
        return tf.convert_to_tensor([[_scalar(value, dtype) for value in row] for row in values], dtype)

    def arange(self, count: int, like: Array) -> Array:
        return tf.cast(tf.range(count), like.dtype)

    def take(self, array: Array, indices: Array) -> Array:
        return tf.gather(array, indices)

    def take_along(self, array: Array, indices: Array) -> Array:
        return tf.gather(array, indices, axis=1, batch_dims=1)

    def argsort(self, array: Array) -> Array:
        return tf.cast(tf.argsort(array, stable=True), tf.int64)

    def scatter_add(self, array: Array, indices: Array, values: Array) -> Array:
        return tf.tensor_scatter_nd_add(array, indices[..., None], values)

    def detach(self, array: Array) -> Array:
        return tf.stop_gradient(array)

    def derivative_order(self, array: Array, in_backward: bool) -> float:
        return math.inf if in_backward else 0  # a forward pass has a custom gradient

    def expand_dims(self, array: Array, axis: int) -> Array:
        return tf.expand_dims(array, axis)

    def with_length_of(self, array: Array, other: Array) -> Array:
        # XLA derives a length that depends on the data anew at each operation, and takes exponential time to simplify
        # a long chain of those. A reshape starts a new chain.
        length, *rest = self.shape(array)
        if not tf.is_tensor(length):
            return array
        return tf.reshape(array, [tf.shape(other, out_type=tf.int32)[0], *(tf.cast(size, tf.int32) for size in rest)])

    def multiply(self, array: Array, factor: Array) -> Array:
        # TFLite's converter replaces a product with zeros by a constant, in which an unknown size becomes 0.
        return array * (factor if array.shape.is_fully_defined() else tf.zeros(tf.shape(array), array.dtype) + factor)

    def matmul(self, left: Array, right: Array) -> Array:
        # On GPUs TensorFlow rounds float32 factors by default, and a single product has no way to decline.
        if tf.config.experimental.tensor_float_32_execution_enabled() and tf.config.get_visible_devices("GPU"):
            return tf.cast(tf.matmul(tf.cast(left, tf.float64), tf.cast(right, tf.float64)), left.dtype)
        return tf.matmul(left, right)

    def largest(self, counts: Array) -> Any:
        return tf.cast(tf.maximum(tf.reduce_max(counts), 0), tf.int32)

    def repeat(self, count: Any, body: Callable[[Any, State], State], state: State) -> State:
        def advance(step: Array, state: State) -> tuple[Array, Any]:
            return step + 1, _shaped_as(state, body(step, state))

        result: State = tf.while_loop(lambda step, _: step < count, advance, (0, state), parallel_iterations=1)[1]
        return result

    def repeat_while(self, flags: Callable[[State], Array], body: Callable[[State], State], state: State) -> State:
        def advance(state: State) -> tuple[Any]:
            return (_shaped_as(state, body(state)),)

        result: State = tf.while_loop(lambda state: tf.reduce_any(flags(state)), advance, (state,))[0]
        return result

    def equal(self, left: Array, right: Array) -> Array:
        return tf.equal(left, right)

    def number(self, value: Any, like: Array) -> Array:
        return _scalar(value, like.dtype)


def _shaped_as(before: Sequence[Array], after: Sequence[Array]) -> tuple[Array, ...]:
    """A loop's state must keep its static shapes, which TensorFlow cannot always infer."""
    return tuple(with_static_shape(new, old.shape) for new, old in zip(after, before, strict=True))


def _scalar(value: Any, dtype: Any) -> Array:
    """`tf.cast` alone would take a Python float through float32."""
    return tf.cast(np.float64(value) if isinstance(value, float) else value, dtype)


def static_shape(array: Array) -> tuple[Any, ...]:
    """Ints and None. After `disable_v2_behavior`, a shape's own items are neither."""
    shape = array.shape
    return tuple((shape if isinstance(shape, tf.TensorShape) else tf.TensorShape(shape)).as_list())


def static_spec_of(array: Array) -> Spec:
    """With `None` for each size that is unknown."""
    return Spec(static_shape(array), array.dtype.name)


def spec_of(array: Array) -> Spec:
    """With a tensor for each size that is unknown."""
    return Spec(tuple(NAMESPACE.shape(array)), array.dtype.name)


def with_static_shape(array: Array, shape: Sequence[Any]) -> Array:
    """An eager tensor has one already, and an eager `tf.ensure_shape` keeps a kernel for every shape it has seen."""
    return array if tf.executing_eagerly() else tf.ensure_shape(array, shape)


def _reshape(array: Array, shape: Sequence[Any]) -> Array:
    """A single unknown size is left to be inferred. If it depends on the data, XLA cannot take it as an int64."""
    static = [size for size in shape if not tf.is_tensor(size)]
    if len(static) == len(shape) - 1 and all(static):
        shape = [-1 if tf.is_tensor(size) else size for size in shape]
    return tf.reshape(array, shape)


def _where(condition: Array, chosen: Array, otherwise: Array) -> Array:
    """TensorFlow would make a Python number float32 or int32, whatever the other side is."""
    dtype = (chosen if tf.is_tensor(chosen) else otherwise).dtype
    return tf.where(condition, tf.convert_to_tensor(chosen, dtype), tf.convert_to_tensor(otherwise, dtype))


NAMESPACE = TensorFlowNamespace()
