"""RoI align of upright and rotated boxes."""

from torch import Tensor

from regionops.compat._tensors import fill
from regionops.compat.mmcv import _max_align
from regionops.compat.mmcv._rois import as_boxes, fill_grad_input
from regionops.ops.roi_align.api import roi_align
from regionops.ops.roi_align.op import ROI_ALIGN
from regionops.ops.roi_align.shapes import AlignOptions
from regionops.ops.roi_align_rotated.api import roi_align_rotated
from regionops.ops.roi_align_rotated.op import ROI_ALIGN_ROTATED
from regionops.ops.roi_align_rotated.shapes import Options as RotatedOptions


def roi_align_forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    """`pool_mode` 0 takes each bin's largest sample and fills the argmax tensors, and 1 takes the mean."""
    name, bins = "roi_align_forward", (aligned_height, aligned_width)
    if _takes_maximum(name, pool_mode):
        _max_align.forward(input, rois, output, argmax_y, argmax_x, *bins, spatial_scale, sampling_ratio, aligned)
    else:
        fill(output, roi_align(input, as_boxes(name, rois, input), bins, spatial_scale, sampling_ratio, bool(aligned)))


def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_input: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    name, bins = "roi_align_backward", (int(aligned_height), int(aligned_width))
    if _takes_maximum(name, pool_mode):
        tensors = grad_output, rois, argmax_y, argmax_x, grad_input
        _max_align.backward(*tensors, *bins, spatial_scale, sampling_ratio, aligned)
    else:
        options = AlignOptions(*bins, float(spatial_scale), "NCHW", int(sampling_ratio), bool(aligned), box_grad=False)
        fill_grad_input(ROI_ALIGN, options, grad_output, as_boxes(name, rois, grad_input), grad_input)


def roi_align_rotated_forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
    clockwise: bool,
) -> None:
    boxes, bins = as_boxes("roi_align_rotated_forward", rois, input, columns=6), (pooled_height, pooled_width)
    sampling = spatial_scale, sampling_ratio, bool(aligned)
    fill(output, roi_align_rotated(input, boxes, bins, *sampling, clockwise=bool(clockwise)))


def roi_align_rotated_backward(
    grad_output: Tensor,
    rois: Tensor,
    grad_input: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
    clockwise: bool,
) -> None:
    boxes = as_boxes("roi_align_rotated_backward", rois, grad_input, columns=6)
    pooling = int(pooled_height), int(pooled_width), float(spatial_scale), "NCHW"
    options = RotatedOptions(*pooling, int(sampling_ratio), bool(aligned), degrees=False, clockwise=bool(clockwise))
    fill_grad_input(ROI_ALIGN_ROTATED, options, grad_output, boxes, grad_input)


def _takes_maximum(operator: str, pool_mode: int) -> bool:
    if pool_mode not in (0, 1):
        raise ValueError(f"{operator}: pool_mode must be 0 for the maximum or 1 for the mean, got {pool_mode!r}")
    return pool_mode == 0
