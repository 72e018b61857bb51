"""The TensorFlow adapter: the Numba kernels on the CPU, and the portable path under XLA, on a GPU and when saved."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager.forwardprop_util import pack_tangents
from tensorflow.python.saved_model.save_context import in_save_context

from regionops.frameworks.base import Framework
from regionops.frameworks.contract import Array, Kernel, Operator, Options
from regionops.frameworks.demands import Demand
from regionops.frameworks.numpy import NUMPY
from regionops.frameworks.settings import checks_on_device, fall_back
from regionops.frameworks.tensorflow.namespace import TensorFlowNamespace, static_shape
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.spec import Spec, Specs


class TensorFlowFramework(Framework):
    name = "TensorFlow"
    namespace = TensorFlowNamespace()
    has_unknown_sizes = True

    def adopt(self, value: object) -> Array | None:
        return tf.convert_to_tensor(value) if isinstance(value, (tf.Tensor, tf.Variable, np.ndarray)) else None

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def apply(self, operator: Operator, options: Options, backend: str, *arrays: Array) -> Sequence[Array]:
        pairs = zip(map(tf.convert_to_tensor, arrays), operator.differentiable(options), strict=True)
        tensors = [tensor if variable else tf.stop_gradient(tensor) for tensor, variable in pairs]
        return _operation(operator, options, backend, tensors)

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def evaluate(self, kernel: Kernel, options: Options, backend: str, *arrays: Array) -> Sequence[Array]:
        return _run(kernel, options, backend, [*map(tf.stop_gradient, arrays)], ())

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def demand(self, operator: str, demands: Iterable[Demand], arrays: Sequence[Array]) -> Sequence[Array]:
        # In turn, so that the error is that of the first demand which fails.
        guards: list[Array] = []
        for demand in demands:
            if any(map(tf.is_tensor, demand.conditions)):
                with tf.control_dependencies(guards):
                    guards = [_guard(operator, demand)]
        if not guards:
            return arrays
        with tf.control_dependencies(guards):
            return [*map(tf.identity, arrays)]

    def trim(self, operator: str, arrays: Sequence[Array], length: Array) -> Sequence[Array]:
        return [array[:length] for array in arrays]

    def peek(self, array: Array) -> HostArray | None:
        if tf.executing_eagerly() and (_is_on_host(array) or checks_on_device()):
            return np.asarray(array.numpy())
        return None


TENSORFLOW = TensorFlowFramework()


def _guard(operator: str, demand: Demand) -> Array:
    """XLA drops assertions, but refuses to compile a wrong shape. Its error quotes the operation's name."""
    holds, words = tf.reduce_all(tf.stack(demand.conditions)), f"{operator}: {demand.rule}"
    with tf.control_dependencies([tf.Assert(holds, [f"{words}, got", tf.cast(tf.stack(demand.shape), tf.int32)])]):
        return tf.ensure_shape(tf.zeros([tf.cast(holds, tf.int32)]), [1], name=re.sub(r"\W+", "_", words))


def _operation(operator: Operator, options: Options, backend: str, tensors: Sequence[Array]) -> Sequence[Array]:
    # TensorFlow does not say which gradients it will want. In a graph it prunes the others.
    wanted = operator.differentiable(options)

    def run(kernel: Kernel, options: Options, *arrays: Array, like: Specs = ()) -> Sequence[Array]:
        return _backward_step(kernel, options, backend, arrays, like)

    def function(*arrays: Array) -> tuple[Sequence[Array], Callable[..., Any]]:
        results = _run(operator.training, options, backend, arrays, ())
        kept = operator.keep(wanted, arrays, results)
        specs = tuple(Spec(tuple(TENSORFLOW.namespace.shape(array)), array.dtype.name) for array in arrays)

        def backward(gradient: Array, *_: Array) -> Sequence[Array | None]:
            return operator.backward(run, options, wanted, specs, tf.convert_to_tensor(gradient), **kept)

        return results[: operator.forward.result_count], backward

    return list(tf.custom_gradient(function)(*tensors))


