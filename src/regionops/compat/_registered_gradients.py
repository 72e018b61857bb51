"""The gradients that a checkout's own Python registers for the operations of a TensorFlow library."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from regionops.core.namespace import Array

Gradient = Callable[..., Sequence[Array]]

_GRADIENTS: dict[str, Gradient] = {}


class _Operation(NamedTuple):
    """What a gradient function reads of a `tf.Operation`."""

    inputs: Sequence[Array]
    outputs: Sequence[Array]
    get_attr: Callable[[str], Any]


def register_gradient(operation: str) -> Callable[[Gradient], Gradient]:
    """`tf.RegisterGradient`. A stand-in is made of stock operations, so TensorFlow would never look its name up."""

    def register(gradient: Gradient) -> Gradient:
        _GRADIENTS[operation] = gradient
        return gradient

    return register


def call(operation: str, forward: Callable[..., Any], inputs: Sequence[Array], attributes: Mapping[str, Any]) -> Any:
    """`forward(*inputs)`, with the gradient that is registered for the operation, if one is."""
    gradient = _GRADIENTS.get(operation)
    if gradient is None:
        return forward(*inputs)

    def forward_and_backward(*tensors: Array) -> tuple[Any, Gradient]:
        outputs = forward(*tensors)
        done = _Operation(tensors, tf.nest.flatten(outputs), attributes.__getitem__)
        return outputs, lambda *grad_outputs: gradient(done, *grad_outputs)

    return tf.custom_gradient(forward_and_backward)(*map(tf.convert_to_tensor, inputs))
