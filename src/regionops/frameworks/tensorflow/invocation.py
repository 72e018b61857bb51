"""A primitive with its options, and the flat list of tensors in which its inputs travel through a graph."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from regionops.core.check import Check
from regionops.core.namespace import Array
from regionops.core.primitive import AnyPrimitive
from regionops.frameworks.tensorflow.assertions import GraphCheck
from regionops.frameworks.tensorflow.namespace import NAMESPACE, spec_of, static_shape
from regionops.runtime.spec import Spec, Specs


class Invocation(NamedTuple):
    """Its *arguments* are the primitive's `array_count` arrays, and then an `empty_stack` for each of its specs."""

    primitive: AnyPrimitive
    options: Any
    array_count: int
    output_dtypes: tuple[str, ...]
    """As the outputs travel, so with uint32 for those that must be made `unsigned`."""

    def specs(self, arguments: Sequence[Spec]) -> Specs:
        """The primitive's inputs that are needed for their shape alone."""
        return tuple([Spec(stack.shape[1:], stack.dtype) for stack in arguments[self.array_count :]])

    def output_specs(self, arguments: Sequence[Spec], check: Check | None = None) -> Sequence[Spec]:
        arrays = map(signed_spec, arguments[: self.array_count])
        return self.primitive.output_specs(self.options, [*arrays, *self.specs(arguments)], check)


@functools.lru_cache(maxsize=256)
def checked_outputs(primitive: AnyPrimitive, options: Any, given: Specs) -> Sequence[Spec]:
    """`Primitive.output_specs`, remembered, for specs whose sizes are ints or `None`."""
    return primitive.output_specs(options, given)


def run_portable(primitive: AnyPrimitive, options: Any, tensors: Sequence[Array], specs: Specs) -> list[Array]:
    tensors = [*map(signed, tensors)]
    if not primitive.is_backward and any(None in static_shape(tensor) for tensor in tensors):
        check = GraphCheck(primitive.operator)
        primitive.output_specs(options, [*map(spec_of, tensors)], check)
        tensors = [*map(check.guard, tensors)]
    return primitive.run_portable(options, NAMESPACE, tensors, specs)


def empty_stack(spec: Spec) -> Array:
    """No arrays of this spec, stacked. That carries a shape into a branch, where XLA knows shapes but not values."""
    return tf.ensure_shape(tf.zeros((0, *spec.shape), spec.dtype), (0, *static_spec(spec).shape))


def static_spec(spec: Spec) -> Spec:
    """The spec with `None` for the sizes that are tensors."""
    shape: list[Any] = [size if isinstance(size, int) else None for size in spec.shape]
    return Spec(tuple(shape), spec.dtype)


def unsigned(tensor: Array) -> Array:
    """TensorFlow moves int32 tensors to host memory, so on a GPU their bits travel as uint32."""
    return tf.bitcast(tensor, tf.uint32) if tensor.dtype == tf.int32 else tensor


def signed(tensor: Array) -> Array:
    """The reverse of `unsigned`. No primitive takes or returns unsigned numbers of its own."""
    return tf.bitcast(tensor, tf.int32) if tensor.dtype == tf.uint32 else tensor


def signed_spec(spec: Spec) -> Spec:
    return Spec(spec.shape, "int32") if spec.dtype == "uint32" else spec
