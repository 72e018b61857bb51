"""Kernels on concrete arrays, without XLA, which would compile and keep a program for each new box count."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regionops.core.namespace import Array
from regionops.core.primitive import AnyPrimitive
from regionops.frameworks.jax import gpu
from regionops.frameworks.jax.arrays import device_of, output_specs, spec_of
from regionops.frameworks.jax.versions import major_to_minor
from regionops.runtime.cpu import memory, threads
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cuda import launcher
from regionops.runtime.cuda.recipe import ALLOCATION_ALIGNMENT
from regionops.runtime.loading import ctrl_c_deferred
from regionops.runtime.spec import ITEM_SIZES, Spec, Specs, ceil_divide, next_power_of_two


def on_host(primitive: AnyPrimitive, options: Any, arrays: Sequence[Array], specs: Specs = ()) -> list[HostArray]:
    """The outputs are aligned, so JAX takes them over without a copy."""
    described = output_specs(primitive, options, (*map(spec_of, arrays), *specs))
    outputs = [memory.aligned_empty(spec.shape, spec.dtype) for spec in described]
    primitive.run_cpu(options, threads.default_count(), [*map(np.asarray, arrays)], specs, outputs)
    return outputs


def can_launch(arrays: Sequence[Array]) -> bool:
    """Whether they all lie in row-major order in the memory of one GPU that has kernels."""
    device = device_of(arrays)
    if device is None or not device.platform == jax.default_backend() == "gpu" or gpu.unavailable_reason():
        return False
    return all(
        array.device == device
        and array.sharding.memory_kind == "device"
        and major_to_minor(array) == tuple(range(array.ndim))
        for array in arrays
    )


def on_gpu(primitive: AnyPrimitive, options: Any, arrays: Sequence[Array]) -> list[HostArray]:
    """The outputs, in host memory. XLA's stream is out of reach here, so this waits for the GPU before and after."""
    device = arrays[0].device
    given = tuple(map(spec_of, arrays))
    outputs, rows = output_specs(primitive, options, given), len(arrays[0])
    has_spare_rows = primitive.row_step > 0 and rows > 0
    if has_spare_rows:
        given = primitive.with_spare_rows(given)
    planned = tuple(output_specs(primitive, options, given))
    allocations, plans = _plan(primitive, options, given, (), planned, has_spare_rows)
    *starts, total = itertools.accumulate(map(_room_for, allocations), initial=0)
    with jax.ensure_compile_time_eval():
        block = jnp.empty(next_power_of_two(total), jnp.uint8, device=device)  # JAX compiles this for each size
    *addresses, base = [array.block_until_ready().unsafe_buffer_pointer() for array in (*arrays, block)]
    allocated, ordinal = [base + start for start in starts], device.local_hardware_id
    with ctrl_c_deferred():  # or the block would be freed while kernels still write to it
        plans[ordinal].launch(0, [*addresses, *allocated, rows])
        return [*map(launcher.device(ordinal).read, allocated, outputs)]


_plan = functools.lru_cache(maxsize=64)(gpu.plan)


def _room_for(spec: Spec) -> int:
    return ceil_divide(math.prod(spec.shape) * ITEM_SIZES[spec.dtype], ALLOCATION_ALIGNMENT) * ALLOCATION_ALIGNMENT