def _backward_step(
    kernel: Kernel, options: Options, backend: str, tensors: Sequence[Array], like: Specs
) -> Sequence[Array]:
    """Run a backward kernel. Its own derivatives, which would otherwise be silently zero, are the portable path's."""

    def function(*arrays: Array) -> tuple[Sequence[Array], Callable[..., Any]]:
        def backward(*gradients: Array) -> Sequence[Array | None]:
            with tf.GradientTape() as tape:
                tape.watch([array for array in arrays if array.dtype.is_floating])
                results = kernel.portable(options, TENSORFLOW.namespace, *arrays, *like)
            return list(tape.gradient(list(results), list(arrays), list(gradients)))

        return _run(kernel, options, backend, arrays, like, is_forward=False), backward

    return list(tf.custom_gradient(function)(*tensors))


def _run(
    kernel: Kernel, options: Options, backend: str, tensors: Sequence[Array], like: Specs, is_forward: bool = True
) -> list[Array]:
    for name, tensor in zip(kernel.names(len(tensors)), tensors, strict=True):
        if tensor.shape.rank is None:
            raise ValueError(f"{kernel.operator}: {name} must have a known rank; use tf.ensure_shape")
    given = [Spec(static_shape(tensor), tensor.dtype.name) for tensor in tensors]
    specs = kernel.results(options, *given, *map(_static, like))

    def portable() -> list[Array]:
        xp, arrays = TENSORFLOW.namespace, tensors
        if is_forward and any(None in spec.shape for spec in given):
            arrays = TENSORFLOW.demand(kernel.operator, kernel.sizes(options, *map(xp.shape, tensors)), tensors)
        return list(kernel.portable(options, xp, *arrays, *like))

    def on_host(shapes: Any, *arrays: HostArray) -> Sequence[HostArray]:
        known_like = tuple(Spec(tuple(map(int, shape)), spec.dtype) for shape, spec in zip(shapes, like, strict=True))
        thread_count = tf.config.threading.get_intra_op_parallelism_threads()
        return NUMPY.run(kernel, options, *arrays, like=known_like, thread_count=thread_count)

    def call_back() -> list[Array]:
        shapes = tf.convert_to_tensor([spec.shape for spec in like], tf.int64)
        return list(tf.numpy_function(on_host, [shapes, *tensors], [spec.dtype for spec in specs], stateful=False))

    if backend == "portable":
        results = portable()
    elif in_save_context():
        fall_back(kernel.operator, backend, "a SavedModel cannot call back into Python")
        results = portable()
    elif tf.executing_eagerly() and not all(map(_is_on_host, tensors)):
        fall_back(kernel.operator, backend, "TensorFlow has kernels for the CPU only")
        results = portable()
    elif tf.executing_eagerly() and pack_tangents(list(tensors)).tangents:
        fall_back(kernel.operator, backend, "forward-mode derivatives need the portable path")
        results = portable()
    elif tf.executing_eagerly():
        results = [*map(_from_host, on_host([spec.shape for spec in like], *map(_view, tensors)))]
    elif backend == "kernel":
        results = call_back()
    else:
        # The placer turns this index into a constant. XLA takes the last branch, and never sees the callback.
        results = tf.switch_case(tf.raw_ops.DeviceIndex(device_names=["CPU", "GPU"]), [call_back, portable])
    return [tf.ensure_shape(result, spec.shape) for result, spec in zip(results, specs, strict=True)]


def _static(spec: Spec) -> Spec:
    """The spec with `None` for the sizes that are tensors."""
    shape: list[Any] = [None if tf.is_tensor(size) else size for size in spec.shape]
    return Spec(tuple(shape), spec.dtype)


def _is_on_host(tensor: Array) -> bool:
    return "CPU:" in tensor.device


def _view(tensor: Array) -> HostArray:
    """`tensor.numpy()` would copy. NumPy's DLPack has no bfloat16, so that travels as its bits."""
    if tensor.dtype == tf.bfloat16:
        return _view(tf.bitcast(tensor, tf.uint16)).view(np.dtype("bfloat16"))
    return np.from_dlpack(tensor)


def _from_host(array: HostArray) -> Array:
    if array.dtype.name == "bfloat16":
        return tf.bitcast(_from_host(array.view(np.uint16)), tf.bfloat16)
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__()) if array.size else tf.constant(array)
