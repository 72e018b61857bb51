"""The NumPy adapter. NumPy has no gradients, so operators only run forward."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from regionops.core.namespace import Array, Namespace
from regionops.core.op import AnyOp
from regionops.core.primitive import AnyPrimitive
from regionops.frameworks.base import Framework
from regionops.frameworks.settings import uses_host_kernels
from regionops.runtime.cpu import memory, threads
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.spec import Spec, Specs


class NumPyNamespace(Namespace):
    def __init__(self, module: Any = np) -> None:
        self._module = module
        self.abs, self.floor, self.ceil, self.exp = module.abs, module.floor, module.ceil, module.exp
        self.minimum, self.maximum, self.any, self.argmax = module.minimum, module.maximum, module.any, module.argmax
        self.isfinite, self.isnan, self.where = module.isfinite, module.isnan, module.where
        self.reshape, self.transpose = module.reshape, module.transpose
        self.concatenate, self.sum, self.atan2 = module.concatenate, module.sum, module.arctan2

    def dtype(self, array: Array) -> str:
        return dtype_name(array.dtype)

    def astype(self, array: Array, dtype: str) -> Array:
        return np.asarray(array, dtype, order="C")

    def full(self, shape: Sequence[Any], value: float, dtype: str, like: Array) -> Array:
        return self._module.full(shape, value, dtype)

    def constant(self, values: Sequence[Sequence[Any]], dtype: str, like: Array) -> Array:
        return self._module.asarray(values, dtype)

    def arange(self, count: int, like: Array) -> Array:
        return self._module.arange(count, dtype=like.dtype)

    def take(self, array: Array, indices: Array) -> Array:
        return array[indices]

    def take_along(self, array: Array, indices: Array) -> Array:
        return array[self._module.arange(array.shape[0])[:, None], indices]

    def argsort(self, array: Array) -> Array:
        return np.argsort(array, kind="stable")

    def scatter_add(self, array: Array, indices: Array, values: Array) -> Array:
        np.add.at(array, indices, values)
        return array

    def matmul(self, left: Array, right: Array) -> Array:
        return left @ right

    def largest(self, counts: Array) -> Any:
        return int(counts.max(initial=0))


class NumPyFramework(Framework):
    name = "NumPy"
    namespace = NumPyNamespace()

    def adopt(self, value: object) -> Array | None:
        return value if isinstance(value, np.ndarray) else None

    def peek(self, array: Array) -> HostArray | None:
        return np.asarray(array)

    def _apply(self, op: AnyOp, options: Any, backend: str, arrays: Sequence[Array]) -> Sequence[Array]:
        return self._call(op.forward, options, backend, arrays, ())

    def _call(
        self, primitive: AnyPrimitive, options: Any, backend: str, arrays: Sequence[Array], specs: Specs
    ) -> Sequence[Array]:
        if uses_host_kernels(primitive.operator, backend):
            return run_kernels(primitive, options, arrays, specs)
        _output_specs(primitive, options, specs, *[(array.shape, array.dtype) for array in arrays])
        with np.errstate(all="ignore"):
            return primitive.run_portable(options, self.namespace, [*map(np.asarray, arrays)], specs)


def run_kernels(
    primitive: AnyPrimitive, options: Any, arrays: Sequence[HostArray], specs: Specs, thread_count: int = 0
) -> list[HostArray]:
    described = _output_specs(primitive, options, specs, *[(array.shape, array.dtype) for array in arrays])
    outputs = [memory.aligned_empty(spec.shape, spec.dtype) for spec in described]
    primitive.run_cpu(options, thread_count or threads.default_count(), [*map(_native, arrays)], specs, outputs)
    return outputs


@functools.lru_cache(maxsize=256)
def _output_specs(primitive: AnyPrimitive, options: Any, specs: Specs, *arrays: tuple[Any, Any]) -> Sequence[Spec]:
    """Each array is given as its shape and type. Checking takes a tenth of a small call."""
    return primitive.output_specs(options, [*[Spec(shape, dtype_name(dtype)) for shape, dtype in arrays], *specs])


@functools.lru_cache(maxsize=64)
def dtype_name(dtype: np.dtype[Any]) -> str:
    """NumPy works it out anew each time, which a small call notices."""
    return dtype.name


def _native(array: HostArray) -> HostArray:
    """Kernels step through memory in whole elements of this processor's byte order."""
    if array.flags.aligned and array.dtype.isnative:
        return np.asarray(array)
    return np.array(array, array.dtype.newbyteorder("="))


NUMPY = NumPyFramework()
