"""Making the Triton kernels ready on JAX's GPUs."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from regionops.core.primitive import AnyPrimitive
from regionops.runtime.cuda import launcher, targets
from regionops.runtime.cuda.recipe import dense
from regionops.runtime.spec import Spec, Specs


@functools.cache
def unavailable_reason() -> str | None:
    """Why the Triton kernels cannot run on all of JAX's GPUs, if they cannot. A program may be placed on any."""
    if "cuda" not in jax.local_devices()[0].client.platform_version.lower():
        return "there are no kernels for this kind of GPU"
    return next(filter(None, (targets.unavailable_reason(gpu.capability) for gpu in _gpus().values())), None)


def plan(
    primitive: AnyPrimitive,
    options: Any,
    given: Sequence[Spec],
    specs: Specs,
    outputs: Sequence[Spec],
    has_spare_rows: bool = False,
) -> tuple[list[Spec], dict[int, launcher.Plan]]:
    """What a call allocates, and its launches for each GPU by ordinal, with their kernels compiled and loaded."""
    gpus, arrays = _gpus(), [*map(dense, given)]
    capabilities = [gpu.capability for gpu in gpus.values()]
    recipe = primitive.record(options, arrays, specs, outputs, has_spare_rows=has_spare_rows, capabilities=capabilities)
    return recipe.allocations, {ordinal: launcher.Plan(recipe, gpu) for ordinal, gpu in gpus.items()}


def _gpus() -> dict[int, launcher.Device]:
    return {device.local_hardware_id: launcher.device(device.local_hardware_id) for device in jax.local_devices()}
