"""What differs between the supported releases of JAX. Importing this refuses an older one."""

import importlib
from collections.abc import Callable, Set
from contextlib import AbstractContextManager
from typing import Any

import jax

from regionops.core.namespace import Array
from regionops.frameworks.releases import check_floor, lacking, release_of

check_floor("JAX", jax.__version__, "0.6")

_RELEASE = release_of(jax.__version__)

CALLBACKS_UNAVAILABLE_REASON = lacking("JAX", jax.__version__, "0.6.1", "a kernel inside an XLA program")

InconclusiveDimensionOperation: type[Exception] = (
    getattr(jax.errors, "InconclusiveDimensionOperation", None) or jax.core.InconclusiveDimensionOperation
)

reshard: Callable[[Array, Any], Array] = importlib.import_module(
    "jax.experimental.shard" if _RELEASE < (0, 7) else "jax.sharding"
).reshard

use_abstract_mesh: Callable[[Any], AbstractContextManager[None]] = importlib.import_module(
    "jax._src.mesh" if _RELEASE < (0, 8) else "jax.sharding"
).use_abstract_mesh

enable_x64: Callable[[bool], AbstractContextManager[None]] = importlib.import_module(
    "jax.experimental" if _RELEASE < (0, 8) else "jax"
).enable_x64


def varying_axes(array: Array) -> Set[Any]:
    """The axes of a `shard_map` along which the array differs between devices."""
    kind = jax.typeof(array)
    axes: Set[Any] = kind.vma if _RELEASE < (0, 10) else kind.mat.varying
    return axes


def as_varying(array: Array, axes: tuple[Any, ...]) -> Array:
    if _RELEASE < (0, 8, 2):
        return jax.lax.pvary(array, axes)  # type: ignore[attr-defined]
    return jax.lax.pcast(array, axes, to="varying")


def major_to_minor(array: Array) -> tuple[int, ...]:
    """The order of the array's axes in memory."""
    layout = array.layout if _RELEASE < (0, 6, 2) else array.format
    order: tuple[int, ...] = (layout.device_local_layout if _RELEASE < (0, 7) else layout.layout).major_to_minor
    return order
