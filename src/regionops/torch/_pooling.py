"""The pooling operators as modules. They have no parameters, and are called with the operators' arrays."""

from collections.abc import Sequence

from torch import Tensor, nn

from regionops.ops.common.arguments import flag, height_and_width, integer, number
from regionops.ops.common.pooling import OutputSize, pooling_options
from regionops.ops.common.rotated import angle_options
from regionops.ops.ps_roi_pool.api import deform_ps_roi_pool, ps_roi_align, ps_roi_pool
from regionops.ops.roi_align.api import multiscale_roi_align, prroi_pool, pyramid_options, roi_align
from regionops.ops.roi_align_rotated.api import roi_align_rotated
from regionops.ops.roi_pool.api import roi_pool


class _Pooling(nn.Module):
    def __init__(
        self, output_size: OutputSize, spatial_scale: float = 1.0, *, layout: str = "NCHW", backend: str | None = None
    ) -> None:
        super().__init__()
        # As plain Python values: torch.compile takes NumPy's numbers for tensors.
        height, width, self.spatial_scale, self.layout = pooling_options(
            type(self).__name__, output_size, spatial_scale, layout
        )
        self.output_size = output_size if isinstance(output_size, int) else (height, width)
        self.backend = backend

    def extra_repr(self) -> str:
        return f"output_size={self.output_size}, spatial_scale={self.spatial_scale}, layout={self.layout!r}"


class RoIAlign(_Pooling):
    """RoI align: pool each box to a fixed size by averaging bilinear samples.

    The module calls [`regionops.roi_align`][], and has no parameters.

    Args:
        output_size: The number of bins for each box, as an int or as `(height, width)`.
        spatial_scale: The factor from box coordinates to feature map pixels, such as `1 / 16` for a stride of 16.
        sampling_ratio: The number of samples in a bin along each axis. If it is 0 or negative, the number is the bin's
            size in pixels, rounded up.
        aligned: If true, the centre of pixel `k` lies at coordinate `k + 0.5`. If false, the centre lies at `k`, and
            boxes are made at least one pixel high and wide.
        box_grad: Whether the boxes get a gradient too.
        layout: The axis order of the input and the output, `"NCHW"` or `"NHWC"`.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest backend that can run.

    Shape:
        - `input`: `(N, C, H, W)`.
        - `rois`: `(K, 5)` rows of `(image index, x1, y1, x2, y2)`, or a list with one `(K_i, 4)` tensor for each image.
        - Output: `(K, C, height, width)`.
        - With `layout="NHWC"`, the channels come last instead.

    Examples:
        >>> import torch
        >>> from regionops.torch import RoIAlign
        >>> pool = RoIAlign(7, spatial_scale=1 / 16, sampling_ratio=2, aligned=True)
        >>> features = torch.randn(2, 8, 20, 30)
        >>> rois = torch.tensor([[0.0, 32, 48, 300, 200]])
        >>> pool(features, rois).shape
        torch.Size([1, 8, 7, 7])
    """

    def __init__(
        self,
        output_size: OutputSize,
        spatial_scale: float = 1.0,
        sampling_ratio: int = -1,
        aligned: bool = False,
        *,
        box_grad: bool = False,
        layout: str = "NCHW",
        backend: str | None = None,
    ) -> None:
        super().__init__(output_size, spatial_scale, layout=layout, backend=backend)
        self.sampling_ratio = integer("RoIAlign", "sampling_ratio", sampling_ratio)
        self.aligned = flag("RoIAlign", "aligned", aligned)
        self.box_grad = flag("RoIAlign", "box_grad", box_grad)

    def forward(self, input: Tensor, rois: Tensor | Sequence[Tensor]) -> Tensor:
        return roi_align(
            input,
            rois,
            self.output_size,
            self.spatial_scale,
            self.sampling_ratio,
            self.aligned,
            box_grad=self.box_grad,
            layout=self.layout,
            backend=self.backend,
        )

    def extra_repr(self) -> str:
        sampling = f"sampling_ratio={self.sampling_ratio}, aligned={self.aligned}, box_grad={self.box_grad}"
        return f"{super().extra_repr()}, {sampling}"


