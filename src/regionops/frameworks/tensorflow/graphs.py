"""A primitive in a graph, which does not know yet on which device it will run, or in which process.

So it becomes the call of a function that chooses as it runs:

    under XLA, if it was traced for that          xla.py
    ├─ all sizes are fixed ─────────────────────► a custom call of the kernels
    └─ a size depends on the data ──────────────► the fallback
    otherwise                                     callbacks.py
    ├─ in this process, on the CPU ─────────────► `tf.numpy_function`, with the Numba kernels
    ├─ in this process, on a GPU ───────────────► `tf.py_function`, with the Triton kernels
    └─ anywhere else ───────────────────────────► the fallback

The fallback is the portable path, or an error if the kernels were asked for by name. A SavedModel holds it alone.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from regionops.core.namespace import Array
from regionops.core.primitive import AnyPrimitive
from regionops.frameworks.settings import fall_back, uses_host_kernels
from regionops.frameworks.tensorflow import callbacks, eager, exporting, functions, gpu, host, xla
from regionops.frameworks.tensorflow.invocation import Invocation, empty_stack, run_portable, unsigned
from regionops.frameworks.tensorflow.namespace import spec_of, static_spec_of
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
    uses_host, uses_gpu = uses_host_kernels(operator, backend), _uses_gpu_kernels(operator, backend, tensors)
    if not uses_host and not uses_gpu:
        return run_portable(primitive, options, tensors, specs)
    if uses_gpu:
        tensors, dtypes = [*map(unsigned, tensors)], ["uint32" if dtype == "int32" else dtype for dtype in dtypes]

    invocation = Invocation(primitive, options, len(tensors), tuple(dtypes))
    arguments = [*tensors, *map(empty_stack, specs)]
    fallback = functions.trace(partial(_on_host_or_fail if backend == "kernel" else _portable, invocation), arguments)
    on_host = partial(_on_host, invocation) if uses_host else None
    on_gpu = partial(_on_gpu, invocation, backend) if uses_gpu else None
    outside_xla = partial(callbacks.call_back_if_possible, on_host, on_gpu, partial(_zeros, invocation), fallback)

    if under_xla:
        function = functions.trace(partial(xla.call_if_compiled, invocation, outside_xla, fallback), arguments)
        exporting.copy_as(function, fallback)  # a custom call cannot ask whether it is in the right process
    else:
        function = functions.trace(outside_xla, arguments)
        exporting.save_as(function, fallback)
    if backend == "kernel":
        message = f"{operator}: backend 'kernel' cannot run: a SavedModel cannot call back into Python"
        exporting.refuse_saving(function, message)
    return functions.call(function, arguments)


def _uses_gpu_kernels(operator: str, backend: str, tensors: Sequence[Array]) -> bool:
    """Without them, kernels that were asked for by name run on the CPU."""
    if not gpu.are_visible():
        return False
    reason = gpu.unavailable_reason()
    jobs = {tf.DeviceSpec.from_string(tensor.device).job for tensor in tensors} - {None, "localhost"}
    if jobs and not tf.compat.v1.executing_eagerly_outside_functions():  # `tf.py_function` would not know the device
        reason = "the GPU kernels cannot run in the sessions of a cluster"
    if reason is not None and backend != "kernel":
        fall_back(operator, backend, reason, mendable=True)
    return reason is None


def _portable(invocation: Invocation, *arguments: Array) -> list[Array]:
    primitive, options, count, dtypes = invocation
    outputs = run_portable(primitive, options, arguments[:count], invocation.specs([*map(spec_of, arguments)]))
    return [unsigned(each) if dtype == "uint32" else each for each, dtype in zip(outputs, dtypes, strict=True)]


def _zeros(invocation: Invocation, *arguments: Array) -> list[Array]:
    described = invocation.output_specs([*map(spec_of, arguments)])
    return [*map(tf.zeros, [spec.shape for spec in described], invocation.output_dtypes)]


def _on_host_or_fail(invocation: Invocation, *arguments: Array) -> list[Array]:
    callback, operator = partial(_on_host, invocation), invocation.primitive.operator
    return callbacks.call_back_or_fail(callback, arguments, invocation.output_dtypes, operator)


def _on_host(invocation: Invocation, *arguments: HostArray) -> list[HostArray]:
    primitive, options, count, dtypes = invocation
    specs = invocation.specs([Spec(array.shape, array.dtype.name) for array in arguments])
    return [*map(np.ndarray.view, host.run_on_arrays(primitive, options, arguments[:count], specs), dtypes)]


def _on_gpu(invocation: Invocation, backend: str, *arguments: Array) -> list[Array]:
    primitive, options, count, _ = invocation
    specs = invocation.specs([*map(static_spec_of, arguments)])
    with gpu.placed_with(arguments):
        return [*map(unsigned, eager.run(primitive, options, backend, arguments[:count], specs))]
