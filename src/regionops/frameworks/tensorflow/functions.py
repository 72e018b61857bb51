"""Building blocks for graphs: concrete functions, calls and branches."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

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


def device_index(*types: str) -> Array:
    """The place of the graph's device among these. XLA and TFLite's converter take themselves for none of them."""
    index = tf.raw_ops.DeviceIndex(device_names=types)
    index.op._set_attr("_XlaCompile", tf.compat.v1.AttrValue(b=False))  # or auto-clustering would have XLA answer
    return index
