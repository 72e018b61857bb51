"""Running a primitive, eagerly or in a graph: with Numba where that can be done, and else on the portable path."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager.forwardprop_util import pack_tangents
from tensorflow.python.ops.control_flow_ops import get_enclosing_xla_context
from tensorflow.python.saved_model.save_context import in_save_context

from regionops.core.namespace import Array
from regionops.core.primitive import AnyPrimitive
from regionops.frameworks.numpy import run_kernels
from regionops.frameworks.settings import fall_back, uses_host_kernels
from regionops.frameworks.tensorflow.assertions import GraphCheck
from regionops.frameworks.tensorflow.callbacks import call_back, call_back_or
from regionops.frameworks.tensorflow.namespace import NAMESPACE, spec_of, static_shape, with_static_shape
from regionops.frameworks.tensorflow.versions import view
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.spec import Spec, Specs


def run(primitive: AnyPrimitive, options: Any, backend: str, tensors: Sequence[Array], specs: Specs) -> list[Array]:
    for name, tensor in zip(primitive.inputs.flat_names(len(tensors) + len(specs)), tensors, strict=False):
        if tensor.shape.rank is None:
            raise ValueError(f"{primitive.operator}: {name} must have a known rank; use tf.ensure_shape")
    given = [Spec(static_shape(tensor), tensor.dtype.name) for tensor in tensors]
    described = primitive.output_specs(options, [*given, *map(_static, specs)])

    if backend == "portable":
        outputs = _portable(primitive, options, tensors, specs)
    elif reason := _unavailable_reason(tensors):
        fall_back(primitive.operator, backend, reason)
        outputs = _portable(primitive, options, tensors, specs)
    elif not uses_host_kernels(primitive.operator, backend):
        outputs = _portable(primitive, options, tensors, specs)
    elif tf.executing_eagerly():
        outputs = [*map(_from_host, _on_host(primitive, options, [*map(_view, tensors)], specs))]
    else:
        outputs = _in_graph(primitive, options, backend, tensors, specs, described)
    return [with_static_shape(output, spec.shape) for output, spec in zip(outputs, described, strict=True)]


def is_on_host(tensor: Array) -> bool:
    return "CPU:" in tensor.device


def has_tangents(tensors: Sequence[Array]) -> bool:
    return bool(pack_tangents(list(tensors)).tangents)


def _unavailable_reason(tensors: Sequence[Array]) -> str | None:
    """Why the kernels cannot run, as far as that is known before a graph does."""
    if in_save_context():
        return "a SavedModel cannot call back into Python"
    if not tf.executing_eagerly():
        return "XLA cannot call back into Python" if get_enclosing_xla_context() else None
    if not all(map(is_on_host, tensors)):
        return "TensorFlow has kernels for the CPU only"
    return "forward-mode derivatives need the portable path" if has_tangents(tensors) else None


def _portable(primitive: AnyPrimitive, options: Any, tensors: Sequence[Array], specs: Specs) -> list[Array]:
    if not primitive.is_backward and any(None in static_shape(tensor) for tensor in tensors):
        check = GraphCheck(primitive.operator)
        primitive.output_specs(options, [*map(spec_of, tensors)], check)
        tensors = [*map(check.guard, tensors)]
    return primitive.run_portable(options, NAMESPACE, tensors, specs)


def _on_host(primitive: AnyPrimitive, options: Any, arrays: Sequence[HostArray], specs: Specs) -> Sequence[HostArray]:
    thread_count = tf.config.threading.get_intra_op_parallelism_threads()
    return run_kernels(primitive, options, arrays, specs, thread_count)


def _in_graph(
    primitive: AnyPrimitive,
    options: Any,
    backend: str,
    tensors: Sequence[Array],
    specs: Specs,
    described: Sequence[Spec],
) -> list[Array]:
    # Each of `specs` travels as an empty stack of such arrays. Inside a branch, XLA knows shapes but not values.
    count, arguments = len(tensors), [*tensors, *map(_empty_stack, specs)]

    def on_host(*arrays: HostArray) -> Sequence[HostArray]:
        stacks = [Spec(array.shape, array.dtype.name) for array in arrays[count:]]
        return _on_host(primitive, options, arrays[:count], _unstacked(stacks))

    def portable(*arrays: Array) -> list[Array]:
        return _portable(primitive, options, arrays[:count], _unstacked(map(spec_of, arrays[count:])))

    def zeros(*arrays: Array) -> list[Array]:
        given = [*map(spec_of, arrays)]
        outputs = primitive.output_specs(options, [*given[:count], *_unstacked(given[count:])])
        return [tf.zeros(spec.shape, spec.dtype) for spec in outputs]

    if backend == "kernel":
        refusal = f"{primitive.operator}: backend 'kernel' cannot run"
        return call_back(on_host, arguments, [spec.dtype for spec in described], refusal)
    return call_back_or(on_host, portable, zeros, arguments)


def _empty_stack(spec: Spec) -> Array:
    return tf.ensure_shape(tf.zeros((0, *spec.shape), spec.dtype), (0, *_static(spec).shape))


def _unstacked(stacks: Iterable[Spec]) -> Specs:
    return tuple(Spec(stack.shape[1:], stack.dtype) for stack in stacks)


def _static(spec: Spec) -> Spec:
    """The spec with `None` for the sizes that are tensors."""
    shape: list[Any] = [None if tf.is_tensor(size) else size for size in spec.shape]
    return Spec(tuple(shape), spec.dtype)


def _view(tensor: Array) -> HostArray:
    """`tensor.numpy()` would copy. NumPy's DLPack has no bfloat16, so that travels as its bits."""
    if tensor.dtype == tf.bfloat16:
        return _view(tf.bitcast(tensor, tf.uint16)).view(np.dtype("bfloat16"))
    return view(tensor)


def _from_host(array: HostArray) -> Array:
    if array.dtype.name == "bfloat16":
        return tf.bitcast(_from_host(array.view(np.uint16)), tf.bfloat16)
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__()) if array.size else tf.constant(array)
