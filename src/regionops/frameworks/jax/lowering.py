"""Choosing between kernels and the portable path when a program is lowered.

Only then is it known which device a program is for, and whether it is being exported. A jaxpr holds no choice, so the
one that JAX has cached for a function serves every device and an export alike.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import mlir

from regionops.core.namespace import Array
from regionops.core.primitive import AnyPrimitive
from regionops.core.sizes import map_shape
from regionops.frameworks.jax import callbacks, gpu
from regionops.frameworks.jax.arrays import spec_of
from regionops.frameworks.jax.calls import Call
from regionops.frameworks.jax.namespace import NAMESPACE
from regionops.frameworks.jax.symbols import provably_positive
from regionops.frameworks.jax.versions import CALLBACKS_UNAVAILABLE_REASON, enable_x64, use_abstract_mesh
from regionops.frameworks.settings import fall_back, uses_host_kernels
from regionops.runtime.cuda.lowering import KernelError
from regionops.runtime.spec import Specs

_EXPORT_REASON = (
    "an exported program cannot hold kernels; leave out backend and REGIONOPS_BACKEND to export the portable path"
)
_PARTITIONER_REASON = "a kernel in a shard_map that leaves some mesh axes automatic needs jax_use_shardy_partitioner"


def lower(ctx: mlir.LoweringRuleContext, *operands: Any, call: Call) -> Any:
    platform = _kernel_platform(ctx.module_context, call)
    run = _run_portable if platform is None else functools.partial(_run_on, platform, call.backend)

    specs = tuple(map_shape(provably_positive, spec) for spec in call.specs)
    function: Callable[..., Sequence[Array]] = functools.partial(dataclasses.replace(call, specs=specs).evaluate, run)
    for axis in reversed(call.batch):
        function = functools.partial(_map, function, provably_positive(axis.size))
    given = [map_shape(provably_positive, spec_of(kind)) for kind in ctx.avals_in]
    with (
        # With no mesh in the types, XLA partitions these operations as it does on an automatic mesh.
        use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
        jax.default_matmul_precision(call.precision),
        jax.numpy_rank_promotion("allow"),
        enable_x64(call.x64 or any(spec.dtype.endswith("64") for spec in given)),  # arrays may outlast that mode
    ):
        types = [jax.core.ShapedArray(spec.shape, jax.numpy.dtype(spec.dtype)) for spec in given]
        dtypes = [kind.dtype for kind in ctx.avals_out]
        rule = mlir.lower_fun(lambda *arrays: [*map(jax.numpy.astype, function(arrays), dtypes)], multiple_results=True)
        # Older releases would set the mesh again from the equation's context, which is in force already.
        return rule(ctx.replace(avals_in=types, jaxpr_eqn_ctx=None), *operands)


def _kernel_platform(module: mlir.ModuleContext, call: Call) -> str | None:
    """`"cpu"` or `"cuda"` if the call takes that platform's kernels."""
    if call.backend == "portable":
        return None
    operator, backend, platform = call.primitive.operator, call.backend, " and ".join(module.platforms)
    if not call.has_kernels:
        fall_back(operator, backend, "forward-mode derivatives need the portable path")
    elif module.lowering_parameters.for_export:
        fall_back(operator, backend, _EXPORT_REASON)
    elif CALLBACKS_UNAVAILABLE_REASON:
        fall_back(operator, backend, CALLBACKS_UNAVAILABLE_REASON, mendable=True)
    elif _would_abort_partitioner(module):
        fall_back(operator, backend, _PARTITIONER_REASON, mendable=True)
    elif platform == "cpu":
        return platform if uses_host_kernels(operator, backend) else None
    elif platform not in ("cuda", "rocm"):
        fall_back(operator, backend, f"there are no kernels for {platform} devices")
    elif reason := gpu.unavailable_reason():
        fall_back(operator, backend, reason, mendable=True)
    else:
        return platform
    return None


def _would_abort_partitioner(module: mlir.ModuleContext) -> bool:
    """GSPMD, the default of JAX 0.6, ends the process at a callback for which only some mesh axes are manual."""
    context: Any = module.axis_context
    is_partly_manual = 0 < len(getattr(context, "manual_axes", ())) < len(context.mesh.axis_names)
    return is_partly_manual and not jax.config.values.get("jax_use_shardy_partitioner", True)


def _run_on(
    platform: str, backend: str, primitive: AnyPrimitive, options: Any, arrays: Sequence[Array], specs: Specs
) -> Sequence[Array]:
    if platform == "cpu":
        return callbacks.on_host(primitive, options, arrays, specs)
    try:
        return callbacks.on_gpu(primitive, options, arrays, specs)
    except KernelError as error:
        reason = str(error)
    fall_back(primitive.operator, backend, reason, mendable=True)
    return _run_portable(primitive, options, arrays, specs)


def _run_portable(primitive: AnyPrimitive, options: Any, arrays: Sequence[Array], specs: Specs) -> Sequence[Array]:
    return primitive.run_portable(options, NAMESPACE, arrays, specs)


def _map(function: Callable[..., Sequence[Array]], size: int, arrays: Sequence[Array]) -> Sequence[Array]:
    """`vmap` over the first axis. Arrays that have the size 1 there are shared by all elements."""
    axes = [None if array.shape[0] == 1 else 0 for array in arrays]
    squeezed = [array[0] if axis is None else array for array, axis in zip(arrays, axes, strict=True)]
    return jax.vmap(function, (axes,), axis_size=size)(squeezed)