class RoIAlignRotated(_Pooling):
    """RoI align for rotated boxes: pool each box to a fixed size, on bins that turn with the box.

    The module calls [`regionops.roi_align_rotated`][], and has no parameters.

    Args:
        output_size: The number of bins for each box, as an int or as `(height, width)`.
        spatial_scale: The factor from box coordinates to feature map pixels, such as `1 / 16` for a stride of 16.
        sampling_ratio: The number of samples in a bin along each axis. If it is 0 or negative, the number is the bin's
            size in pixels, rounded up.
        aligned: If true, the centre of pixel `k` lies at coordinate `k + 0.5`. If false, the centre lies at `k`, and
            boxes are made at least one pixel high and wide.
        degrees: Whether angles are in degrees. The default is radians.
        clockwise: Whether a positive angle turns a box clockwise on the screen, where y points down.
        layout: The axis order of the input and the output, `"NCHW"` or `"NHWC"`.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest backend that can run.

    Shape:
        - `input`: `(N, C, H, W)`.
        - `rois`: `(K, 6)` rows of `(image index, cx, cy, w, h, angle)`, or a list with one `(K_i, 5)` tensor for each
          image.
        - Output: `(K, C, height, width)`.
        - With `layout="NHWC"`, the channels come last instead.

    Examples:
        >>> import torch
        >>> from regionops.torch import RoIAlignRotated
        >>> pool = RoIAlignRotated(7, spatial_scale=1 / 16, degrees=True)
        >>> features = torch.randn(2, 8, 20, 30)
        >>> rois = torch.tensor([[0.0, 160, 120, 200, 80, 30]])
        >>> pool(features, rois).shape
        torch.Size([1, 8, 7, 7])
    """

    def __init__(
        self,
        output_size: OutputSize,
        spatial_scale: float = 1.0,
        sampling_ratio: int = -1,
        aligned: bool = True,
        *,
        degrees: bool = False,
        clockwise: bool = True,
        layout: str = "NCHW",
        backend: str | None = None,
    ) -> None:
        super().__init__(output_size, spatial_scale, layout=layout, backend=backend)
        self.sampling_ratio = integer("RoIAlignRotated", "sampling_ratio", sampling_ratio)
        self.aligned = flag("RoIAlignRotated", "aligned", aligned)
        self.degrees, self.clockwise = angle_options("RoIAlignRotated", degrees, clockwise)

    def forward(self, input: Tensor, rois: Tensor | Sequence[Tensor]) -> Tensor:
        return roi_align_rotated(
            input,
            rois,
            self.output_size,
            self.spatial_scale,
            self.sampling_ratio,
            self.aligned,
            degrees=self.degrees,
            clockwise=self.clockwise,
            layout=self.layout,
            backend=self.backend,
        )

    def extra_repr(self) -> str:
        sampling = f"sampling_ratio={self.sampling_ratio}, aligned={self.aligned}"
        return f"{super().extra_repr()}, {sampling}, degrees={self.degrees}, clockwise={self.clockwise}"


