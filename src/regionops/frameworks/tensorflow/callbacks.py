"""Calling Python from a graph, which may be written to a file for another process, or be running when this one exits.

A callback's node holds only a number in this process's list of callbacks. Elsewhere that number names nothing, or
somebody else's function. So a graph asks, each time it runs, whether it may call back.
"""

import contextlib
import functools
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from regionops.core.namespace import Array
from regionops.frameworks.tensorflow import shutdown
from regionops.frameworks.tensorflow.functions import GraphFunction, case, device_index, trace
from regionops.runtime.cpu.memory import HostArray

HostCallback = Callable[..., Sequence[HostArray]]
"""Takes and returns NumPy arrays."""
GpuCallback = Callable[..., Sequence[Array]]
"""Takes and returns eager tensors. None of them may be int32."""

# Graphs call back only while this file, which is in TensorFlow's memory, exists. A variable would not do, since each
# version 1 session has its own.
_MARKER = f"ram://regionops-{uuid.uuid4().hex}"
_HOST = "/device:CPU:0"


def call_back_if_possible(
    on_host: HostCallback | None, on_gpu: GpuCallback | None, zeros: GraphFunction, otherwise: Any, *tensors: Array
) -> list[Array]:
    """The callback for the device on which the graph runs. Without one, or in another process, `otherwise`.

    That is a concrete function. `zeros` has the same shapes and types, for a branch that XLA compiles but never takes.
    """
    dtypes = [output.dtype for output in otherwise.outputs]
    branches = {}
    if on_host:
        branches["CPU"] = trace(lambda *arrays: _numpy_function(on_host, arrays, dtypes), tensors)
    if on_gpu:
        branches["GPU"] = trace(lambda *arrays: _py_function(on_gpu, arrays, dtypes), tensors)

    def call() -> list[Array]:
        with contextlib.nullcontext() if on_gpu else tf.device(_HOST):
            return case(device_index(*branches), [*branches.values(), trace(zeros, tensors)], tensors)

    has_callback = device_index(*branches) < len(branches)
    may_call_back = _may_call_back(tensors[0])
    with tf.device(_HOST):  # a condition is read on the host, and would otherwise go to the GPU and back
        calls_back = may_call_back & has_callback
    return list(tf.cond(calls_back, call, lambda: list(otherwise(*tensors))))


def call_back_or_fail(
    on_host: HostCallback, tensors: Sequence[Array], dtypes: Sequence[str], operator: str
) -> list[Array]:
    """The callback in this process, and anywhere else an error."""
    reason = "the graph was traced by another process, or it is exiting"
    with tf.name_scope("backend_kernel_cannot_run_in_this_XLA_program"):  # XLA's error quotes an operation's name
        guard = tf.Assert(_count_markers() > 0, [f"{operator}: backend 'kernel' cannot run: {reason}"])
        with tf.control_dependencies([guard]), tf.device(_HOST):
            return _numpy_function(on_host, tensors, dtypes)


def _numpy_function(callback: HostCallback, tensors: Sequence[Array], dtypes: Sequence[Any]) -> list[Array]:
    return list(tf.numpy_function(shutdown.in_callback()(callback), tensors, dtypes, stateful=False))


def _py_function(callback: GpuCallback, tensors: Sequence[Array], dtypes: Sequence[Any]) -> list[Array]:
    return list(tf.py_function(shutdown.in_callback()(callback), tensors, dtypes))


def _may_call_back(tensor: Array) -> Array:
    """Without an argument, the graph optimiser would lose track of the loop that this is in."""
    arguments = [tf.size(tensor, tf.int64)]  # the tensor itself would be copied from its GPU
    count, zero = trace(lambda size: [_count_markers()], arguments), trace(lambda size: [0], arguments)
    with tf.device(_HOST):
        (markers,) = case(device_index("CPU"), [count, zero], arguments, is_stateful=True)
        return markers > 0


def _count_markers() -> Array:
    _create_marker()
    with tf.device(_HOST):
        # Given a constant, the graph optimiser would look only once.
        draw = tf.raw_ops.RandomUniform(shape=tf.constant([], tf.int32), dtype=tf.float32, seed=1, seed2=1)
        name = tf.where(draw >= 0, _MARKER, "")
        return tf.size(tf.io.matching_files(name), tf.int32)


@functools.cache
def _create_marker() -> None:
    with tf.io.gfile.GFile(_MARKER, "w") as file:
        file.write("")
    shutdown.close_at_exit(_remove_marker)


def _remove_marker() -> None:
    with contextlib.suppress(tf.errors.NotFoundError):
        tf.io.gfile.remove(_MARKER)
