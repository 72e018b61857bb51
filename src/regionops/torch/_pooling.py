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
    """`regionops.roi_align` as a module."""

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
    """`regionops.roi_align_rotated` as a module."""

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
    """`regionops.multiscale_roi_align` as a module."""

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
    """`regionops.roi_pool` as a module."""

    def forward(self, input: Tensor, rois: Tensor | Sequence[Tensor]) -> Tensor:
        return roi_pool(input, rois, self.output_size, self.spatial_scale, layout=self.layout, backend=self.backend)


class PrRoIPool(_Pooling):
    """`regionops.prroi_pool` as a module."""

    def forward(self, input: Tensor, rois: Tensor | Sequence[Tensor]) -> Tensor:
        return prroi_pool(input, rois, self.output_size, self.spatial_scale, layout=self.layout, backend=self.backend)


class PSRoIPool(_Pooling):
    """`regionops.ps_roi_pool` as a module."""

    def forward(self, input: Tensor, rois: Tensor | Sequence[Tensor]) -> Tensor:
        return ps_roi_pool(input, rois, self.output_size, self.spatial_scale, layout=self.layout, backend=self.backend)


class PSRoIAlign(_Pooling):
    """`regionops.ps_roi_align` as a module."""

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
    """`regionops.deform_ps_roi_pool` as a module. The caller brings the offsets."""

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