class MultiScaleRoIAlign(nn.Module):
    """RoI align on a feature pyramid: pool each box from the level that suits its size.

    The module calls [`regionops.multiscale_roi_align`][], and has no parameters.

    Args:
        output_size: The number of bins for each box, as an int or as `(height, width)`.
        spatial_scales: One factor for each feature map, from box coordinates to its pixels, such as `[1 / 4, 1 / 8]`.
        sampling_ratio: The number of samples in a bin along each axis. If it is 0 or negative, the number is the bin's
            size in pixels, rounded up.
        aligned: If true, the centre of pixel `k` lies at coordinate `k + 0.5`. If false, the centre lies at `k`, and
            boxes are made at least one pixel high and wide.
        canonical_scale: The side of the smallest square box that belongs to `canonical_level`.
        canonical_level: The pyramid level of a box with the area `canonical_scale**2`. Level `k` has the scale `2**-k`.
        layout: The axis order of the input and the output, `"NCHW"` or `"NHWC"`.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest backend that can run.

    Shape:
        - `inputs`: a list of feature maps, finest first, each `(N, C, H_i, W_i)`.
        - `rois`: `(K, 5)` rows of `(image index, x1, y1, x2, y2)`, or a list with one `(K_i, 4)` tensor for each image.
        - Output: `(K, C, height, width)`.
        - With `layout="NHWC"`, the channels come last instead.

    Examples:
        >>> import torch
        >>> from regionops.torch import MultiScaleRoIAlign
        >>> pool = MultiScaleRoIAlign(7, spatial_scales=[1 / 8, 1 / 16])
        >>> features = [torch.randn(2, 8, 40, 60), torch.randn(2, 8, 20, 30)]
        >>> rois = torch.tensor([[0.0, 32, 48, 300, 200]])
        >>> pool(features, rois).shape
        torch.Size([1, 8, 7, 7])
    """

    def __init__(
        self,
        output_size: OutputSize,
        spatial_scales: Sequence[float],
        sampling_ratio: int = 2,
        aligned: bool = False,
        *,
        canonical_scale: float = 224,
        canonical_level: int = 4,
        layout: str = "NCHW",
        backend: str | None = None,
    ) -> None:
        super().__init__()
        given = output_size, spatial_scales, sampling_ratio, aligned, canonical_scale, canonical_level, layout
        options = pyramid_options("MultiScaleRoIAlign", *given)
        self.output_size = output_size if isinstance(output_size, int) else options[:2]
        self.spatial_scales, self.layout, self.backend = options.spatial_scales, options.layout, backend
        self.sampling_ratio, self.aligned = options.sampling_ratio, options.aligned
        self.canonical_scale, self.canonical_level = options.canonical_scale, options.canonical_level

    def forward(self, inputs: Sequence[Tensor], rois: Tensor | Sequence[Tensor]) -> Tensor:
        return multiscale_roi_align(
            inputs,
            rois,
            self.output_size,
            self.spatial_scales,
            self.sampling_ratio,
            self.aligned,
            canonical_scale=self.canonical_scale,
            canonical_level=self.canonical_level,
            layout=self.layout,
            backend=self.backend,
        )

    def extra_repr(self) -> str:
        return (
            f"output_size={self.output_size}, spatial_scales={self.spatial_scales}, layout={self.layout!r}, "
            f"sampling_ratio={self.sampling_ratio}, aligned={self.aligned}, "
            f"canonical_scale={self.canonical_scale}, canonical_level={self.canonical_level}"
        )


class RoIPool(_Pooling):
    """RoI max pooling: pool each box to a fixed size by taking the maximum of each bin.

    The module calls [`regionops.roi_pool`][], and has no parameters.

    Args:
        output_size: The number of bins for each box, as an int or as `(height, width)`.
        spatial_scale: The factor from box coordinates to feature map pixels, such as `1 / 16` for a stride of 16.
        layout: The axis order of the input and the output, `"NCHW"` or `"NHWC"`.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest backend that can run.

    Shape:
        - `input`: `(N, C, H, W)`.
        - `rois`: `(K, 5)` rows of `(image index, x1, y1, x2, y2)`, or a list with one `(K_i, 4)` tensor for each image.
        - Output: `(K, C, height, width)`.
        - With `layout="NHWC"`, the channels come last instead.

    Examples:
        >>> import torch
        >>> from regionops.torch import RoIPool
        >>> pool = RoIPool(7, spatial_scale=1 / 16)
        >>> features = torch.randn(2, 8, 20, 30)
        >>> rois = torch.tensor([[0.0, 32, 48, 300, 200]])
        >>> pool(features, rois).shape
        torch.Size([1, 8, 7, 7])
    """

    def forward(self, input: Tensor, rois: Tensor | Sequence[Tensor]) -> Tensor:
        return roi_pool(input, rois, self.output_size, self.spatial_scale, layout=self.layout, backend=self.backend)


