"""PreciseRoIPooling's compiled module `_prroi_pooling`, for a checkout's own Python to call.

Each function ends with `pooled_height, pooled_width, spatial_scale`, and returns its result. In the version for
PyTorch 0.4 a tensor to write that into comes before those three.
"""

from typing import Any

from torch import Tensor

from regionops.compat._backward import as_geometry, backward
from regionops.compat._tensors import fill, with_whole_indices
from regionops.compat.prroi_pool._torch import bins, prroi_pool2d
from regionops.ops.roi_align.op import PRROI_POOL
from regionops.ops.roi_align.shapes import PreciseOptions

__all__ = ["prroi_pooling_backward_cuda", "prroi_pooling_coor_backward_cuda", "prroi_pooling_forward_cuda"]


def prroi_pooling_forward_cuda(features: Tensor, rois: Tensor, *rest: Any) -> Tensor:
    return _deliver(prroi_pool2d(features, rois, *rest[-3:]), *rest[:-3])


def prroi_pooling_backward_cuda(
    features: Tensor, rois: Tensor, output: Tensor, grad_output: Tensor, *rest: Any
) -> Tensor:
    """The gradient of the features."""
    gradient = _backward("prroi_pooling_backward_cuda", features, rois, grad_output, (True, False), *rest[-3:])
    return _deliver(gradient, *rest[:-3])


def prroi_pooling_coor_backward_cuda(
    features: Tensor, rois: Tensor, output: Tensor, grad_output: Tensor, *rest: Any
) -> Tensor:
    """The gradient of the boxes."""
    gradient = _backward("prroi_pooling_coor_backward_cuda", features, rois, grad_output, (False, True), *rest[-3:])
    return _deliver(gradient.to(rois.dtype), *rest[:-3])


def _backward(
    operator: str,
    features: Tensor,
    rois: Tensor,
    grad_output: Tensor,
    needs_grad: tuple[bool, bool],
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
) -> Tensor:
    options = PreciseOptions(*bins(operator, pooled_height, pooled_width), float(spatial_scale), "NCHW")
    tensors = features, as_geometry(with_whole_indices(operator, rois), features)
    return backward(PRROI_POOL, options, grad_output.to(features.dtype), tensors, needs_grad)[0]


def _deliver(values: Tensor, result: Tensor | None = None) -> Tensor:
    if result is not None:
        fill(result, values)
    return values
