"""What JAX's arrays look like, where they are, and how to make more of them there."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax

from regionops.core.check import Check
from regionops.core.namespace import Array
from regionops.core.primitive import AnyPrimitive
from regionops.core.sizes import UnknownSize
from regionops.frameworks.jax.versions import InconclusiveDimensionOperation, as_varying, varying_axes
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.spec import Spec, Specs


class _SymbolicCheck(Check):
    """JAX can decide some conditions on symbolic sizes, and asking it ties nothing down."""

    def defer(self, holds: UnknownSize, rule: str, got: Any, wanted: Sequence[Any]) -> None:
        with contextlib.suppress(InconclusiveDimensionOperation):
            self.require(bool(holds.compute()), rule, got)


def spec_of(array: Array) -> Spec:
    return Spec(tuple(array.shape), array.dtype.name)


def output_specs(primitive: AnyPrimitive, options: Any, given: Specs) -> list[Spec]:
    """Check a call, and describe its outputs. Without JAX's 64-bit mode, kernels write their indices as int32."""
    outputs = primitive.output_specs(options, given, _SymbolicCheck(primitive.operator))
    return [Spec(spec.shape, jax.dtypes.canonicalize_dtype(spec.dtype).name) for spec in outputs]


def is_traced(array: Array) -> bool:
    return isinstance(array, jax.core.Tracer)


def device_of(arrays: Sequence[Array]) -> Any:
    """The one device on which JAX would compute with these, or `None` if any is traced or a mesh is involved.

    Arrays that are not committed to a device follow those that are.
    """
    if not jax.sharding.get_abstract_mesh().empty:
        return None
    for array in arrays:
        if is_traced(array) or not isinstance(getattr(array, "sharding", None), jax.sharding.SingleDeviceSharding):
            return None
    devices = {array.device for array in [array for array in arrays if array.committed] or arrays}
    return devices.pop() if len(devices) == 1 else None


def are_on_host(arrays: Sequence[Array]) -> bool:
    """Whether their device is a CPU, where NumPy can read them as they lie."""
    device = device_of(arrays)
    return device is not None and device.platform == "cpu"


def put_beside(values: HostArray, arrays: Sequence[Array]) -> Array:
    """The values on the arrays' one device. Like an operation's output, they are committed to it if any array is."""
    device = device_of(arrays)
    with jax.ensure_compile_time_eval(), jax.default_device(device):
        return jax.device_put(values, device if any(array.committed for array in arrays) else None)


def varying_with(array: Array, others: Sequence[Array]) -> Array:
    """Under `shard_map`, mark an array as differing between devices wherever the others do.

    JAX would otherwise take it to be the same everywhere, and leave a sum out of the gradient.
    """
    axes = {axis for other in others for axis in varying_axes(other)} - varying_axes(array)
    return as_varying(array, tuple(axes)) if axes else array
