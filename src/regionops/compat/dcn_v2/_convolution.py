"""DCNv2's convolutions, and the parts that openseg's share with them."""

import math
from typing import TypeVar

import torch
from torch import Tensor, nn

from regionops.compat._convolution import deform
from regionops.compat._tensors import check_tensor
from regionops.core.check import Check
from regionops.ops.common.arguments import height_and_width, integer
from regionops.ops.deform_conv.api import Pair, conv_options
from regionops.ops.deform_conv.shapes import check_options

Layer = TypeVar("Layer", nn.Conv2d, nn.Linear)


def dcn_v2_conv(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    deformable_groups: int,
) -> Tensor:
    """`regionops.deform_conv2d` with one group of weights, where a sample exactly at -1 has a zero offset gradient.

    An `offset` or `mask` that is too large is read as the original reads it: see `reads_by_image`.

    Args:
        input: The maps, `(N, C, H, W)`.
        offset: `(N, 2 * deformable_groups * kh * kw, H', W')`.
        mask: `(N, deformable_groups * kh * kw, H', W')`, used as given.
        weight: `(O, C, kh, kw)`.
        bias: `(O,)`.
        stride: An int, or `(height, width)`. So are `padding` and `dilation`.
        padding: Zeros on each side.
        dilation: The distance between taps.
        deformable_groups: The number of offset groups.

    Returns:
        `(N, O, H', W')`.
    """
    settings = stride, padding, dilation, deformable_groups
    return deform("dcn_v2_conv", input, offset, mask, weight, bias, *settings, by_image=reads_by_image(input))


def reads_by_image(input: Tensor) -> bool:
    """Whether DCNv2 looks for each image's offsets and mask at the start of that image's own.

    Its CPU code does. Its CUDA code takes the batch at once, and goes on from where the last image's ended.
    """
    return not getattr(input, "is_cuda", False)


class Convolution(nn.Module):
    """The sizes and the weight of a layer."""

    stride: Pair
    padding: Pair
    dilation: Pair

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair,
        padding: Pair,
        dilation: Pair,
        groups: int,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        options = conv_options(name, stride, padding, dilation, "NCHW")
        check_options(Check(name), options)
        self.stride, self.padding, self.dilation = options[0:2], options[2:4], options[4:6]
        self.in_channels = integer(name, "in_channels", in_channels)
        self.out_channels = integer(name, "out_channels", out_channels)
        self.kernel_size = height_and_width(name, "kernel_size", kernel_size)
        shape = self.out_channels, self.in_channels, *self.kernel_size
        if min(shape) < 1:
            raise ValueError(f"{name}: out_channels, in_channels and kernel_size must be positive, got {shape}")
        if integer(name, "the number of deformable groups", groups) < 1 or in_channels % groups:
            raise ValueError(
                f"{name}: the number of deformable groups must be a positive divisor of in_channels, {in_channels}, "
                f"got {groups}"
            )
        self.weight = nn.Parameter(torch.empty(shape))

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(math.prod(self.weight.shape[1:]))
        nn.init.uniform_(self.weight, -bound, bound)

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, stride={self.stride}, "
            f"padding={self.padding}, dilation={self.dilation}"
        )


class DCNv2(Convolution):
    """`dcn_v2_conv` with its weight and bias, called as `(input, offset, mask)`. The bias starts at zero."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair,
        padding: Pair,
        dilation: Pair = 1,
        deformable_groups: int = 1,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, deformable_groups)
        self.deformable_groups = int(deformable_groups)
        self.bias = nn.Parameter(torch.empty(self.out_channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        name, samples = type(self).__name__, self.deformable_groups * math.prod(self.kernel_size)
        check_tensor(name, "offset", offset, "N", 2 * samples, "H'", "W'")
        if mask is not None:
            check_tensor(name, "mask", mask, "N", samples, "H'", "W'")
        settings = self.stride, self.padding, self.dilation, self.deformable_groups
        return deform(name, input, offset, mask, self.weight, self.bias, *settings, by_image=reads_by_image(input))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, deformable_groups={self.deformable_groups}"


class DCN(DCNv2):
    """A `DCNv2` that predicts its own offsets and mask, which start at zero and one half. Called as `(input)`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair,
        padding: Pair,
        dilation: Pair = 1,
        deformable_groups: int = 1,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, deformable_groups)
        self.conv_offset_mask = predictor(self)
        self.init_offset()

    def init_offset(self) -> None:
        zeroed(self.conv_offset_mask)

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(input, *offset_and_mask(self.conv_offset_mask(input)))


def predictor(layer: DCNv2) -> nn.Conv2d:
    """The convolution that makes a layer's offsets and mask.

    As in the originals it is never dilated, so a dilated layer gets more of both than it reads.
    """
    channels = 3 * layer.deformable_groups * math.prod(layer.kernel_size)
    stride, padding = (
        height_and_width(type(layer).__name__, name, getattr(layer, name)) for name in ("stride", "padding")
    )
    return nn.Conv2d(layer.in_channels, channels, layer.kernel_size, stride, padding)


def offset_and_mask(predicted: Tensor) -> tuple[Tensor, Tensor]:
    """The first two thirds of the channels as they stand, and the sigmoid of the rest."""
    third = predicted.shape[1] // 3
    offset, logits = predicted.split_with_sizes([2 * third, third], 1)
    return offset, logits.sigmoid()


def zeroed(layer: Layer) -> Layer:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