class PrRoIPool(_Pooling):
    """Precise RoI pooling: the exact mean over each bin of each box, with gradients for the boxes too.

    The module calls [`regionops.prroi_pool`][], and has no parameters.

    Args:
        output_size: The number of bins for each box, as an int or as `(height, width)`.
        spatial_scale: The factor from box coordinates to feature map pixels, such as `1 / 16` for a stride of 16.
        layout: The axis order of the input and the output, `"NCHW"` or `"NHWC"`.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest backend that can run.

    Shape:
        - `input`: `(N, C, H, W)`.
        - `rois`: `(K, 5)` rows of `(image index, x1, y1, x2, y2)`, or a list with one `(K_i, 4)` tensor for each image.
        - Output: `(K, C, height, width)`.
        - With `layout="NHWC"`, the channels come last instead.

    Examples:
        >>> import torch
        >>> from regionops.torch import PrRoIPool
        >>> pool = PrRoIPool(7, spatial_scale=1 / 16)
        >>> features = torch.randn(2, 8, 20, 30)
        >>> rois = torch.tensor([[0.0, 32, 48, 300, 200]])
        >>> pool(features, rois).shape
        torch.Size([1, 8, 7, 7])
    """

    def forward(self, input: Tensor, rois: Tensor | Sequence[Tensor]) -> Tensor:
        return prroi_pool(input, rois, self.output_size, self.spatial_scale, layout=self.layout, backend=self.backend)


class PSRoIPool(_Pooling):
    """Position-sensitive RoI pooling: average the pixels of each bin, with separate input channels for each bin.

    The module calls [`regionops.ps_roi_pool`][], and has no parameters.

    Args:
        output_size: The number of bins for each box, as an int or as `(height, width)`.
        spatial_scale: The factor from box coordinates to feature map pixels, such as `1 / 16` for a stride of 16.
        layout: The axis order of the input and the output, `"NCHW"` or `"NHWC"`.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest backend that can run.

    Shape:
        - `input`: `(N, C * height * width, H, W)`.
        - `rois`: `(K, 5)` rows of `(image index, x1, y1, x2, y2)`, or a list with one `(K_i, 4)` tensor for each image.
        - Output: `(K, C, height, width)`.
        - With `layout="NHWC"`, the channels come last instead.

    Examples:
        >>> import torch
        >>> from regionops.torch import PSRoIPool
        >>> pool = PSRoIPool(7, spatial_scale=1 / 16)
        >>> features = torch.randn(2, 8 * 7 * 7, 20, 30)
        >>> rois = torch.tensor([[0.0, 32, 48, 300, 200]])
        >>> pool(features, rois).shape
        torch.Size([1, 8, 7, 7])
    """

    def forward(self, input: Tensor, rois: Tensor | Sequence[Tensor]) -> Tensor:
        return ps_roi_pool(input, rois, self.output_size, self.spatial_scale, layout=self.layout, backend=self.backend)


class PSRoIAlign(_Pooling):
    """Position-sensitive RoI align: average bilinear samples in each bin, with separate input channels for each bin.

    The module calls [`regionops.ps_roi_align`][], and has no parameters.

    Args:
        output_size: The number of bins for each box, as an int or as `(height, width)`.
        spatial_scale: The factor from box coordinates to feature map pixels, such as `1 / 16` for a stride of 16.
        sampling_ratio: The number of samples in a bin along each axis. If it is 0 or negative, the number is the bin's
            size in pixels, rounded up.
        layout: The axis order of the input and the output, `"NCHW"` or `"NHWC"`.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest backend that can run.

    Shape:
        - `input`: `(N, C * height * width, H, W)`.
        - `rois`: `(K, 5)` rows of `(image index, x1, y1, x2, y2)`, or a list with one `(K_i, 4)` tensor for each image.
        - Output: `(K, C, height, width)`.
        - With `layout="NHWC"`, the channels come last instead.

    Examples:
        >>> import torch
        >>> from regionops.torch import PSRoIAlign
        >>> pool = PSRoIAlign(7, spatial_scale=1 / 16, sampling_ratio=2)
        >>> features = torch.randn(2, 8 * 7 * 7, 20, 30)
        >>> rois = torch.tensor([[0.0, 32, 48, 300, 200]])
        >>> pool(features, rois).shape
        torch.Size([1, 8, 7, 7])
    """

    def __init__(
        self,
        output_size: OutputSize,
        spatial_scale: float = 1.0,
        sampling_ratio: int = -1,
        *,
        layout: str = "NCHW",
        backend: str | None = None,
    ) -> None:
        super().__init__(output_size, spatial_scale, layout=layout, backend=backend)
        self.sampling_ratio = integer("PSRoIAlign", "sampling_ratio", sampling_ratio)

    def forward(self, input: Tensor, rois: Tensor | Sequence[Tensor]) -> Tensor:
        options = self.output_size, self.spatial_scale, self.sampling_ratio
        return ps_roi_align(input, rois, *options, layout=self.layout, backend=self.backend)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, sampling_ratio={self.sampling_ratio}"


