"""What JAX's arrays look like, where they are, and how to make more of them there."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from regionops.core.namespace import Array
from regionops.core.primitive import AnyPrimitive
from regionops.frameworks.jax.symbols import SymbolicCheck
from regionops.frameworks.numpy import dtype_name
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.spec import Spec, Specs


def spec_of(array: Array, batch_rank: int = 0) -> Spec:
    return Spec(tuple(array.shape[batch_rank:]), dtype_name(array.dtype))


def output_specs(primitive: AnyPrimitive, options: Any, given: Specs) -> list[Spec]:
    """Check a call, and describe its outputs. Without JAX's 64-bit mode, kernels write their indices as int32."""
    outputs = _declared_outputs(primitive, options, given)
    index_type = dtype_name(jax.dtypes.canonicalize_dtype("int64"))
    return [Spec(spec.shape, index_type if spec.dtype == "int64" else spec.dtype) for spec in outputs]


@functools.lru_cache(maxsize=256)
def _declared_outputs(primitive: AnyPrimitive, options: Any, given: Specs) -> Sequence[Spec]:
    return primitive.output_specs(options, given, SymbolicCheck(primitive.operator))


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


def put_beside(values: HostArray | list[HostArray], arrays: Sequence[Array]) -> Any:
    """The values on the arrays' one device. Like an operation's output, they are committed to it if any array is."""
    device = device_of(arrays)
    with jax.ensure_compile_time_eval(), jax.default_device(device):
        return jax.device_put(values, device if any(array.committed for array in arrays) else None)
