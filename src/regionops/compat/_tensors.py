"""Tensor arguments as the PyTorch extensions read them."""

import torch
from torch import Tensor

from regionops.ops.checks import check_shape


def check_tensor(operator: str, argument: str, value: object, *shape: int | str) -> None:
    """A size that is a string stands for any."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{operator}: {argument} must be a PyTorch tensor, got {type(value).__name__}")
    check_shape(operator, argument, value, *shape)


def with_whole_indices(operator: str, rois: Tensor) -> Tensor:
    """The boxes with their image indices truncated."""
    check_tensor(operator, "rois", rois, "K", 5)
    if not rois.is_floating_point():
        return rois
    index, corners = rois.split_with_sizes([1, 4], 1)
    return torch.cat([index.detach().trunc(), corners], 1)
