"""Checking a call of a primitive, and sending it on: to the portable path, to an eager run, or into a graph."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.saved_model.save_context import in_save_context

from regionops.core.namespace import Array
from regionops.core.primitive import AnyPrimitive
from regionops.frameworks.settings import fall_back
from regionops.frameworks.tensorflow import eager, functions, graphs
from regionops.frameworks.tensorflow.invocation import checked_outputs, run_portable, signed_spec, static_spec
from regionops.frameworks.tensorflow.namespace import static_spec_of
from regionops.runtime.spec import Specs


def run(
    primitive: AnyPrimitive, options: Any, backend: str, under_xla: bool, tensors: Sequence[Array], specs: Specs
) -> list[Array]:
    """int32 tensors may come and go as uint32, so that `roi_pool`'s argmax stays on its GPU for the backward pass."""
    for name, tensor in zip(primitive.inputs.flat_names(len(tensors) + len(specs)), tensors, strict=False):
        if tensor.shape.rank is None:
            raise ValueError(f"{primitive.operator}: {name} must have a known rank; use tf.ensure_shape")
    given = map(static_spec_of, tensors)
    described = checked_outputs(primitive, options, (*map(signed_spec, given), *map(static_spec, specs)))

    if backend == "portable":
        outputs = run_portable(primitive, options, tensors, specs)
    elif in_save_context():
        fall_back(primitive.operator, backend, "a SavedModel cannot call back into Python")
        outputs = run_portable(primitive, options, tensors, specs)
    elif tf.executing_eagerly():
        outputs = eager.run(primitive, options, backend, tensors, specs)
    else:
        dtypes = [spec.dtype for spec in described]
        with functions.without_colocation():
            outputs = graphs.run(primitive, options, backend, under_xla, tensors, specs, dtypes)
    if not tf.executing_eagerly():
        # Not `tf.ensure_shape`: behind it, XLA misjudges how long `indices[:count]` can be, and overruns the result.
        for output, spec in zip(outputs, described, strict=True):
            output.set_shape(spec.shape)
    return outputs
