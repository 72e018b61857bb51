"""The part of an array's type that says how it lies on a mesh: under `shard_map`, and on explicit meshes."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from regionops.core.namespace import Array
from regionops.frameworks.jax.calls import BatchAxis
from regionops.frameworks.jax.versions import as_varying, reshard, use_abstract_mesh, varying_axes
from regionops.runtime.spec import Spec


def varying_alike(arrays: Sequence[Array]) -> Sequence[Array]:
    """Under `shard_map`, mark each array as differing between devices wherever another does.

    JAX would otherwise take it to be the same everywhere, and leave a sum out of the gradient.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return arrays
    axes = {axis for array in arrays for axis in varying_axes(array)}
    return [as_varying(each, tuple(more)) if (more := axes - varying_axes(each)) else each for each in arrays]


def result_type(spec: Spec, batch: Sequence[BatchAxis], operand_types: Sequence[Any]) -> Any:
    """A result varies as the operands do. On an explicit mesh it is replicated, except along the axes of a `vmap`."""
    like = next((kind for kind in operand_types if not kind.sharding.mesh.empty), operand_types[0])
    partitions = PartitionSpec(*[axis.mesh_axes for axis in batch], *[None] * len(spec.shape))
    shape, sharding = (*[axis.size for axis in batch], *spec.shape), NamedSharding(like.sharding.mesh, partitions)
    return like.update(shape=shape, dtype=jax.numpy.dtype(spec.dtype), weak_type=False, sharding=sharding)


def sharded_as(array: Array, kind: Any) -> Array:
    """The array with the explicit sharding of that type."""
    return _with_partitions(array, kind.sharding.spec)


def replicated_alike(arrays: Sequence[Array]) -> Sequence[Array]:
    """If any array is on an explicit mesh, all are replicated on it. JAX joins only arrays that are sharded alike."""
    if not any(_mesh_of(array).explicit_axes for array in arrays):
        return arrays
    whole = [_with_partitions(array, PartitionSpec(*[None] * array.ndim)) for array in arrays]
    # Unless a mesh is set, `reshard` cannot bring an array onto it. Adding a zero that lies there can.
    # As an empty sum it has a tangent whenever its array does, which JAX could not make there either.
    zero = next(array for array in whole if not _mesh_of(array).empty).sum(where=False)
    return [array + zero if _mesh_of(array).empty else array for array in whole]


def _mesh_of(array: Array) -> Any:
    return jax.typeof(array).sharding.mesh


def _with_partitions(array: Array, partitions: PartitionSpec) -> Array:
    sharding = jax.typeof(array).sharding
    if sharding.spec == partitions:
        return array
    with use_abstract_mesh(sharding.mesh):  # the caller need not have set one
        return reshard(array, NamedSharding(sharding.mesh, partitions))
