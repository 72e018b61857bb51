"""mmcv's deformable RoI pooling: an aligned RoI align in which each bin is shifted by a fraction of its box."""

from torch import Tensor

from regionops.compat._backward import as_geometry, backward
from regionops.compat._tensors import check_tensor, fill, with_whole_indices
from regionops.frameworks.settings import resolve_backend
from regionops.frameworks.torch import TORCH
from regionops.ops.common import arguments, pooling
from regionops.ops.ps_roi_pool.op import MMCV_DEFORM_ROI_POOL
from regionops.ops.ps_roi_pool.shapes import DeformAlignOptions, DeformInputs
from regionops.ops.roi_align.api import roi_align
from regionops.ops.roi_align.op import ROI_ALIGN
from regionops.ops.roi_align.shapes import AlignOptions

_NAME = "deform_roi_pool"


def deform_roi_pool_forward(
    input: Tensor,
    rois: Tensor,
    offset: Tensor,
    output: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    gamma: float,
) -> None:
    """`offset` is `(K, 2, pooled_height, pooled_width)` with x first, or empty for no shift."""
    options, boxes = _translate(input, rois, (pooled_height, pooled_width), spatial_scale, sampling_ratio, gamma)
    if offset.numel():
        inputs = DeformInputs(input, boxes, as_geometry(offset, input))
        fill(output, TORCH.call(MMCV_DEFORM_ROI_POOL.forward, options, resolve_backend(_NAME, None), inputs).output)
    else:
        fill(output, roi_align(input.detach(), boxes, options[:2], spatial_scale, sampling_ratio, aligned=True))


def deform_roi_pool_backward(
    grad_output: Tensor,
    input: Tensor,
    rois: Tensor,
    offset: Tensor,
    grad_input: Tensor,
    grad_offset: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    gamma: float,
) -> None:
    """The offsets get the true derivative. mmcv's gradient differs for samples that are clamped to the map's edge."""
    options, boxes = _translate(input, rois, (pooled_height, pooled_width), spatial_scale, sampling_ratio, gamma)
    grad_output = grad_output.to(input.dtype)
    if offset.numel():
        tensors = input, boxes, as_geometry(offset, input)
        gradients = backward(MMCV_DEFORM_ROI_POOL, options, grad_output, tensors, (True, False, True))
        grad_offset.add_(gradients[1])
    else:
        unshifted = AlignOptions(*options[:5], aligned=True, box_grad=False)
        gradients = backward(ROI_ALIGN, unshifted, grad_output, (input, boxes), (True, False))
    grad_input.add_(gradients[0])


def _translate(
    input: Tensor, rois: Tensor, size: tuple[int, int], scale: float, sampling_ratio: int, gamma: float
) -> tuple[DeformAlignOptions, Tensor]:
    check_tensor(_NAME, "input", input, "N", "C", "H", "W")
    sampling = arguments.integer(_NAME, "sampling_ratio", sampling_ratio), arguments.number(_NAME, "gamma", gamma)
    options = DeformAlignOptions(*pooling.pooling_options(_NAME, size, scale, "NCHW"), *sampling)
    return options, pooling.map_and_boxes(_NAME, input, with_whole_indices(_NAME, rois).detach())[1]
