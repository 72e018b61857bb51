"""The Numba kernels on TensorFlow's host memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from regionops.core.namespace import Array
from regionops.core.primitive import AnyPrimitive
from regionops.frameworks.numpy import run_kernels
from regionops.frameworks.tensorflow.versions import view
from regionops.runtime.cpu import threads
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.spec import Specs


def holds(tensor: Array) -> bool:
    return "CPU:" in tensor.backing_device


def thread_count() -> int:
    return int(tf.config.threading.get_intra_op_parallelism_threads()) or threads.default_count()


def run(primitive: AnyPrimitive, options: Any, tensors: Sequence[Array], specs: Specs) -> list[Array]:
    """On eager tensors."""
    return [*map(_from_numpy, run_on_arrays(primitive, options, [*map(_view, tensors)], specs))]


def run_on_arrays(primitive: AnyPrimitive, options: Any, arrays: Sequence[HostArray], specs: Specs) -> list[HostArray]:
    signed = [array.view(np.int32) if array.dtype == np.uint32 else array for array in arrays]
    return run_kernels(primitive, options, signed, specs, thread_count())


def _view(tensor: Array) -> HostArray:
    """`tensor.numpy()` would copy. NumPy's DLPack has no bfloat16, so that travels as its bits."""
    if tensor.dtype == tf.bfloat16:
        return _view(_bitcast(tensor, tf.uint16)).view(np.dtype("bfloat16"))
    return view(tensor)


def _from_numpy(array: HostArray) -> Array:
    if array.dtype.name == "bfloat16":
        return _bitcast(_from_numpy(array.view(np.uint16)), tf.bfloat16)
    if array.size:
        return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
    with tf.device("CPU:0"):
        return tf.constant(array)


def _bitcast(tensor: Array, dtype: Any) -> Array:
    with tf.device(tensor.backing_device):  # left to itself, TensorFlow would move the tensor to a GPU
        return tf.bitcast(tensor, dtype)