class DeformPSRoIPool(_Pooling):
    """Deformable RoI pooling: shift each bin of each box by an offset, and average bilinear samples in the bin.

    The module calls [`regionops.deform_ps_roi_pool`][], and has no parameters. You supply the offsets, usually from a
    small network of your own.

    Args:
        output_size: The number of bins for each box, as an int or as `(height, width)`.
        spatial_scale: The factor from box coordinates to feature map pixels, such as `1 / 16` for a stride of 16.
        group_size: The grid of positions in a box, as an int or as `(height, width)`. Each position has its own input
            channels. With 1, all bins read the same channels.
        part_size: The grid of offsets in a box, as an int or as `(height, width)`. `None` means `output_size`.
        sample_per_part: The number of samples in a bin along each axis.
        trans_std: How far an offset of 1 shifts a bin, as a fraction of the box's width or height.
        layout: The axis order of the input and the output, `"NCHW"` or `"NHWC"`.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest backend that can run.

    Shape:
        - `input`: `(N, C * gh * gw, H, W)` for a `group_size` of `(gh, gw)`.
        - `rois`: `(K, 5)` rows of `(image index, x1, y1, x2, y2)`, or a list with one `(K_i, 4)` tensor for each image.
        - `offset`: `(K, 2 * classes, *part_size)`. Each class has an x shift and then a y shift. `None` shifts nothing.
        - Output: `(K, C, height, width)`.
        - With `layout="NHWC"`, the channels come last instead.

    Examples:
        >>> import torch
        >>> from regionops.torch import DeformPSRoIPool
        >>> pool = DeformPSRoIPool(7, spatial_scale=1 / 16)
        >>> features = torch.randn(2, 8, 20, 30)
        >>> rois = torch.tensor([[0.0, 32, 48, 300, 200]])
        >>> offset = torch.zeros(1, 2, 7, 7)
        >>> pool(features, rois, offset).shape
        torch.Size([1, 8, 7, 7])
    """

    def __init__(
        self,
        output_size: OutputSize,
        spatial_scale: float = 1.0,
        *,
        group_size: OutputSize = 1,
        part_size: OutputSize | None = None,
        sample_per_part: int = 4,
        trans_std: float = 0.1,
        layout: str = "NCHW",
        backend: str | None = None,
    ) -> None:
        super().__init__(output_size, spatial_scale, layout=layout, backend=backend)
        name = "DeformPSRoIPool"
        self.group_size = height_and_width(name, "group_size", group_size)
        self.part_size = None if part_size is None else height_and_width(name, "part_size", part_size)
        self.sample_per_part = integer(name, "sample_per_part", sample_per_part)
        self.trans_std = number(name, "trans_std", trans_std)

    def forward(self, input: Tensor, rois: Tensor | Sequence[Tensor], offset: Tensor | None = None) -> Tensor:
        return deform_ps_roi_pool(
            input,
            rois,
            offset,
            self.output_size,
            self.spatial_scale,
            group_size=self.group_size,
            part_size=self.part_size,
            sample_per_part=self.sample_per_part,
            trans_std=self.trans_std,
            layout=self.layout,
            backend=self.backend,
        )

    def extra_repr(self) -> str:
        return (
            f"{super().extra_repr()}, group_size={self.group_size}, part_size={self.part_size}, "
            f"sample_per_part={self.sample_per_part}, trans_std={self.trans_std}"
        )
