"""The operators on rotated boxes. Angles are in degrees, and a positive one turns a box anticlockwise on the screen."""

from torch import Tensor

import regionops
from regionops.compat._backward import as_geometry, backward
from regionops.compat._tensors import check_tensor, with_whole_indices
from regionops.ops.common.pooling import pooling_options
from regionops.ops.roi_align_rotated.op import ROI_ALIGN_ROTATED
from regionops.ops.roi_align_rotated.shapes import NAME, Options


def box_iou_rotated(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """`regionops.box_iou_rotated` of all pairs. As in the original it is float32, and a constant with no gradient."""
    check_tensor("box_iou_rotated", "boxes1", boxes1, "N", 5)
    check_tensor("box_iou_rotated", "boxes2", boxes2, "M", 5)
    return regionops.box_iou_rotated(boxes1.detach(), boxes2.detach(), degrees=True, clockwise=False).float()


def nms_rotated(dets: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """`regionops.nms_rotated`. An overlap that equals the threshold does not suppress, as in the original on a GPU."""
    check_tensor("nms_rotated", "dets", dets, "N", 5)
    return regionops.nms_rotated(dets, scores, iou_threshold, degrees=True, clockwise=False)


def roi_align_rotated_forward(
    input: Tensor, rois: Tensor, spatial_scale: float, pooled_height: int, pooled_width: int, sampling_ratio: int
) -> Tensor:
    """`regionops.roi_align_rotated` with `aligned=True`, the gradient of `input` included."""
    name, bins = "roi_align_rotated_forward", (pooled_height, pooled_width)
    check_tensor(name, "input", input, "N", "C", "H", "W")
    rois = with_whole_indices(name, rois, columns=6).detach()
    return regionops.roi_align_rotated(input, rois, bins, spatial_scale, sampling_ratio, degrees=True, clockwise=False)


def roi_align_rotated_backward(
    grad_output: Tensor,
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
    """The gradient of maps of this size."""
    name = "roi_align_rotated_backward"
    check_tensor(name, "grad_output", grad_output, "K", channels, pooled_height, pooled_width)
    if min(batch_size, height, width) < 0:
        raise ValueError(f"{name}: the maps' sizes must not be negative, got {batch_size, channels, height, width}")
    rois = as_geometry(with_whole_indices(name, rois, columns=6).detach(), grad_output)
    bins = pooling_options(NAME, (pooled_height, pooled_width), spatial_scale, "NCHW")
    options = Options(*bins, sampling_ratio, aligned=True, degrees=True, clockwise=False)
    maps = grad_output.new_empty(()).expand(batch_size, channels, height, width)  # only their shape is read
    return backward(ROI_ALIGN_ROTATED, options, grad_output, [maps, rois], (True, False))[0]
