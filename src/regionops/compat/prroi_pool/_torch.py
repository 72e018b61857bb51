"""The original's PyTorch function and module."""

from typing import Any

from torch import Tensor, nn

from regionops.compat._tensors import check_tensor, with_whole_indices
from regionops.ops.common.arguments import integer, number
from regionops.ops.common.pooling import check_grid
from regionops.ops.roi_align.api import prroi_pool


def prroi_pool2d(features: Tensor, rois: Tensor, pooled_height: int, pooled_width: int, spatial_scale: float) -> Tensor:
    """`regionops.prroi_pool`. Both tensors get gradients.

    Args:
        features: The maps, `(N, C, H, W)`.
        rois: `(K, 5)` rows of `(image index, x1, y1, x2, y2)`. The index is truncated to an integer.
        pooled_height: The number of rows of bins.
        pooled_width: The number of columns of bins.
        spatial_scale: Map pixels for each unit of the boxes' coordinates.

    Returns:
        `(K, C, pooled_height, pooled_width)`.
    """
    name = "prroi_pool2d"
    check_tensor(name, "features", features, "N", "C", "H", "W")
    return prroi_pool(features, with_whole_indices(name, rois), bins(name, pooled_height, pooled_width), spatial_scale)


class PrRoIPool2D(nn.Module):
    """`prroi_pool2d` as a module, called as `(features, rois)`."""

    # Pickles name a class by its module, and this is the name that will last.
    __module__ = "regionops.compat.prroi_pool"

    def __init__(self, pooled_height: int, pooled_width: int, spatial_scale: float) -> None:
        super().__init__()
        name = type(self).__name__
        self.pooled_height, self.pooled_width = bins(name, pooled_height, pooled_width)
        self.spatial_scale = number(name, "spatial_scale", spatial_scale)

    def forward(self, features: Tensor, rois: Tensor) -> Tensor:
        return prroi_pool2d(features, rois, self.pooled_height, self.pooled_width, self.spatial_scale)

    def extra_repr(self) -> str:
        return f"kernel_size=({self.pooled_height}, {self.pooled_width}), spatial_scale={self.spatial_scale}"


def bins(operator: str, height: Any, width: Any) -> tuple[int, int]:
    sides = _side(operator, "pooled_height", height), _side(operator, "pooled_width", width)
    return check_grid(operator, "pooled_height and pooled_width", sides)


def _side(operator: str, argument: str, value: Any) -> int:
    """The original truncates sizes, so callers may compute them with `/`."""
    return int(value) if isinstance(value, float) and abs(value) < 2**31 else integer(operator, argument, value)
