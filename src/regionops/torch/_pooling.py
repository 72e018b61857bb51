"""The pooling operators as modules. They have no parameters, and are called as `(input, rois)`."""

from collections.abc import Sequence

from torch import Tensor, nn

from regionops.ops.regions.arguments import OutputSize, flag, integer, pooling_options
from regionops.ops.roi_average.api import prroi_pool, roi_align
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


class RoIPool(_Pooling):
    """`regionops.roi_pool` as a module."""

    def forward(self, input: Tensor, rois: Tensor | Sequence[Tensor]) -> Tensor:
        return roi_pool(input, rois, self.output_size, self.spatial_scale, layout=self.layout, backend=self.backend)


class PrRoIPool(_Pooling):
    """`regionops.prroi_pool` as a module."""

    def forward(self, input: Tensor, rois: Tensor | Sequence[Tensor]) -> Tensor:
        return prroi_pool(input, rois, self.output_size, self.spatial_scale, layout=self.layout, backend=self.backend)
