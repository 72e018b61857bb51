"""The modules that DCNv2 and openseg built with PyTorch 0.4's `torch.utils.ffi`. They write into the caller's tensors.

`ones` and `columns` are the originals' scratch space.
"""

from typing import Any

from torch import Tensor

from regionops.compat._convolution import Geometry, convolution_backward, deform
from regionops.compat._tensors import fill
from regionops.compat.dcn_v2._ext import dcn_v2_psroi_pooling_backward, dcn_v2_psroi_pooling_forward, geometry
from regionops.compat.dcn_v2._pooling import channels_as_read

__all__ = [
    "dcn_v2_cuda_backward",
    "dcn_v2_cuda_forward",
    "dcn_v2_psroi_pooling_cuda_backward",
    "dcn_v2_psroi_pooling_cuda_forward",
    "deform_conv_backward_input_cuda",
    "deform_conv_backward_parameters_cuda",
    "deform_conv_forward_cuda",
    "deform_psroi_pooling_cuda_backward",
    "deform_psroi_pooling_cuda_forward",
    "modulated_deform_conv_cuda_backward",
    "modulated_deform_conv_cuda_forward",
]


def dcn_v2_cuda_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    output: Tensor,
    columns: Tensor,
    *sizes: int,
) -> None:
    """`sizes` are those of `dcn_v2_forward`."""
    name = "dcn_v2_cuda_forward"
    fill(output, deform(name, input, offset, mask, weight, bias, *geometry(name, weight, sizes)))


def dcn_v2_cuda_backward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    columns: Tensor,
    grad_input: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    grad_offset: Tensor,
    grad_mask: Tensor,
    grad_output: Tensor,
    *sizes: int,
) -> None:
    name = "dcn_v2_cuda_backward"
    found = convolution_backward(name, grad_output, input, offset, weight, bias, mask, geometry(name, weight, sizes))
    grad_input.add_(found[0])
    grad_offset.copy_(found[1])
    grad_weight.add_(found[2])
    grad_bias.add_(found[3])
    grad_mask.copy_(found[4])


def dcn_v2_psroi_pooling_cuda_forward(
    data: Tensor, rois: Tensor, offset: Tensor, output: Tensor, output_count: Tensor, *settings: Any
) -> None:
    """`settings` are those of `dcn_v2_psroi_pooling_forward`, from `no_trans` on."""
    pooled, counts = dcn_v2_psroi_pooling_forward(channels_as_read(data, *settings[2:4]), rois, offset, *settings)
    fill(output, pooled)
    fill(output_count, counts)


def dcn_v2_psroi_pooling_cuda_backward(
    grad_output: Tensor,
    data: Tensor,
    rois: Tensor,
    offset: Tensor,
    output_count: Tensor,
    grad_input: Tensor,
    grad_offset: Tensor,
    *settings: Any,
) -> None:
    data = channels_as_read(data, *settings[2:4])
    found = dcn_v2_psroi_pooling_backward(grad_output, data, rois, offset, output_count, *settings)
    grad_input[:, : data.shape[1]].add_(found[0])
    grad_offset.add_(found[1])


# openseg's names for the same four.
modulated_deform_conv_cuda_forward = dcn_v2_cuda_forward
modulated_deform_conv_cuda_backward = dcn_v2_cuda_backward
deform_psroi_pooling_cuda_forward = dcn_v2_psroi_pooling_cuda_forward
deform_psroi_pooling_cuda_backward = dcn_v2_psroi_pooling_cuda_backward


def deform_conv_forward_cuda(
    input: Tensor, weight: Tensor, offset: Tensor, output: Tensor, columns: Tensor, ones: Tensor, *sizes: int
) -> None:
    """`sizes` are those of `dcn_v2_forward` with each width before its height, and then `im2col_step`."""
    name = "deform_conv_forward_cuda"
    fill(output, deform(name, input, offset, None, weight, None, *_width_first(name, weight, sizes[:-1])))


def deform_conv_backward_input_cuda(
    input: Tensor,
    offset: Tensor,
    grad_output: Tensor,
    grad_input: Tensor,
    grad_offset: Tensor,
    weight: Tensor,
    columns: Tensor,
    *sizes: int,
) -> None:
    name, needs_grad = "deform_conv_backward_input_cuda", (True, True, False, False, False)
    settings = _width_first(name, weight, sizes[:-1])
    found = convolution_backward(name, grad_output, input, offset, weight, None, None, settings, needs_grad=needs_grad)
    grad_input.add_(found[0])
    grad_offset.copy_(found[1])


def deform_conv_backward_parameters_cuda(
    input: Tensor, offset: Tensor, grad_output: Tensor, grad_weight: Tensor, columns: Tensor, ones: Tensor, *sizes: Any
) -> None:
    """A factor for the gradient comes before `im2col_step`."""
    name, needs_grad = "deform_conv_backward_parameters_cuda", (False, False, True, False, False)
    weight = grad_weight.new_zeros(grad_weight.shape)  # its gradient depends on its shape alone
    settings = _width_first(name, weight, sizes[:-2])
    (found,) = convolution_backward(
        name, grad_output, input, offset, weight, None, None, settings, needs_grad=needs_grad
    )
    grad_weight.add_(found, alpha=sizes[-2])


def _width_first(operator: str, weight: Tensor, sizes: tuple[int, ...]) -> Geometry:
    heights_first = [size for pair in zip(sizes[1:8:2], sizes[0:8:2], strict=False) for size in pair]
    return geometry(operator, weight, (*heights_first, *sizes[8:]))
