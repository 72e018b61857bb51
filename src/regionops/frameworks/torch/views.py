"""NumPy views of tensors in host memory.

`Tensor.numpy` would leave a tensor's storage impossible to resize, for good, which breaks `out=` and sharded training.
`np.from_dlpack` does not, but takes three times as long, and in NumPy 1.26 its views are read-only.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from regionops.frameworks.torch.namespace import DTYPE_NAMES
from regionops.runtime.cpu.memory import STORAGE_TYPES, ForeignMemory, HostArray


class Layout(NamedTuple):
    """How NumPy is to read a tensor's memory. Half types are given as kernels take them."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    byte_strides: tuple[int, ...]


@functools.lru_cache(maxsize=256)
def layout(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Layout:
    name = DTYPE_NAMES[dtype]
    stored = STORAGE_TYPES.get(name, name)
    return Layout(tuple(shape), np.dtype(stored), tuple([stride * dtype.itemsize for stride in strides]))


def view(tensor: Tensor, layout: Layout) -> HostArray:
    """It keeps the tensor alive, but is valid only until that is resized, and so must not outlive the call."""
    memory: Any = ForeignMemory.from_address(tensor.data_ptr())
    memory.owner = tensor
    shape, dtype, byte_strides = layout
    return np.ndarray(shape, dtype, memory, 0, byte_strides)
