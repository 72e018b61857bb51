"""Attaching an operator's backward kernels, and their own derivatives."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.eager.forwardprop_util import push_forwardprop_state
from tensorflow.python.saved_model.save_context import in_save_context

from regionops.core.namespace import Array
from regionops.core.op import AnyOp
from regionops.core.primitive import AnyPrimitive
from regionops.frameworks.tensorflow import eager, execution, xla
from regionops.frameworks.tensorflow.invocation import signed
from regionops.frameworks.tensorflow.namespace import NAMESPACE, spec_of
from regionops.runtime.spec import Spec, Specs


def apply(op: AnyOp, options: Any, backend: str, tensors: Sequence[Array]) -> Sequence[Array]:
    def operation(*arrays: Array) -> Sequence[Array]:
        return _operation(op, options, backend, arrays)

    if _needs_own_function(tensors):
        operation = tf.function(operation, autograph=False).get_concrete_function(*tensors)
    return operation(*tensors)


def _needs_own_function(tensors: Sequence[Array]) -> bool:
    """TensorFlow mishandles a custom gradient in two places, but not the call of a function that has one.

    In a loop or a branch of a loaded SavedModel, the gradient cannot reach what its forward pass saved. And forward
    mode in a graph ignores it, and would give zeros.
    """
    if tf.executing_eagerly():
        return False
    return getattr(tf.compat.v1.get_default_graph(), "is_control_flow_graph", False) or eager.has_tangents(tensors)


def _operation(op: AnyOp, options: Any, backend: str, tensors: Sequence[Array]) -> Sequence[Array]:
    # TensorFlow does not say which gradients it will want. In a graph it prunes the others.
    needs_grad = op.is_differentiable(options)
    under_xla = xla.is_tracing()  # then so is the backward pass, though it may be traced later and cannot tell
    run = partial(run_backward, backend, under_xla)

    def function(*arrays: Array) -> tuple[Sequence[Array], Callable[..., Any]]:
        outputs = execution.run(op.training_forward, options, backend, under_xla, arrays, ())
        saved, specs = op.saved_arrays(needs_grad, arrays, outputs), tuple(map(spec_of, arrays))

        def backward(grad_output: Array, *_: Array) -> Sequence[Array | None]:
            return op.gradients(run, options, needs_grad, specs, saved, tf.convert_to_tensor(grad_output))

        return [*map(signed, outputs[: op.output_count])], backward

    return _with_gradient(function, tensors)


def run_backward(
    backend: str, under_xla: bool, primitive: AnyPrimitive, options: Any, tensors: Sequence[Array], specs: Specs
) -> Sequence[Array]:
    """Run a backward primitive. Its own derivatives, which would be silently zero, are the portable path's."""
    if not tf.executing_eagerly():
        tensors, specs = _in_this_graph(tensors), tuple(Spec(_in_this_graph(spec.shape), spec.dtype) for spec in specs)
    if in_save_context():  # a SavedModel gets stock operations, and cannot hold a custom gradient inside another
        return execution.run(primitive, options, backend, under_xla, tensors, specs)

    def function(*arrays: Array) -> tuple[Sequence[Array], Callable[..., Any]]:
        def backward(*gradients: Array) -> Sequence[Array | None]:
            # Forward mode calls this too, and would keep the tape from recording.
            with push_forwardprop_state(), tf.GradientTape() as tape:
                tape.watch([array for array in arrays if array.dtype.is_floating])
                outputs = primitive.run_portable(options, NAMESPACE, [*map(signed, arrays)], specs)
            return list(tape.gradient(list(outputs), list(arrays), list(gradients)))

        return execution.run(primitive, options, backend, under_xla, arrays, specs), backward

    return _with_gradient(function, tensors)


def _with_gradient(
    function: Callable[..., tuple[Sequence[Array], Callable[..., Any]]], tensors: Sequence[Array]
) -> list[Array]:
    """`tf.custom_gradient(function)(*tensors)`, which on eager tensors would take longer than most kernels do."""
    if not tf.executing_eagerly():
        return list(tf.custom_gradient(function)(*tensors))
    outputs, backward = function(*tensors)
    if not record.could_possibly_record():
        return list(outputs)
    outputs = [tf.raw_ops.Identity(input=output) for output in outputs]  # the tape may know the others already
    record.record_operation("regionops", outputs, list(tensors), lambda *gradients: list(backward(*gradients)))
    return outputs


def _in_this_graph(values: Sequence[Any]) -> tuple[Any, ...]:
    """Tensors may belong to the graph of the forward pass, which that of a second derivative cannot reach."""
    return tuple(tf.identity(value) if tf.is_tensor(value) else value for value in values)
