"""Graph functions, and keeping what only this process can run out of the copies that leave it.

TensorFlow has no hook for this. But a running function finds those that it calls by name in the runtime, while a
SavedModel, a frozen graph and TFLite's converter get copies of them, through Python. So the two can differ.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDefLibrary
from tensorflow.python.eager.polymorphic_function.atomic_function import AtomicFunction
from tensorflow.python.framework.function import from_library
from tensorflow.python.saved_model.save_context import in_save_context

from regionops.core.namespace import Array

GraphFunction = Callable[..., Sequence[Array]]


def trace(function: GraphFunction, tensors: Sequence[Array]) -> Any:
    """A concrete function for tensors like these."""
    signature = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors]
    return tf.function(function, autograph=False).get_concrete_function(*signature)


def call(function: Any, tensors: Sequence[Array]) -> list[Array]:
    """With no gradient. A plain call would count as stateful, and so wait for every stateful operation before it."""
    dtypes = [output.dtype for output in function.outputs]
    outputs = tf.raw_ops.PartitionedCall(args=[*map(tf.stop_gradient, tensors)], Tout=dtypes, f=function)
    with tf.control_dependencies([tf.group(outputs)]):  # without which, freezing a graph would not inline the call
        return [*map(tf.identity, outputs)]


def case(index: Array, branches: Sequence[Any], tensors: Sequence[Array], is_stateful: bool = False) -> list[Array]:
    """The outputs of one of these concrete functions, and of the last if `index` is out of range.

    Unlike those of `tf.switch_case`, the branches are not inlined, so TensorFlow never meets the operations of one that
    it does not take. Nor does XLA, if it knows the index.
    """
    outputs = (tf.raw_ops.Case if is_stateful else tf.raw_ops.StatelessCase)(
        branch_index=index,
        branches=branches,
        input=tensors,
        Tout=[output.dtype for output in branches[-1].outputs],
        output_shapes=[output.shape for output in branches[-1].outputs],
    )
    return list(outputs)


def export_as(function: Any, replacement: Any, refusal: str | None = None) -> None:
    """Have every copy of `function` hold `replacement` under its name. Both are concrete, with one signature.

    With a `refusal`, writing a SavedModel raises it.
    """
    library = FunctionDefLibrary(function=[replacement.function_def])
    library.function[0].signature.name = function.name
    (renamed,) = from_library(library)

    class Replaced(AtomicFunction):  # type: ignore[misc]
        __slots__ = ()
        children, graph = replacement.inference_fn.children, replacement.graph

        @property
        def _c_func(self) -> Any:
            if refusal and in_save_context():
                raise RuntimeError(refusal)
            return renamed._c_func

    function.inference_fn.__class__ = Replaced
