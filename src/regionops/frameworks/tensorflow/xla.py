"""The kernels inside XLA programs: a custom call whose handler runs them on XLA's own buffers and stream."""

import contextlib
import functools
import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python.xla import remove_dynamic_dimension_size
from tensorflow.python.ops.control_flow_ops import get_enclosing_xla_context
from tensorflow.python.ops.control_flow_util_v2 import maybe_set_lowering_attr

from regionops.core.namespace import Array
from regionops.frameworks.settings import host_unavailable_reason
from regionops.frameworks.tensorflow import ffi, gpu, host, stablehlo
from regionops.frameworks.tensorflow.assertions import GraphCheck
from regionops.frameworks.tensorflow.functions import GraphFunction, case, device_index, trace
from regionops.frameworks.tensorflow.invocation import Invocation, signed_spec
from regionops.frameworks.tensorflow.namespace import spec_of, static_shape
from regionops.runtime.cpu.memory import ForeignMemory, HostArray
from regionops.runtime.loading import compile_lock
from regionops.runtime.spec import Spec

_TARGET = "regionops"

_invocations: dict[str, Invocation] = {}
"""By a digest, which a program that XLA has cached on disk can never take for another's."""


def is_tracing() -> bool:
    """Whether the graph that is being built is one for XLA."""
    return not tf.executing_eagerly() and get_enclosing_xla_context() is not None


def unavailable_reason() -> str | None:
    """Why XLA cannot run the kernels, if it cannot. A function may be compiled for any device that TensorFlow has."""
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return "XLA cannot reach the kernels from a version 1 graph"
    devices = [tf.DeviceSpec.from_string(device.name) for device in tf.config.list_logical_devices()]
    if others := {device.device_type for device in devices} - {"CPU", "GPU"}:
        return f"there are no kernels for {min(others)} devices"
    if len({(device.job, device.task) for device in devices}) > 1:
        return "XLA cannot reach the kernels from another process of the cluster"
    return ffi.unavailable_reason() or host_unavailable_reason() or gpu.unavailable_reason()


def call_if_compiled(
    invocation: Invocation, outside_xla: GraphFunction, fallback: Any, *arguments: Array
) -> list[Array]:
    """A `tf.function` that was first called under XLA keeps that trace for calls outside it, so both are needed."""
    under_xla = trace(functools.partial(_call_unless_padded, invocation, fallback), arguments)

    def in_a_branch(*arrays: Array) -> list[Array]:
        """A branch of its own is not inlined. TensorFlow refuses a graph that holds XLA's operations."""
        return case(_is_compiled(), [under_xla], arrays)

    outputs = case(_is_compiled(), [trace(outside_xla, arguments), trace(in_a_branch, arguments)], arguments)
    # Outside XLA these two must be inlined, or they could not span devices. `tf.switch_case` would see to that, but it
    # fails on the gradients of XLA's padded arrays.
    maybe_set_lowering_attr(outputs[0].op, lower_using_switch_merge=True)
    return _through_loop(outputs)


def _is_compiled() -> Array:
    """1 under XLA, and else 0."""
    return tf.cast(device_index("CPU", "GPU") > 1, tf.int32)


def _call_unless_padded(invocation: Invocation, fallback: Any, *arguments: Array) -> list[Array]:
    """Where a size depends on the data, XLA pads the array, and tells a custom call only its largest size.

    Only then does it keep the branch with `fallback`, a concrete function.
    """

    def call(*arrays: Array) -> list[Array]:
        padded, check = [*map(_at_largest_size, arrays)], GraphCheck(invocation.primitive.operator)
        invocation.output_specs([*map(spec_of, padded)], check)
        operands = [*map(check.guard, padded)]
        shapes = [spec.shape for spec in invocation.output_specs([*map(spec_of, operands)])]
        results = [*map(Spec, shapes, invocation.output_dtypes)]
        return stablehlo.custom_call(_TARGET, _register(invocation), operands, results)

    unknown = [argument for argument in arguments if None in static_shape(argument)]
    if not unknown:
        return call(*arguments)
    sizes, largest = (tf.concat([*map(tf.shape, arrays)], 0) for arrays in (unknown, map(_at_largest_size, unknown)))
    is_padded = tf.cast(tf.reduce_any(sizes < largest), tf.int32)
    return case(is_padded, [trace(call, arguments), fallback], arguments)


def _through_loop(outputs: Sequence[Array]) -> list[Array]:
    """When a size follows from a value, as in `indices[:count]`, XLA traces that value back.

    It can crash at a branch or a call, but stops at a loop. This one does nothing, and is removed later.
    """
    _, same = tf.while_loop(lambda step, _: step < 1, lambda step, same: (step + 1, same), (0, list(outputs)))
    return list(same)


def _at_largest_size(array: Array) -> Array:
    shape = static_shape(array)
    for axis, size in enumerate(shape):
        if size is None:
            array = remove_dynamic_dimension_size(array, axis)
    return tf.ensure_shape(array, shape)


def _register(invocation: Invocation) -> str:
    """The attribute by which the handlers know it."""
    with compile_lock():
        _register_handlers()
    digest = hashlib.sha256(repr(invocation[1:]).encode()).hexdigest()
    name = f"{invocation.primitive.name}-{digest}"
    _invocations[name] = invocation
    return name


@functools.cache
def _register_handlers() -> None:
    ffi.register(_TARGET, "Host", _run_on_host)
    if gpu.are_visible():
        ffi.register(_TARGET, "CUDA", _run_on_gpu)


def _run_on_host(frame: ffi.CallFrame) -> None:
    primitive, options, count, _ = invocation = _checked(frame)
    arrays = [*map(_view, frame.operand_specs[:count], frame.operand_addresses)]
    outputs = [*map(_view, frame.result_specs, frame.result_addresses)]
    primitive.run_cpu(options, host.thread_count(), arrays, invocation.specs(frame.operand_specs), outputs)


def _run_on_gpu(frame: ffi.CallFrame) -> None:
    primitive, options, count, _ = invocation = _checked(frame)
    if not any(math.prod(spec.shape) for spec in frame.result_specs):
        return
    given = tuple(map(signed_spec, frame.operand_specs[:count]))
    addresses = [*frame.operand_addresses[:count], *frame.result_addresses]
    launches = gpu.plan(primitive, options, given, invocation.specs(frame.operand_specs), addresses)
    with contextlib.ExitStack() as stack:
        if launches.scratch_bytes:
            addresses.append(stack.enter_context(frame.scratch(launches.scratch_bytes)))
        launches.launch(frame.stream(), addresses)


def _checked(frame: ffi.CallFrame) -> Invocation:
    invocation = _invocations[frame.attribute]
    _check(invocation, tuple(frame.operand_specs))
    return invocation


_check = functools.lru_cache(maxsize=256)(Invocation.output_specs)
"""The kernels trust their shapes, so no buffer reaches them unchecked."""


def _view(spec: Spec, address: int) -> HostArray:
    shape, dtype, _ = signed_spec(spec)
    memory: Any = ForeignMemory.from_address(address)
    return np.ndarray(shape, dtype, memory)
