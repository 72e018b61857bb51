"""Deformable convolution as modules."""

import math
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from typing_extensions import Self

from regionops.core.check import Check
from regionops.ops.common.arguments import flag, height_and_width, integer
from regionops.ops.deform_conv.api import Pair, conv_options, deform_conv2d
from regionops.ops.deform_conv.shapes import check_options


class DeformConv2d(nn.Module):
    """A deformable convolution whose offsets and mask you supply.

    The module holds the weight and bias for [`regionops.deform_conv2d`][]. Its arguments, parameters and initial values
    are those of `torchvision.ops.DeformConv2d`. For a module that predicts its own offsets, use `SelfDeformConv2d`.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: The kernel's size `(kh, kw)`, or one int for both.
        stride: The stride, as an int or as `(height, width)`.
        padding: The zero padding on each side, as an int or as `(height, width)`.
        dilation: The spacing of the kernel's taps, as an int or as `(height, width)`.
        groups: The number of weight groups, as in an ordinary convolution. It must divide the input and output
            channels.
        bias: Whether to add a learnable bias.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
        layout: The axis order of the input, offsets, mask and output, `"NCHW"` or `"NHWC"`.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest backend that can run.

    Shape:
        - `input`: `(N, in_channels, H, W)`.
        - `offset`: `(N, 2 * D * kh * kw, H', W')` for `D` offset groups, with `(y, x)` in pixels for each tap.
        - `mask`: optional, `(N, D * kh * kw, H', W')`. No sigmoid is applied.
        - Output: `(N, out_channels, H', W')`, with `H'` and `W'` as in an ordinary convolution.
        - With `layout="NHWC"`, the channels come last instead.

    Attributes:
        weight: `(out_channels, in_channels / groups, kh, kw)`. It starts uniform in `[-b, b]`, where
            `b = 1 / sqrt(in_channels / groups * kh * kw)`.
        bias: `(out_channels,)`, or `None` with `bias=False`. It starts uniform in the same range.

    Examples:
        >>> import torch
        >>> from regionops.torch import DeformConv2d
        >>> conv = DeformConv2d(8, 16, 3, padding=1)
        >>> features, offset = torch.randn(2, 8, 20, 30), torch.zeros(2, 2 * 3 * 3, 20, 30)
        >>> conv(features, offset).shape
        torch.Size([2, 16, 20, 30])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        device: torch.types.Device = None,
        dtype: torch.dtype | None = None,
        layout: str = "NCHW",
        backend: str | None = None,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        options = conv_options(name, stride, padding, dilation, layout)
        check_options(Check(name), options)
        self.stride, self.padding, self.dilation = options[0:2], options[2:4], options[4:6]
        self.kernel_size = height_and_width(name, "kernel_size", kernel_size)
        if min(self.kernel_size) < 1:
            raise ValueError(f"{name}: kernel_size must be positive, got {self.kernel_size}")
        self.in_channels = integer(name, "in_channels", in_channels)
        self.out_channels = integer(name, "out_channels", out_channels)
        self.groups = _divisor(name, "groups", groups, in_channels=self.in_channels, out_channels=self.out_channels)
        self.layout, self.backend = layout, backend

        shape = self.out_channels, self.in_channels // self.groups, *self.kernel_size
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.bias = nn.Parameter(self.weight.new_empty(self.out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(math.prod(self.weight.shape[1:]))
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        geometry = self.stride, self.padding, self.dilation
        return deform_conv2d(
            input, offset, self.weight, self.bias, *geometry, mask, layout=self.layout, backend=self.backend
        )

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, stride={self.stride}, "
            f"padding={self.padding}, dilation={self.dilation}, groups={self.groups}, bias={self.bias is not None}, "
            f"layout={self.layout!r}"
        )


class SelfDeformConv2d(nn.Conv2d):
    """A deformable convolution that predicts its own offsets and mask. It is a subclass of `nn.Conv2d`.

    An ordinary convolution with the same kernel size, stride, padding and dilation predicts the offsets from the input.
    The offsets are its first `2 * offset_groups * kh * kw` channels. With `modulated=True`, the mask is twice the
    sigmoid of its remaining channels.

    The offsets start at zero and the mask at one. So a new layer computes the same output as an `nn.Conv2d` with the
    same weights, and can replace one in a trained model: see `from_conv`.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: The kernel's size `(kh, kw)`, or one int for both.
        stride: The stride, as an int or as `(height, width)`.
        padding: The padding on each side, as an int or as `(height, width)`, or `"same"` or `"valid"`.
        dilation: The spacing of the kernel's taps, as an int or as `(height, width)`.
        groups: The number of weight groups, as in an ordinary convolution. It must divide the input and output
            channels.
        bias: Whether to add a learnable bias.
        padding_mode: `"zeros"`, `"reflect"`, `"replicate"` or `"circular"`, as in `nn.Conv2d`.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
        offset_groups: The number of groups of adjacent input channels that share their offsets. It must divide the
            input channels.
        modulated: Whether to predict a mask as well as offsets (DCNv2), or offsets alone (DCNv1).
        backend: `"kernel"`, `"portable"`, or `None` for the fastest backend that can run.

    Shape:
        - `input`: `(N, in_channels, H, W)`, or `(in_channels, H, W)`.
        - Output: `(N, out_channels, H', W')` or `(out_channels, H', W')`, with `H'` and `W'` as in an ordinary
          convolution.

    Attributes:
        weight (nn.Parameter): `(out_channels, in_channels / groups, kh, kw)`, initialised as in `nn.Conv2d`.
        bias (nn.Parameter | None): `(out_channels,)`, initialised as in `nn.Conv2d`, or `None` with `bias=False`.
        offset_weight: `(P, in_channels, kh, kw)`, initially zero. `P` is `offset_groups * kh * kw` times 3 if
            `modulated`, and otherwise times 2.
        offset_bias: `(P,)`, initially zero.

    Examples:
        >>> import torch
        >>> from regionops.torch import SelfDeformConv2d
        >>> features = torch.randn(2, 8, 20, 30)
        >>> SelfDeformConv2d(8, 16, 3, padding=1)(features).shape
        torch.Size([2, 16, 20, 30])
        >>> plain = torch.nn.Conv2d(8, 16, 3, padding=1)
        >>> torch.allclose(SelfDeformConv2d.from_conv(plain)(features), plain(features), atol=1e-4)
        True
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        stride: int | tuple[int, int] = 1,
        padding: str | int | tuple[int, int] = 0,
        dilation: int | tuple[int, int] = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Literal["zeros", "reflect", "replicate", "circular"] = "zeros",
        device: torch.types.Device = None,
        dtype: torch.dtype | None = None,
        *,
        offset_groups: int = 1,
        modulated: bool = True,
        backend: str | None = None,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, padding_mode, device, dtype
        )
        name = type(self).__name__
        self.offset_groups = _divisor(name, "offset_groups", offset_groups, in_channels=in_channels)
        self.modulated, self.backend = flag(name, "modulated", modulated), backend
        predicted = (3 if self.modulated else 2) * self.offset_groups * math.prod(self.kernel_size)
        # Not a submodule, which a model's own initialisation would take for a convolution and fill with noise.
        self.offset_weight = nn.Parameter(self.weight.new_zeros(predicted, in_channels, *self.kernel_size))
        self.offset_bias = nn.Parameter(self.weight.new_zeros(predicted))

    @classmethod
    def from_conv(
        cls, conv: nn.Conv2d, *, offset_groups: int = 1, modulated: bool = True, backend: str | None = None
    ) -> Self:
        """Make a layer that replaces `conv`. The new layer shares the weight and bias of `conv`, without a copy.

        Args:
            conv: The convolution to replace.
            offset_groups: The number of groups of adjacent input channels that share their offsets. It must divide the
                input channels.
            modulated: Whether to predict a mask as well as offsets (DCNv2), or offsets alone (DCNv1).
            backend: `"kernel"`, `"portable"`, or `None` for the fastest backend that can run.

        Returns:
            A layer with the settings and training mode of `conv`.

        Raises:
            TypeError: `conv` is not a plain `nn.Conv2d` with its own weight. Subclasses are refused.
        """
        # A subclass may compute anything, and the new layer would silently differ.
        if type(conv) is not nn.Conv2d or not isinstance(conv.weight, nn.Parameter):
            raise TypeError(f"{cls.__name__}: conv must be a plain nn.Conv2d with its own weight, got {conv!r}")
        settings = "in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups"
        layer = cls(
            **{name: getattr(conv, name) for name in (*settings, "padding_mode")},
            device=conv.weight.device,
            dtype=conv.weight.dtype,
            offset_groups=offset_groups,
            modulated=modulated,
            backend=backend,
        )
        layer.weight, layer.bias = conv.weight, conv.bias
        return layer.train(conv.training)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if hasattr(self, "offset_weight"):  # `nn.Conv2d` calls this before they exist
            nn.init.zeros_(self.offset_weight)
            nn.init.zeros_(self.offset_bias)

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim == 3:
            return self.forward(input[None])[0]
        left, right, top, bottom = sides = self._reversed_padding_repeated_twice
        if self.padding_mode != "zeros" or (top, left) != (bottom, right):
            input = functional.pad(input, sides, "constant" if self.padding_mode == "zeros" else self.padding_mode)
            top = left = 0
        geometry = self.stride, (top, left), self.dilation
        offset, mask = functional.conv2d(input, self.offset_weight, self.offset_bias, *geometry), None
        if self.modulated:
            samples = offset.shape[1] // 3
            offset, logits = offset.split_with_sizes([2 * samples, samples], 1)
            mask = 2 * logits.sigmoid()
        return deform_conv2d(input, offset, self.weight, self.bias, *geometry, mask, backend=self.backend)

    def extra_repr(self) -> str:
        plain = super().extra_repr()  # type: ignore[no-untyped-call]
        return f"{plain}, offset_groups={self.offset_groups}, modulated={self.modulated}"


def _divisor(module: str, argument: str, value: object, **counts: int) -> int:
    divisor = integer(module, argument, value)
    for name, count in counts.items():
        if count < 1:
            raise ValueError(f"{module}: {name} must be positive, got {count}")
        if divisor < 1 or count % divisor:
            raise ValueError(f"{module}: {argument} must be a positive divisor of {name}, {count}, got {divisor}")
    return divisor
