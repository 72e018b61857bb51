"""Calling Python from a graph, which may be written to a file for another process, or be running when this one exits.

A callback's node holds only a number in this process's list of callbacks. Elsewhere that number names nothing, or
somebody else's function. So a graph asks, each time it runs, whether it may call back.
"""

import atexit
import contextlib
import functools
import os
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from regionops.core.namespace import Array
from regionops.frameworks.tensorflow.saving import refuse_saving, save_as
from regionops.runtime.cpu.memory import HostArray

Callback = Callable[..., Sequence[HostArray]]
GraphFunction = Callable[..., Sequence[Array]]

# Graphs call back only while this file, which is in TensorFlow's memory, exists. A variable would not do, since each
# version 1 session has its own.
_MARKER = f"ram://regionops-{uuid.uuid4().hex}"
# For a thread that has just seen the file to reach its callback, or for one to get out of Python afterwards.
_SECONDS_TO_SETTLE = 0.02

_threads_in_callbacks: set[int] = set()


def call_back_or(
    callback: Callback, stock: GraphFunction, zeros: GraphFunction, tensors: Sequence[Array]
) -> list[Array]:
    """`callback(*arrays)` on this process's CPU, and anywhere else `stock(*tensors)`. Neither has a gradient.

    `zeros(*tensors)` has the same shapes and types, for a branch that XLA compiles but never takes.
    """
    in_stock, in_zeros = _trace(stock, tensors), _trace(zeros, tensors)
    dtypes = [output.dtype for output in in_stock.outputs]
    in_python = _trace(lambda *arrays: _numpy_function(callback, arrays, dtypes), tensors)
    # Without an argument, the graph optimiser would lose track of the loop that these are in.
    count_markers, zero = _trace(lambda first: [_count_markers()], tensors[:1]), _trace(lambda first: [0], tensors[:1])

    def choose(*arrays: Array) -> list[Array]:
        def call() -> list[Array]:
            # XLA, and a runtime without Python, would refuse a callback that was inlined here.
            with tf.device("CPU"):
                return _by_device(tf.raw_ops.StatelessCase, in_python, in_zeros, arrays)

        (markers,) = _by_device(tf.raw_ops.Case, count_markers, zero, arrays[:1])
        return list(tf.cond(markers > 0, call, lambda: list(in_stock(*arrays))))

    either = _trace(choose, tensors)
    save_as(either, in_stock)
    return _call(either, tensors)


def call_back(callback: Callback, tensors: Sequence[Array], dtypes: Sequence[str], refusal: str) -> list[Array]:
    """`callback(*arrays)` in this process, with no gradient. Anywhere else an error, which begins with `refusal`."""

    def call(*arrays: Array) -> Sequence[Array]:
        guard = tf.Assert(
            _count_markers() > 0, [f"{refusal}: the graph was traced by another process, or it is exiting"]
        )
        with tf.control_dependencies([guard]):
            return _numpy_function(callback, arrays, dtypes)

    function = _trace(call, tensors)
    refuse_saving(function, f"{refusal}: a SavedModel cannot call back into Python")
    return _call(function, tensors)


def _trace(function: GraphFunction, tensors: Sequence[Array]) -> Any:
    signature = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors]
    return tf.function(function, autograph=False).get_concrete_function(*signature)


def _call(function: Any, tensors: Sequence[Array]) -> list[Array]:
    """A plain call would count as stateful, and so have to wait for every stateful operation before it."""
    dtypes = [output.dtype for output in function.outputs]
    outputs = tf.raw_ops.PartitionedCall(args=[*map(tf.stop_gradient, tensors)], Tout=dtypes, f=function)
    with tf.control_dependencies([tf.group(outputs)]):  # without which, freezing a graph would not inline the call
        return [*map(tf.identity, outputs)]


def _by_device(case: GraphFunction, on_cpu: Any, elsewhere: Any, tensors: Sequence[Array]) -> list[Array]:
    """XLA and TFLite's converter keep only `elsewhere`. The converter cannot read what `tf.switch_case` becomes."""
    index, outputs = tf.raw_ops.DeviceIndex(device_names=["CPU"]), elsewhere.outputs
    dtypes, shapes = [output.dtype for output in outputs], [output.shape for output in outputs]
    return list(
        case(branch_index=index, branches=[on_cpu, elsewhere], input=tensors, Tout=dtypes, output_shapes=shapes)
    )


def _numpy_function(callback: Callback, tensors: Sequence[Array], dtypes: Sequence[Any]) -> list[Array]:
    def call(*arrays: HostArray) -> Sequence[HostArray]:
        _threads_in_callbacks.add(threading.get_ident())
        try:
            return callback(*arrays)
        finally:
            _threads_in_callbacks.discard(threading.get_ident())

    return list(tf.numpy_function(call, tensors, dtypes, stateful=False))


def _count_markers() -> Array:
    _create_marker()
    with tf.device("CPU"):
        # Given a constant, the graph optimiser would look only once.
        name = tf.where(tf.timestamp() > 0, _MARKER, "")
        return tf.size(tf.io.matching_files(name), tf.int32)


@functools.cache
def _create_marker() -> None:
    with tf.io.gfile.GFile(_MARKER, "w") as file:
        file.write("")
    atexit.register(_stop_calling_back)


def _stop_calling_back() -> None:
    """Python ends any thread that asks for the GIL while it exits, and a dataset's iterator would wait for that one."""
    with contextlib.suppress(tf.errors.NotFoundError):
        tf.io.gfile.remove(_MARKER)
    is_busy = True
    while is_busy:
        is_busy = bool(_threads_in_callbacks)
        time.sleep(_SECONDS_TO_SETTLE)
        is_busy |= bool(_threads_in_callbacks)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_threads_in_callbacks.clear)
