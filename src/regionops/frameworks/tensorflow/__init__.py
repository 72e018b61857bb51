"""The TensorFlow adapter: the kernels in this process, and the portable path in whatever is exported from it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from regionops.frameworks.tensorflow import versions  # noqa: F401  (first, since it refuses a release that is too old)

# isort: split
from regionops.core.namespace import Array
from regionops.core.op import AnyOp
from regionops.core.primitive import AnyPrimitive
from regionops.frameworks.base import Framework
from regionops.frameworks.settings import checks_on_device
from regionops.frameworks.tensorflow import execution, gpu, gradients, host, xla
from regionops.frameworks.tensorflow.assertions import GraphCheck
from regionops.frameworks.tensorflow.invocation import signed
from regionops.frameworks.tensorflow.namespace import NAMESPACE
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.spec import Specs


class TensorFlowFramework(Framework):
    name = "TensorFlow"
    namespace = NAMESPACE

    def adopt(self, value: object) -> Array | None:
        return tf.convert_to_tensor(value) if isinstance(value, (tf.Tensor, tf.Variable, np.ndarray)) else None

    def check(self, operator: str) -> GraphCheck:
        return GraphCheck(operator)

    def _apply(self, op: AnyOp, options: Any, backend: str, arrays: Sequence[Array]) -> Sequence[Array]:
        tensors = [*map(tf.convert_to_tensor, arrays)]
        with gpu.placed_with(tensors):
            pairs = zip(tensors, op.is_differentiable(options), strict=True)
            tensors = [tensor if varies else tf.stop_gradient(tensor) for tensor, varies in pairs]
            return gradients.apply(op, options, backend, tensors)

    def _call(
        self, primitive: AnyPrimitive, options: Any, backend: str, arrays: Sequence[Array], specs: Specs
    ) -> Sequence[Array]:
        if primitive.is_backward:
            return gradients.run_backward(backend, xla.is_tracing(), primitive, options, arrays, specs)
        with gpu.placed_with(arrays):
            constants = [*map(tf.stop_gradient, arrays)]
            return [*map(signed, execution.run(primitive, options, backend, xla.is_tracing(), constants, specs))]

    def _trim(self, operator: str, arrays: Sequence[Array], length: Array) -> Sequence[Array]:
        if not xla.is_tracing():
            return [array[:length] for array in arrays]
        # XLA would make constants of all that the end of a slice depends on, and compile again for every call.
        # `tf.boolean_mask` and `tf.gather` would not compile for a GPU in TensorFlow 2.22.
        kept = tf.where(tf.range(tf.shape(arrays[0], length.dtype)[0]) < length)
        return [tf.gather_nd(array, kept) for array in arrays]

    def peek(self, array: Array) -> HostArray | None:
        if tf.executing_eagerly() and (host.holds(array) or checks_on_device()):
            return np.asarray(array.numpy())
        return None


TENSORFLOW = TensorFlowFramework()
