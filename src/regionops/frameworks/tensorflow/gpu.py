"""The Triton kernels on TensorFlow's GPU memory."""

import functools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.framework.ops import EagerTensor

from regionops.core.namespace import Array
from regionops.core.primitive import AnyPrimitive
from regionops.frameworks.dlpack import address_in
from regionops.frameworks.tensorflow.invocation import checked_outputs, signed_spec, unsigned
from regionops.frameworks.tensorflow.namespace import static_spec_of
from regionops.runtime.cuda import launcher, targets
from regionops.runtime.cuda.recipe import POINTER_ALIGNMENT
from regionops.runtime.loading import ctrl_c_deferred
from regionops.runtime.spec import Spec, Specs

_DEFAULT_STREAM = 0


def are_visible() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def unavailable_reason() -> str | None:
    """Why the Triton kernels cannot run on all of TensorFlow's GPUs, if they cannot. A graph may be placed on any."""
    return next(filter(None, map(_unavailable_reason, tf.config.get_visible_devices("GPU"))), None)


@functools.cache
def _unavailable_reason(device: Any) -> str | None:
    capability = tf.config.experimental.get_device_details(device).get("compute_capability")
    if capability is None or not tf.test.is_built_with_cuda():
        return "there are no kernels for this kind of GPU"
    return targets.unavailable_reason(10 * capability[0] + capability[1])


def holds(tensor: Array) -> bool:
    return "GPU:" in tensor.backing_device


def placed_with(tensors: Sequence[Array]) -> AbstractContextManager[Any]:
    """Eager operations go to the GPU of the first tensor that has one. TensorFlow would choose its first GPU."""
    device = next((each.backing_device for each in tensors if isinstance(each, EagerTensor) and holds(each)), None)
    return tf.device(device) if device and tf.executing_eagerly() else nullcontext()


def run(primitive: AnyPrimitive, options: Any, tensors: Sequence[Array], specs: Specs) -> list[Array]:
    """On eager tensors, on the GPU of the first that has one. int32 outputs come as uint32.

    TensorFlow's stream is out of reach here. Asking for an address waits for it, and with that for whatever used the
    newly allocated memory before. The kernels are then waited for in turn.
    """
    given = tuple([signed_spec(static_spec_of(tensor)) for tensor in tensors])
    described = checked_outputs(primitive, options, given + specs)
    device = next(filter(holds, tensors)).backing_device
    with tf.device(device):
        outputs = [*map(_allocate, described)]
        if not any(math.prod(spec.shape) for spec in described):
            return outputs
        tensors = [
            tensor if tensor.backing_device == device else tf.identity(tensor) for tensor in map(unsigned, tensors)
        ]
        addresses = [*map(_address, [*tensors, *outputs])]
        launches = plan(primitive, options, given, specs, addresses)
        if launches.scratch_bytes:
            scratch = _allocate(Spec((launches.scratch_bytes // 4,), "float32"))
            addresses.append(_address(scratch))
    with ctrl_c_deferred():  # or the tensors would be freed while the kernels still use them
        try:
            launches.launch(_DEFAULT_STREAM, addresses)
        finally:
            launches.gpu.synchronize(_DEFAULT_STREAM)
    return outputs


class Launches(NamedTuple):
    """A call's kernels, compiled and loaded."""

    gpu: launcher.Device
    plan: launcher.Plan
    scratch_bytes: int
    rows: int = 0

    def launch(self, stream: int, addresses: Sequence[int]) -> None:
        """The addresses are those of the inputs, the outputs, and the scratch if there is any."""
        self.plan.launch(stream, [*addresses, self.rows])


def plan(primitive: AnyPrimitive, options: Any, given: Specs, specs: Specs, addresses: Sequence[int]) -> Launches:
    """For a call that has been checked, with the addresses of its inputs and outputs. Some output has elements."""
    # TensorFlow numbers only the GPUs that the program lets it see, and may split one into several.
    ordinal = launcher.ordinal_of(max(addresses[len(given) :]))
    are_aligned = tuple([address % POINTER_ALIGNMENT == 0 for address in addresses[: len(given)]])
    rows = given[0].shape[0] if primitive.row_step else 0
    if rows:
        given = primitive.with_spare_rows(given)
    return _plan(primitive, options, given, specs, are_aligned, rows > 0, ordinal)._replace(rows=rows)


@functools.lru_cache(maxsize=2048)
def _plan(
    primitive: AnyPrimitive,
    options: Any,
    given: Specs,
    specs: Specs,
    are_aligned: tuple[bool, ...],
    has_spare_rows: bool,
    ordinal: int,
) -> Launches:
    gpu, outputs = launcher.device(ordinal), checked_outputs(primitive, options, given + specs)
    arrays = [(spec, spec.strides(), is_aligned) for spec, is_aligned in zip(given, are_aligned, strict=True)]
    recipe = primitive.record(
        options, arrays, specs, outputs, has_spare_rows=has_spare_rows, capabilities=[gpu.capability]
    )
    return Launches(gpu, launcher.Plan(recipe, gpu), recipe.scratch_bytes)


def _allocate(spec: Spec) -> Array:
    shape = _shape_tensor(spec.shape)
    if spec.dtype == "int32":  # `Empty` has no kernel for uint32
        return tf.raw_ops.Bitcast(input=tf.raw_ops.Empty(shape=shape, dtype=tf.float32), type=tf.uint32)
    return tf.raw_ops.Empty(shape=shape, dtype=tf.as_dtype(spec.dtype))


@functools.lru_cache(maxsize=256)
def _shape_tensor(shape: tuple[int, ...]) -> Array:
    """Given a tuple, an eager operation takes a slow path."""
    with tf.device("CPU:0"):
        return tf.constant(shape, tf.int32, [len(shape)])


def _address(tensor: Array) -> int:
    return address_in(tf.experimental.dlpack.to_dlpack(tensor))
