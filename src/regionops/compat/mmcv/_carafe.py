"""CARAFE (Wang et al., 2019), in stock PyTorch: each upsampled pixel is a weighted sum of a window of the features.

Both passes take the window's taps in turn, so they hold a few tensors of the result's size and never the unfolded
features. The arguments that start with `r` are mmcv's channels-last scratch space.
"""

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

from regionops.compat._backward import as_geometry
from regionops.compat._tensors import check_tensor, fill
from regionops.ops.common.arguments import count


def carafe_forward(
    features: Tensor,
    masks: Tensor,
    rfeatures: Tensor,
    routput: Tensor,
    rmasks: Tensor,
    output: Tensor,
    kernel_size: int,
    group_size: int,
    scale_factor: int,
) -> None:
    """The caller keeps `rfeatures` for the backward pass, so it gets a copy of the features."""
    carafe_naive_forward(features, masks, output, kernel_size, group_size, scale_factor)
    fill(rfeatures, features)


def carafe_backward(
    grad_output: Tensor,
    rfeatures: Tensor,
    masks: Tensor,
    rgrad_output: Tensor,
    rgrad_input_hs: Tensor,
    rgrad_input: Tensor,
    rgrad_masks: Tensor,
    grad_input: Tensor,
    grad_masks: Tensor,
    kernel_size: int,
    group_size: int,
    scale_factor: int,
) -> None:
    carafe_naive_backward(grad_output, rfeatures, masks, grad_input, grad_masks, kernel_size, group_size, scale_factor)


def carafe_naive_forward(
    features: Tensor, masks: Tensor, output: Tensor, kernel_size: int, group_size: int, scale_factor: int
) -> None:
    padded, weights = _operands("carafe_forward", features, masks, kernel_size, group_size, scale_factor)
    total = padded.new_zeros(*padded.shape[:3], *weights.shape[3:])
    for tap, window in enumerate(_windows(padded, kernel_size)):
        total.addcmul_(window, weights[:, :, tap, None])
    fill(output, _upsampled(total, scale_factor))


def carafe_naive_backward(
    grad_output: Tensor,
    features: Tensor,
    masks: Tensor,
    grad_input: Tensor,
    grad_masks: Tensor,
    kernel_size: int,
    group_size: int,
    scale_factor: int,
) -> None:
    name = "carafe_backward"
    padded, weights = _operands(name, features, masks, kernel_size, group_size, scale_factor)
    check_tensor(name, "grad_output", grad_output, *features.shape[:2], *masks.shape[2:])
    grad = _by_phase(grad_output.to(padded.dtype), group_size, scale_factor)
    grad_padded, grad_weights = torch.zeros_like(padded), torch.empty_like(weights)
    windows = zip(_windows(padded, kernel_size), _windows(grad_padded, kernel_size), strict=True)
    for tap, (window, grad_window) in enumerate(windows):
        grad_weights[:, :, tap] = (grad * window).sum(2)
        grad_window.add_((grad * weights[:, :, tap, None]).sum(3, keepdim=True))
    grad_input.copy_(functional.pad(grad_padded.flatten(1, 3), [-(kernel_size // 2)] * 4))
    grad_masks.copy_(_upsampled(grad_weights, scale_factor))


def _operands(
    operator: str, features: Tensor, masks: Tensor, size: int, groups: int, factor: int
) -> tuple[Tensor, Tensor]:
    """The padded features, `(N, groups, C / groups, 1, H + size - 1, W + size - 1)`, and the masks by phase."""
    check_tensor(operator, "features", features, "N", "C", "H", "W")
    images, channels, height, width = features.shape
    if count(operator, "kernel_size", size) % 2 == 0:
        raise ValueError(f"{operator}: kernel_size must be odd, got {size}")
    if channels % count(operator, "group_size", groups):
        raise ValueError(f"{operator}: group_size must divide the {channels} channels, got {groups}")
    count(operator, "scale_factor", factor)
    check_tensor(operator, "masks", masks, images, groups * size * size, height * factor, width * factor)
    padded = functional.pad(as_geometry(features.detach(), features), [size // 2] * 4)
    weights = _by_phase(masks.detach().to(padded.dtype), groups, factor)
    return padded.unflatten(1, (groups, channels // groups, 1)), weights


def _windows(padded: Tensor, size: int) -> Iterator[Tensor]:
    """For each tap, a view of the pixels that it reads."""
    height, width = padded.shape[-2] - size + 1, padded.shape[-1] - size + 1
    return (padded[..., top : top + height, left : left + width] for top, left in product(range(size), repeat=2))


def _by_phase(maps: Tensor, groups: int, factor: int) -> Tensor:
    """Upsampled maps as `(N, groups, C / groups, factor², H, W)`. A phase is a place among one pixel's results."""
    images, channels, height, width = maps.shape
    sizes = height // factor, width // factor
    phases = maps.reshape(images, channels, sizes[0], factor, sizes[1], factor).permute(0, 1, 3, 5, 2, 4)
    return phases.reshape(images, groups, channels // groups, factor * factor, *sizes)


def _upsampled(phases: Tensor, factor: int) -> Tensor:
    """The inverse of `_by_phase`."""
    return functional.pixel_shuffle(phases.flatten(1, 3), factor)
