"""The modules. Unlike those of `regionops.torch`, they keep their arguments as given, and are also TorchScript."""

from collections.abc import Sequence

from torch import Tensor, nn

import regionops.torch
from regionops.compat.torchvision._functions import deform_conv2d, ps_roi_align, ps_roi_pool, roi_align, roi_pool


class _Pooling(nn.Module):
    def __init__(self, output_size: int | Sequence[int], spatial_scale: float) -> None:
        super().__init__()
        self.output_size, self.spatial_scale = output_size, spatial_scale

    def extra_repr(self) -> str:
        names = "output_size", "spatial_scale", "sampling_ratio", "aligned"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names if hasattr(self, name))


class RoIAlign(_Pooling):
    """`torchvision.ops.RoIAlign`."""

    def __init__(
        self, output_size: int | Sequence[int], spatial_scale: float, sampling_ratio: int, aligned: bool = False
    ) -> None:
        super().__init__(output_size, spatial_scale)
        self.sampling_ratio, self.aligned = sampling_ratio, aligned

    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        return roi_align(input, rois, self.output_size, float(self.spatial_scale), self.sampling_ratio, self.aligned)


class RoIPool(_Pooling):
    """`torchvision.ops.RoIPool`."""

    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        return roi_pool(input, rois, self.output_size, float(self.spatial_scale))


class PSRoIAlign(_Pooling):
    """`torchvision.ops.PSRoIAlign`."""

    def __init__(self, output_size: int | Sequence[int], spatial_scale: float, sampling_ratio: int) -> None:
        super().__init__(output_size, spatial_scale)
        self.sampling_ratio = sampling_ratio

    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        return ps_roi_align(input, rois, self.output_size, float(self.spatial_scale), self.sampling_ratio)


class PSRoIPool(_Pooling):
    """`torchvision.ops.PSRoIPool`."""

    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        return ps_roi_pool(input, rois, self.output_size, float(self.spatial_scale))


class DeformConv2d(regionops.torch.DeformConv2d):
    """`torchvision.ops.DeformConv2d`, with its parameters and their initial values."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        return deform_conv2d(input, offset, self.weight, self.bias, self.stride, self.padding, self.dilation, mask)
