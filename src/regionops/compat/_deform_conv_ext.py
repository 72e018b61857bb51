"""The five functions of deformable convolution that mmcv, detectron2, BasicSR and maskrcnn-benchmark all compile.

They write into the caller's tensors. `columns` and `ones` are the originals' scratch space. The sizes follow the
tensors, by position or, as mmcv passes them, by name. Like the originals, these take no notice of autocast.
"""

from typing import Any, NamedTuple

from torch import Tensor

from regionops.compat._convolution import Geometry, convolution_backward, deform
from regionops.compat._tensors import check_tensor, fill, without_autocast

__all__ = [
    "deform_conv_backward_input",
    "deform_conv_backward_parameters",
    "deform_conv_forward",
    "modulated_deform_conv_backward",
    "modulated_deform_conv_forward",
]


class _Sizes(NamedTuple):
    """Of the plain convolution, where widths come first."""

    kW: int
    kH: int
    dW: int
    dH: int
    padW: int
    padH: int
    dilationW: int
    dilationH: int
    group: int
    deformable_group: int
    im2col_step: int = 1  # ignored, so it need not divide the batch

    def geometry(self) -> Geometry:
        return (self.dH, self.dW), (self.padH, self.padW), (self.dilationH, self.dilationW), self.deformable_group


class _ModulatedSizes(NamedTuple):
    kernel_h: int
    kernel_w: int
    stride_h: int
    stride_w: int
    pad_h: int
    pad_w: int
    dilation_h: int
    dilation_w: int
    group: int
    deformable_group: int
    with_bias: bool

    def geometry(self) -> Geometry:
        stride, padding = (self.stride_h, self.stride_w), (self.pad_h, self.pad_w)
        return stride, padding, (self.dilation_h, self.dilation_w), self.deformable_group


def deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    output: Tensor,
    columns: Tensor,
    ones: Tensor,
    *sizes: Any,
    **named: Any,
) -> None:
    name, given = "deform_conv_forward", _Sizes(*sizes, **named)
    check_tensor(name, "weight", weight, "O", "C", given.kH, given.kW)
    _convolve(name, output, input, offset, None, weight, None, given)


def deform_conv_backward_input(
    input: Tensor,
    offset: Tensor,
    grad_output: Tensor,
    grad_input: Tensor,
    grad_offset: Tensor,
    weight: Tensor,
    columns: Tensor,
    *sizes: Any,
    **named: Any,
) -> None:
    name, given, needs_grad = "deform_conv_backward_input", _Sizes(*sizes, **named), (True, True, False, False, False)
    tensors = grad_output, input, offset, weight, None, None
    gradients = convolution_backward(name, *tensors, given.geometry(), weight_groups=given.group, needs_grad=needs_grad)
    grad_input.add_(gradients[0])
    grad_offset.copy_(gradients[1])


def deform_conv_backward_parameters(
    input: Tensor,
    offset: Tensor,
    grad_output: Tensor,
    grad_weight: Tensor,
    columns: Tensor,
    ones: Tensor,
    *sizes: Any,
    **named: Any,
) -> None:
    """The weight's gradient. After `deformable_group`, this function also takes `scale`, a factor for the gradient."""
    name, needs_grad = "deform_conv_backward_parameters", (False, False, True, False, False)
    scale = named.pop("scale", sizes[10] if len(sizes) > 10 else 1)
    given = _Sizes(*sizes[:10], *sizes[11:], **named)
    tensors = grad_output, input, offset, grad_weight, None, None  # this gradient needs only the weight's shape
    (gradient,) = convolution_backward(
        name, *tensors, given.geometry(), weight_groups=given.group, needs_grad=needs_grad
    )
    grad_weight.add_(gradient, alpha=scale)


def modulated_deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    output: Tensor,
    columns: Tensor,
    *sizes: Any,
    **named: Any,
) -> None:
    """The forward pass of modulated deformable convolution.

    If `offset` or `mask` is too large, only the leading elements of each image are read. DyHead relies on that.
    """
    name, given = "modulated_deform_conv_forward", _ModulatedSizes(*sizes, **named)
    check_tensor(name, "weight", weight, "O", "C", given.kernel_h, given.kernel_w)
    _convolve(name, output, input, offset, mask, weight, bias if given.with_bias else None, given)


def modulated_deform_conv_backward(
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
    *sizes: Any,
    **named: Any,
) -> None:
    name, given = "modulated_deform_conv_backward", _ModulatedSizes(*sizes, **named)
    tensors = grad_output, input, offset, weight, bias if given.with_bias else None, mask
    needs_grad = True, True, True, bool(given.with_bias), True
    gradients = convolution_backward(name, *tensors, given.geometry(), weight_groups=given.group, needs_grad=needs_grad)
    grad_input.add_(gradients[0])
    grad_offset.copy_(gradients[1])
    grad_weight.add_(gradients[2])
    grad_mask.copy_(gradients[-1])
    if given.with_bias:
        grad_bias.add_(gradients[3])


def _convolve(
    operator: str,
    output: Tensor,
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    sizes: _Sizes | _ModulatedSizes,
) -> None:
    check_tensor(operator, "input", input, "N", "C", "H", "W")
    weight, bias = weight.to(input.dtype), None if bias is None else bias.to(input.dtype)
    with without_autocast(input):
        fill(output, deform(operator, input, offset, mask, weight, bias, *sizes.geometry(), weight_groups=sizes.group))
