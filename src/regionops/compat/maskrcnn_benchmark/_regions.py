"""NMS, RoI align and RoI pooling, which are all that faster-rcnn.pytorch's `model._C` has."""

import torch
from torch import Tensor

from regionops.compat._backward import as_geometry, backward
from regionops.compat._tensors import check_tensor, with_whole_indices
from regionops.compat._thresholds import as_c_float, just_below
from regionops.frameworks.settings import resolve_backend
from regionops.frameworks.torch.autograd import run_backward
from regionops.frameworks.torch.namespace import DTYPE_NAMES
from regionops.ops.common.arguments import number
from regionops.ops.nms import api
from regionops.ops.roi_align.api import roi_align
from regionops.ops.roi_align.op import ROI_ALIGN
from regionops.ops.roi_align.shapes import AlignOptions
from regionops.ops.roi_pool.api import roi_pool
from regionops.ops.roi_pool.op import BACKWARD as ROI_POOL_BACKWARD
from regionops.ops.roi_pool.shapes import PoolOptions
from regionops.runtime.spec import Spec

__all__ = ["nms", "roi_align_backward", "roi_align_forward", "roi_pool_backward", "roi_pool_forward"]


def nms(dets: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """The indices of the kept boxes, in ascending order and not by score. Both ends count as inside a box.

    As in the original, an IoU equal to the threshold suppresses a box on the CPU, but not on a GPU. If there are no
    boxes, the empty result is a CPU tensor.
    """
    if isinstance(dets, Tensor) and not dets.numel():
        return torch.empty(0, dtype=torch.int64, device="cpu")
    check_tensor("nms", "dets", dets, "N", "4")
    check_tensor("nms", "scores", scores, dets.shape[0])
    threshold = as_c_float(number("nms", "threshold", threshold))
    if dets.is_cpu:
        dets, threshold = dets[:, :4], just_below(threshold, "float64" if dets.dtype == torch.float64 else "float32")
    # The original's sort is not stable, and only that sort breaks ties as it does. Equal scores then keep its order.
    order = scores.sort(0, descending=True).indices
    return order[api.nms(dets[order], torch.zeros_like(scores), threshold, pixel_offset=1)].sort().values


def roi_align_forward(
    input: Tensor, rois: Tensor, spatial_scale: float, pooled_height: int, pooled_width: int, sampling_ratio: int
) -> Tensor:
    """`regionops.roi_align` with `aligned=False`."""
    boxes, size = with_whole_indices("roi_align_forward", rois), (pooled_height, pooled_width)
    return roi_align(input, boxes, size, as_c_float(spatial_scale), sampling_ratio, aligned=False)


def roi_align_backward(
    grad: Tensor,
    rois: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    batch_size: int,
    channels: int,
    height: int,
    width: int,
    sampling_ratio: int,
) -> Tensor:
    """The gradient of the input, which has the four sizes given."""
    name = "roi_align_backward"
    check_tensor(name, "grad", grad, "K", channels, pooled_height, pooled_width)
    scale, samples = as_c_float(spatial_scale), max(sampling_ratio, 0)
    options = AlignOptions(pooled_height, pooled_width, scale, "NCHW", samples, aligned=False, box_grad=False)
    input = grad.new_empty(()).expand(batch_size, channels, height, width)  # only its shape and type are read
    boxes = as_geometry(with_whole_indices(name, rois), grad)
    return backward(ROI_ALIGN, options, grad, (input, boxes), (True, False))[0]


def roi_pool_forward(
    input: Tensor, rois: Tensor, spatial_scale: float, pooled_height: int, pooled_width: int
) -> tuple[Tensor, Tensor]:
    """`regionops.roi_pool`, and its int32 argmax: `y * W + x`, or -1 for an empty bin."""
    boxes, size = with_whole_indices("roi_pool_forward", rois), (pooled_height, pooled_width)
    output, argmax = roi_pool(input, boxes, size, as_c_float(spatial_scale), return_indices=True)
    return output, argmax.to(torch.int32, memory_format=torch.contiguous_format)


def roi_pool_backward(
    grad: Tensor,
    input: Tensor,
    rois: Tensor,
    argmax: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    batch_size: int,
    channels: int,
    height: int,
    width: int,
) -> Tensor:
    """The gradient of the input. `argmax` must be what the forward pass gave for these boxes."""
    name = "roi_pool_backward"
    check_tensor(name, "grad", grad, "K", channels, pooled_height, pooled_width)
    check_tensor(name, "argmax", argmax, *grad.shape)
    options = PoolOptions(pooled_height, pooled_width, as_c_float(spatial_scale), "NCHW")
    tensors = grad, as_geometry(with_whole_indices(name, rois), grad), argmax.permute(0, 2, 3, 1).contiguous()
    maps = Spec((batch_size, channels, height, width), DTYPE_NAMES[grad.dtype])
    return run_backward(resolve_backend("roi_pool", None), ROI_POOL_BACKWARD, options, tensors, (maps,))[0]
