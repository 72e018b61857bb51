"""Building blocks for graphs: concrete functions, calls and branches."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from regionops.core.namespace import Array
from regionops.frameworks.tensorflow.vectorizing import vectorize_with_loop

GraphFunction = Callable[..., Sequence[Array]]


def trace(function: GraphFunction, tensors: Sequence[Array]) -> Any:
    """A concrete function for tensors like these."""
    signature = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors]
    return tf.function(function, autograph=False).get_concrete_function(*signature)


def call(function: Any, tensors: Sequence[Array]) -> list[Array]:
    """With no gradient. A plain call would count as stateful, and so wait for every stateful operation before it."""
    dtypes = [output.dtype for output in function.outputs]
    outputs = tf.raw_ops.PartitionedCall(args=[*map(tf.stop_gradient, tensors)], Tout=dtypes, f=function)
    vectorize_with_loop(outputs[0].op)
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


@contextlib.contextmanager
def without_colocation() -> Iterator[None]:
    """Keep the device of any enclosing `colocate_with`, but not its constraint. `tf.gradients` sets one.

    It would pass to every operation in a function, and override the device of those that must run on the host.
    """
    probe = tf.constant(0).op
    if "_class" not in probe.node_def.attr:
        yield
        return
    with probe.graph.colocate_with(None, ignore_existing=True), tf.device(probe.device):
        yield


def device_index(*types: str) -> Array:
    """The place of the graph's device among these. XLA and TFLite's converter take themselves for none of them."""
    index = tf.raw_ops.DeviceIndex(device_names=types)
    index.op._set_attr("_XlaCompile", tf.compat.v1.AttrValue(b=False))  # or auto-clustering would have XLA answer
    return index
