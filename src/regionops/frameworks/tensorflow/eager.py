"""A primitive on eager tensors, on the device that holds them."""

from collections.abc import Sequence
from typing import Any

from tensorflow.python.eager.forwardprop_util import pack_tangents

from regionops.core.namespace import Array
from regionops.core.primitive import AnyPrimitive
from regionops.frameworks.settings import fall_back, uses_host_kernels
from regionops.frameworks.tensorflow import gpu, host
from regionops.frameworks.tensorflow.invocation import run_portable
from regionops.runtime.cuda.lowering import KernelError
from regionops.runtime.spec import Specs


def run(primitive: AnyPrimitive, options: Any, backend: str, tensors: Sequence[Array], specs: Specs) -> list[Array]:
    """If any tensor is on a GPU, the work goes there. int32 outputs then come as uint32."""
    operator = primitive.operator
    if has_tangents(tensors):
        fall_back(operator, backend, "forward-mode derivatives need the portable path")
    elif all(map(host.holds, tensors)):
        if uses_host_kernels(operator, backend):
            return host.run(primitive, options, tensors, specs)
    elif any(map(gpu.holds, tensors)):
        reason = gpu.unavailable_reason()
        if reason is None:
            try:
                return gpu.run(primitive, options, tensors, specs)
            except KernelError as error:
                reason = str(error)
        fall_back(operator, backend, reason, mendable=True)
    else:
        fall_back(operator, backend, "there are no kernels for this device")
    return run_portable(primitive, options, tensors, specs)


def has_tangents(tensors: Sequence[Array]) -> bool:
    return bool(pack_tangents(list(tensors)).tangents)
