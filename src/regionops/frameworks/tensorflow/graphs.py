"""A primitive in a graph, which does not know yet on which device it will run, or in which process.

In this process the graph calls the kernels: through a Python callback, or under XLA through a custom call. Whatever is
exported from it holds the portable path.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from regionops.core.namespace import Array
from regionops.core.primitive import AnyPrimitive
from regionops.frameworks.settings import fall_back, uses_host_kernels
from regionops.frameworks.tensorflow import callbacks, eager, functions, gpu, host, xla
from regionops.frameworks.tensorflow.invocation import Invocation, empty_stack, run_portable, unsigned
from regionops.frameworks.tensorflow.namespace import spec_of
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.spec import Spec, Specs


def run(
    primitive: AnyPrimitive,
    options: Any,
    backend: str,
    under_xla: bool,
    tensors: Sequence[Array],
    specs: Specs,
    dtypes: Sequence[str],
) -> list[Array]:
    """`dtypes` are those of the outputs. If the graph may launch kernels on a GPU, int32 ones come as uint32."""
    operator = primitive.operator
    if under_xla and (reason := xla.unavailable_reason()):
        fall_back(operator, backend, reason, mendable=True)
        return run_portable(primitive, options, tensors, specs)
    uses_host, uses_gpu = uses_host_kernels(operator, backend), _uses_gpu_kernels(operator, backend)
    if not uses_host and not uses_gpu:
        return run_portable(primitive, options, tensors, specs)
    if uses_gpu:
        tensors, dtypes = [*map(unsigned, tensors)], ["uint32" if dtype == "int32" else dtype for dtype in dtypes]

    invocation, arguments = Invocation(primitive, options, len(tensors)), [*tensors, *map(empty_stack, specs)]
    on_host = partial(_on_host, invocation, dtypes) if uses_host else None
    on_gpu = partial(_on_gpu, invocation, backend) if uses_gpu else None
    refusal = f"{operator}: backend 'kernel' cannot run" if backend == "kernel" else None
    without_kernels = functions.trace(partial(_without_kernels, invocation, dtypes, refusal), arguments)

    with_kernels: functions.GraphFunction = partial(callbacks.call_back_or, on_host, on_gpu, without_kernels)
    if under_xla:
        with_kernels = partial(xla.call_or, invocation, with_kernels, without_kernels)
    function = functions.trace(with_kernels, arguments)
    if tf.compat.v1.executing_eagerly_outside_functions():  # a version 1 session itself runs a copy
        saving_error = refusal and f"{refusal}: a SavedModel cannot call back into Python"
        functions.export_as(function, without_kernels, saving_error)
    return functions.call(function, arguments)


def _uses_gpu_kernels(operator: str, backend: str) -> bool:
    """Without them, kernels that were asked for by name run on the CPU."""
    reason = gpu.unavailable_reason()
    if reason is not None and backend != "kernel":
        fall_back(operator, backend, reason, mendable=True)
    return gpu.are_visible() and reason is None


def _without_kernels(
    invocation: Invocation, dtypes: Sequence[str], refusal: str | None, *arguments: Array
) -> list[Array]:
    """For wherever the kernels are out of reach: the portable path, or with a `refusal` a callback that fails there."""
    if refusal:
        return callbacks.call_back(partial(_on_host, invocation, dtypes), arguments, dtypes, refusal)
    primitive, options, count = invocation
    outputs = run_portable(primitive, options, arguments[:count], invocation.specs([*map(spec_of, arguments)]))
    return [*map(unsigned, outputs)] if "uint32" in dtypes else outputs


def _on_host(invocation: Invocation, dtypes: Sequence[str], *arguments: HostArray) -> list[HostArray]:
    primitive, options, count = invocation
    specs = invocation.specs([Spec(array.shape, array.dtype.name) for array in arguments])
    return [*map(np.ndarray.view, host.run_on_arrays(primitive, options, arguments[:count], specs), dtypes)]


def _on_gpu(invocation: Invocation, backend: str, *arguments: Array) -> list[Array]:
    primitive, options, count = invocation
    specs = invocation.specs([Spec(tuple(tensor.shape), tensor.dtype.name) for tensor in arguments])
    with tf.device(arguments[0].backing_device):
        return [*map(unsigned, eager.run(primitive, options, backend, arguments[:count], specs))]
