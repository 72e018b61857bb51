"""The TensorFlow adapter: the Numba kernels on the CPU, and the portable path under XLA, on a GPU and when saved."""

from collections.abc import Iterable, Sequence

import numpy as np
import tensorflow as tf

from regionops.frameworks.base import Framework
from regionops.frameworks.contract import Array, Kernel, Operator, Options
from regionops.frameworks.demands import Demand
from regionops.frameworks.settings import checks_on_device
from regionops.frameworks.tensorflow import execution, gradients
from regionops.frameworks.tensorflow.assertions import checked
from regionops.frameworks.tensorflow.namespace import NAMESPACE
from regionops.runtime.cpu.memory import HostArray


class TensorFlowFramework(Framework):
    name = "TensorFlow"
    namespace = NAMESPACE
    has_unknown_sizes = True

    def adopt(self, value: object) -> Array | None:
        return tf.convert_to_tensor(value) if isinstance(value, (tf.Tensor, tf.Variable, np.ndarray)) else None

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def apply(self, operator: Operator, options: Options, backend: str, *arrays: Array) -> Sequence[Array]:
        pairs = zip(map(tf.convert_to_tensor, arrays), operator.differentiable(options), strict=True)
        tensors = [tensor if variable else tf.stop_gradient(tensor) for tensor, variable in pairs]
        return gradients.apply(operator, options, backend, tensors)

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def evaluate(self, kernel: Kernel, options: Options, backend: str, *arrays: Array) -> Sequence[Array]:
        return execution.run(kernel, options, backend, [*map(tf.stop_gradient, arrays)], ())

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def demand(self, operator: str, demands: Iterable[Demand], arrays: Sequence[Array]) -> Sequence[Array]:
        return checked(operator, demands, arrays)

    def trim(self, operator: str, arrays: Sequence[Array], length: Array) -> Sequence[Array]:
        return [array[:length] for array in arrays]

    def peek(self, array: Array) -> HostArray | None:
        if tf.executing_eagerly() and (execution.is_on_host(array) or checks_on_device()):
            return np.asarray(array.numpy())
        return None


TENSORFLOW = TensorFlowFramework()
