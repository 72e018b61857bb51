"""Tensor arguments as the PyTorch extensions read them."""

import contextlib
import math

import torch
from torch import Tensor
from torch.nn import functional

from regionops.core.check import Check


def check_tensor(operator: str, argument: str, value: object, *shape: int | str) -> None:
    """A size that is a string stands for any."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{operator}: {argument} must be a PyTorch tensor, got {type(value).__name__}")
    Check(operator).shape(argument, value, *shape)


def with_whole_indices(operator: str, rois: Tensor, columns: int = 5) -> Tensor:
    """The boxes with their image indices truncated."""
    check_tensor(operator, "rois", rois, "K", columns)
    if not rois.is_floating_point():
        return rois
    index, corners = rois.split_with_sizes([1, columns - 1], 1)
    return torch.cat([index.detach().trunc(), corners], 1)


def read_as(operator: str, argument: str, given: Tensor, shape: tuple[int, ...], *, by_row: bool) -> Tensor:
    """The first numbers of a tensor that may be too large, as a kernel reads them when it assumes this shape.

    With `by_row` the kernel is handed each row of axis 0 by itself, and otherwise the whole tensor.
    """
    if given.shape == shape:
        return given
    row = math.prod(shape[1:])
    if by_row and given.shape[0] >= shape[0] and math.prod(given.shape[1:]) >= row:
        return given.flatten(1)[: shape[0], :row].reshape(shape)
    if not by_row and given.numel() >= shape[0] * row:
        return given.flatten()[: shape[0] * row].reshape(shape)
    raise ValueError(f"{operator}: {argument} must have shape {shape}, or be larger, got {tuple(given.shape)}")


def write_back(gradient: Tensor, given: Tensor, *, by_row: bool) -> Tensor:
    """The gradient of the tensor given to `read_as`, from that of its result."""
    if gradient.shape != given.shape:
        if by_row:
            spare = math.prod(given.shape[1:]) - math.prod(gradient.shape[1:])
            gradient = functional.pad(gradient.flatten(1), (0, spare, 0, given.shape[0] - gradient.shape[0]))
        else:
            gradient = functional.pad(gradient.flatten(), (0, given.numel() - gradient.numel()))
    return gradient.reshape(given.shape).to(given.dtype)


def without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    """Compiled extensions take no notice of autocast."""
    return contextlib.nullcontext() if tensor.is_meta else torch.autocast(tensor.device.type, enabled=False)


def fill(result: Tensor, values: Tensor) -> None:
    """Write a result into the caller's tensor, which gets its shape if it has another."""
    (result if result.shape == values.shape else result.resize_(values.shape)).copy_(values)
