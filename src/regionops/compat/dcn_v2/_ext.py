"""DCNv2's compiled module `_ext`, for a checkout's own Python to call."""

import torch
from torch import Tensor

from regionops.compat._backward import as_geometry, backward
from regionops.compat._convolution import Geometry, convolution_backward, deform
from regionops.compat._tensors import check_tensor, with_whole_indices, write_back
from regionops.compat.dcn_v2._convolution import reads_by_image
from regionops.compat.dcn_v2._pooling import dcn_v2_pooling, offset_as_read
from regionops.ops.ps_roi_pool.op import DEFORM_PS_ROI_POOL
from regionops.ops.ps_roi_pool.shapes import DeformOptions

__all__ = ["dcn_v2_backward", "dcn_v2_forward", "dcn_v2_psroi_pooling_backward", "dcn_v2_psroi_pooling_forward"]


def dcn_v2_forward(input: Tensor, weight: Tensor, bias: Tensor, offset: Tensor, mask: Tensor, *sizes: int) -> Tensor:
    """`sizes` are the height and width of kernel, stride, padding and dilation, and the number of offset groups."""
    name = "dcn_v2_forward"
    arguments = name, input, offset, mask, weight, bias, *geometry(name, weight, sizes)
    if torch.is_autocast_enabled(input.device.type) and all(
        tensor.dtype == torch.float32 for tensor in (input, weight, offset, mask)
    ):
        # The original knows nothing of autocast, and forks that cast to float32 for it count on a float32 result.
        with torch.autocast(input.device.type, enabled=False):
            return deform(*arguments, by_image=reads_by_image(input))
    return deform(*arguments, by_image=reads_by_image(input))


def dcn_v2_backward(
    input: Tensor, weight: Tensor, bias: Tensor, offset: Tensor, mask: Tensor, grad_output: Tensor, *sizes: int
) -> list[Tensor]:
    """The gradients of input, offset, mask, weight and bias."""
    name = "dcn_v2_backward"
    tensors = input, offset, weight, bias, mask
    grad_input, grad_offset, grad_weight, grad_bias, grad_mask = convolution_backward(
        name, grad_output, *tensors, geometry(name, weight, sizes), by_image=reads_by_image(input)
    )
    return [grad_input, grad_offset, grad_mask, grad_weight, grad_bias]


def geometry(operator: str, weight: Tensor, sizes: tuple[int, ...]) -> Geometry:
    if len(sizes) != 9:
        raise TypeError(
            f"{operator}: the tensors must be followed by the height and width of kernel, stride, padding and "
            f"dilation, and by the number of deformable groups, got {len(sizes)} arguments"
        )
    check_tensor(operator, "weight", weight, "O", "C", sizes[0], sizes[1])
    return (sizes[2], sizes[3]), (sizes[4], sizes[5]), (sizes[6], sizes[7]), sizes[8]


def dcn_v2_psroi_pooling_forward(
    input: Tensor,
    rois: Tensor,
    offset: Tensor,
    no_trans: bool,
    spatial_scale: float,
    output_dim: int,
    group_size: int,
    pooled_size: int,
    part_size: int,
    sample_per_part: int,
    trans_std: float,
) -> tuple[Tensor, Tensor]:
    """The result, and the number of samples in each of its bins."""
    settings = spatial_scale, pooled_size, output_dim, no_trans, group_size, part_size, sample_per_part, trans_std
    output = dcn_v2_pooling(input, rois, offset, *settings)
    shifts = _shifts("dcn_v2_psroi_pooling_forward", input, rois, offset, no_trans, part_size) * trans_std
    counts = _counts(input, as_geometry(rois, input), shifts, spatial_scale, pooled_size, sample_per_part)
    return output, counts.to(output.dtype).repeat_interleave(output_dim // counts.shape[1], 1)


def dcn_v2_psroi_pooling_backward(
    grad_output: Tensor,
    input: Tensor,
    rois: Tensor,
    offset: Tensor,
    output_count: Tensor,
    no_trans: bool,
    spatial_scale: float,
    output_dim: int,
    group_size: int,
    pooled_size: int,
    part_size: int,
    sample_per_part: int,
    trans_std: float,
) -> tuple[Tensor, Tensor]:
    """The gradients of input and offset."""
    name = "dcn_v2_psroi_pooling_backward"
    options = DeformOptions(
        pooled_size,
        pooled_size,
        float(spatial_scale),
        "NCHW",
        group_size,
        group_size,
        sample_per_part,
        float(trans_std),
    )
    boxes = as_geometry(with_whole_indices(name, rois), input)
    tensors = input, boxes, _shifts(name, input, rois, offset, no_trans, part_size)
    gradients = backward(DEFORM_PS_ROI_POOL, options, grad_output.to(input.dtype), tensors, (True, False, not no_trans))
    return gradients[0], torch.zeros_like(offset) if no_trans else write_back(gradients[1], offset, by_row=False)


def _shifts(operator: str, input: Tensor, rois: Tensor, offset: Tensor, no_trans: bool, part_size: int) -> Tensor:
    read = input.new_zeros(rois.shape[0], 2, 1, 1) if no_trans else offset_as_read(operator, offset, rois, part_size)
    return as_geometry(read, input)


def _counts(input: Tensor, rois: Tensor, shifts: Tensor, scale: float, size: int, samples: int) -> Tensor:
    """How many samples of each bin lie on the map, `(K, classes, size, size)`. The kernels keep no such array."""
    corners = rois.detach()[:, 1:, None, None, None, None]
    corners = (corners.abs() + 0.5).floor().copysign(corners)
    bins, steps = (torch.arange(count, dtype=rois.dtype, device=rois.device) for count in (size, samples))
    parts = (bins / size * shifts.shape[2]).long()
    shifts = shifts.detach()[:, :, parts[:, None], parts, None]
    counts = []
    for axis, places, length in (0, bins[:, None], input.shape[3]), (1, bins[:, None, None], input.shape[2]):
        start = corners[:, axis] * scale - 0.5
        extent = ((corners[:, axis + 2] + 1) * scale - 0.5 - start).clamp(min=0.1)
        points = places * (extent / size) + start + shifts[:, axis::2] * extent + steps * (extent / size / samples)
        counts.append(((points >= -0.5) & (points <= length - 0.5)).sum(4))
    return counts[0] * counts[1]
