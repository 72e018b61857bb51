"""NumPy views of tensors in host memory.

`Tensor.numpy` would leave a tensor's storage impossible to resize, for good, which breaks `out=` and sharded training.
`np.from_dlpack` does not, but takes three times as long, and in NumPy 1.26 its views are read-only.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from regionops.frameworks.torch.namespace import DTYPE_NAMES
from regionops.runtime.cpu.memory import STORAGE_TYPES, HostArray


class _Owner:
    """A view's base, which keeps the tensor alive."""

    __slots__ = ("__array_interface__", "tensor")
    __array_interface__: dict[str, Any]
    tensor: Tensor


@functools.lru_cache(maxsize=256)
def interface(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> dict[str, Any]:
    """NumPy's array interface for such a tensor, but for its address. Half types are given as kernels take them."""
    name = DTYPE_NAMES[dtype]
    stored = STORAGE_TYPES.get(name) or np.dtype(name)
    byte_strides = tuple(stride * stored.itemsize for stride in strides)
    return {"version": 3, "shape": tuple(shape), "strides": byte_strides, "typestr": stored.str}


def view(tensor: Tensor, interface: dict[str, Any]) -> HostArray:
    """It is valid until the tensor is resized, so it must not outlive the call that needs it."""
    owner = _Owner()
    owner.__array_interface__, owner.tensor = {**interface, "data": (tensor.data_ptr(), False)}, tensor
    return np.asarray(owner)
