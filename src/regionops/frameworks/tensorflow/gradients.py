"""Attaching an operator's backward kernels, and their own derivatives."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.forwardprop_util import push_forwardprop_state

from regionops.frameworks.contract import Array, Kernel, Operator, Options
from regionops.frameworks.tensorflow import execution
from regionops.frameworks.tensorflow.namespace import NAMESPACE, spec_of
from regionops.runtime.spec import Spec, Specs


def apply(operator: Operator, options: Options, backend: str, tensors: Sequence[Array]) -> Sequence[Array]:
    def operation(*arrays: Array) -> Sequence[Array]:
        return _operation(operator, options, backend, arrays)

    if _needs_own_function(tensors):
        operation = tf.function(operation, autograph=False).get_concrete_function(*tensors)
    return operation(*tensors)


def _needs_own_function(tensors: Sequence[Array]) -> bool:
    """TensorFlow mishandles a custom gradient in two places, but not the call of a function that has one.

    In a loop or a branch of a loaded SavedModel, the gradient cannot reach what its forward pass kept. And forward
    mode in a graph ignores it, and would give zeros.
    """
    if tf.executing_eagerly():
        return False
    return getattr(tf.compat.v1.get_default_graph(), "is_control_flow_graph", False) or execution.has_tangents(tensors)


def _operation(operator: Operator, options: Options, backend: str, tensors: Sequence[Array]) -> Sequence[Array]:
    # TensorFlow does not say which gradients it will want. In a graph it prunes the others.
    wanted = operator.differentiable(options)

    def run(kernel: Kernel, options: Options, *arrays: Array, like: Specs = ()) -> Sequence[Array]:
        return _backward_step(kernel, options, backend, arrays, like)

    def function(*arrays: Array) -> tuple[Sequence[Array], Callable[..., Any]]:
        results = execution.run(operator.training, options, backend, arrays, ())
        kept, specs = operator.keep(wanted, arrays, results), tuple(map(spec_of, arrays))

        def backward(gradient: Array, *_: Array) -> Sequence[Array | None]:
            return operator.backward(run, options, wanted, specs, tf.convert_to_tensor(gradient), **kept)

        return results[: operator.forward.result_count], backward

    return list(tf.custom_gradient(function)(*tensors))


def _backward_step(
    kernel: Kernel, options: Options, backend: str, tensors: Sequence[Array], like: Specs
) -> Sequence[Array]:
    """Run a backward kernel. Its own derivatives, which would otherwise be silently zero, are the portable path's."""
    if not tf.executing_eagerly():
        tensors, like = _in_this_graph(tensors), tuple(Spec(_in_this_graph(spec.shape), spec.dtype) for spec in like)

    def function(*arrays: Array) -> tuple[Sequence[Array], Callable[..., Any]]:
        def backward(*gradients: Array) -> Sequence[Array | None]:
            # Forward mode calls this too, and would keep the tape from recording.
            with push_forwardprop_state(), tf.GradientTape() as tape:
                tape.watch([array for array in arrays if array.dtype.is_floating])
                results = kernel.portable(options, NAMESPACE, *arrays, *like)
            return list(tape.gradient(list(results), list(arrays), list(gradients)))

        return execution.run(kernel, options, backend, arrays, like, is_forward=False), backward

    return list(tf.custom_gradient(function)(*tensors))


def _in_this_graph(values: Sequence[Any]) -> tuple[Any, ...]:
    """Tensors may belong to the graph of the forward pass, which that of a second derivative cannot reach."""
    return tuple(tf.identity(value) if tf.is_tensor(value) else value for value in values)
