"""PyTorch's stock operations, for the portable path."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch._C import _functorch
from torch.autograd import forward_ad

from regionops.core.namespace import Array, Namespace
from regionops.frameworks.torch.versions import STACKED_TYPES, as_indices, unwrap

DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.") for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)
}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


class TorchNamespace(Namespace):
    def __init__(self) -> None:
        self.abs, self.floor, self.ceil, self.exp = torch.abs, torch.floor, torch.ceil, torch.exp
        self.minimum, self.maximum, self.any, self.argmax = torch.minimum, torch.maximum, torch.any, torch.argmax
        self.isfinite, self.isnan, self.where = torch.isfinite, torch.isnan, torch.where
        self.reshape, self.sum, self.atan2 = torch.reshape, torch.sum, torch.atan2
        self.transpose = lambda array, axes: array.permute(axes)
        self.concatenate = lambda arrays, axis: torch.cat(list(arrays), axis)

    def dtype(self, array: Array) -> str:
        return DTYPE_NAMES[array.dtype]

    def is_size(self, value: object) -> bool:
        if isinstance(value, torch.Tensor):
            return torch.jit.is_tracing() and value.ndim == 0 and not value.is_floating_point()
        return type(value) in (int, torch.SymInt)

    def astype(self, array: Array, dtype: str) -> Array:
        return array.to(DTYPES[dtype], memory_format=torch.contiguous_format).contiguous()

    def full(self, shape: Sequence[Any], value: float, dtype: str, like: Array) -> Array:
        return torch.full(shape, value, dtype=DTYPES[dtype], device=like.device)

    def constant(self, values: Sequence[Sequence[Any]], dtype: str, like: Array) -> Array:
        def scalar(value: Any) -> Array:
            is_tensor = isinstance(value, torch.Tensor)
            return value.to(like.device, DTYPES[dtype]) if is_tensor else self.full((), value, dtype, like)

        # A CUDA graph would replay a copy from host memory that is long gone.
        is_captured = like.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()
        if is_captured or any(isinstance(value, STACKED_TYPES) for row in values for value in row):
            return torch.stack([torch.stack([scalar(value) for value in row]) for row in values])
        return torch.tensor(values, dtype=DTYPES[dtype], device="cpu").to(like.device, non_blocking=like.is_cuda)

    def arange(self, count: int, like: Array) -> Array:
        return torch.arange(count, dtype=like.dtype, device=like.device)

    def take(self, array: Array, indices: Array) -> Array:
        return array.index_select(0, as_indices(indices).flatten()).unflatten(0, indices.shape)

    def take_along(self, array: Array, indices: Array) -> Array:
        return array[torch.arange(array.shape[0], device=array.device)[:, None], indices]

    def argsort(self, array: Array) -> Array:
        return torch.argsort(array, stable=True)

    def scatter_add(self, array: Array, indices: Array, values: Array) -> Array:
        add = array.index_add_ if _may_reuse() else array.index_add
        return add(0, as_indices(indices).flatten(), values.flatten(0, indices.ndim - 1))

    def detach(self, array: Array) -> Array:
        return array.detach()

    def derivative_order(self, array: Array, in_backward: bool) -> float:
        is_forward_mode = forward_ad._current_level >= 0
        order = int(is_forward_mode)
        if torch._C._are_functorch_transforms_active():
            if torch.compiler.is_compiling():
                return math.inf
            while _functorch.is_functorch_wrapped_tensor(array):  # once for each transform
                order += _functorch.is_gradtrackingtensor(array) and (is_forward_mode or array.requires_grad)
                array = _functorch.get_unwrapped(array)
        return math.inf if array.requires_grad and torch.is_grad_enabled() else order

    def add_product(self, total: Array, left: Array, right: Array) -> Array:
        return total.addcmul_(left, right) if _may_reuse() else total.addcmul(left, right)

    def matmul(self, left: Array, right: Array) -> Array:
        if not torch.amp.is_autocast_available(left.device.type):
            return left @ right
        with torch.autocast(left.device.type, enabled=False):
            return left @ right

    def largest(self, counts: Array) -> Any:
        # Under vmap, the largest of the whole batch serves every member.
        return int(unwrap(counts.detach()).max()) if counts.numel() else 0


def _may_reuse() -> bool:
    """Whether nothing needs a tensor's old values, or could give the new ones another batch axis."""
    return not (torch.is_grad_enabled() or torch._C._are_functorch_transforms_active())


NAMESPACE = TorchNamespace()
