"""Kernels inside XLA programs: as callbacks, on XLA's own buffers and stream."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from regionops.core.namespace import Array
from regionops.core.primitive import AnyPrimitive
from regionops.frameworks.dlpack import address_in
from regionops.frameworks.jax import gpu
from regionops.frameworks.jax.arrays import output_specs, spec_of
from regionops.runtime.cpu import threads
from regionops.runtime.spec import Spec, Specs


def on_host(primitive: AnyPrimitive, options: Any, arrays: Sequence[Array], specs: Specs) -> Sequence[Array]:
    def callback(ctx: Any, outputs: Sequence[Any], *buffers: Any) -> None:
        views = [*map(np.asarray, buffers)]
        primitive.run_cpu(options, threads.default_count(), views, specs, [*map(np.asarray, outputs)])

    return _call_back(callback, output_specs(primitive, options, (*map(spec_of, arrays), *specs)), arrays)


def on_gpu(primitive: AnyPrimitive, options: Any, arrays: Sequence[Array], specs: Specs) -> Sequence[Array]:
    given = [*map(spec_of, arrays)]
    described = output_specs(primitive, options, (*given, *specs))
    # Loading a kernel waits for its GPU. In the callback, that GPU could be in a collective that waits for this thread.
    allocations, plans = gpu.plan(primitive, options, given, specs, described)

    def callback(ctx: Any, allocated: Sequence[Any], *buffers: Any) -> None:
        _, ordinal = allocated[0].__dlpack_device__()
        plans[ordinal].launch(ctx.stream, [*map(_address, (*buffers, *allocated))])

    # XLA lends scratch memory as a further output, which nothing uses.
    return _call_back(callback, allocations, arrays)[: len(described)]


def _call_back(callback: Callable[..., None], described: Sequence[Spec], arrays: Sequence[Array]) -> Sequence[Array]:
    # Experimental in JAX, so nothing else may use it.
    from jax.experimental.buffer_callback import buffer_callback

    shapes = tuple(jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in described)
    return [*buffer_callback(callback, shapes, vmap_method="sequential")(*arrays)]


def _address(buffer: Any) -> int:
    """`__cuda_array_interface__` would be simpler, but has no bfloat16."""
    return address_in(buffer.__dlpack__())
