"""The stand-in for BasicSR's `deform_conv_ext`, called as BasicSR calls it. detectron2's tests share the checks."""

import numpy as np
import torch
from torch.testing import assert_close

from regionops.compat import basicsr
from tests.ops.deform_conv.reference import deform_conv2d

GROUPS = 2, 4  # of the weights, and of the offsets


def convolution(device, stride, padding, dilation, modulated, with_bias=False):
    """Input, offset, weight, bias, mask and upstream gradient, then the reference's result and gradients."""
    rng = np.random.default_rng(0)
    sides = [
        (n + 2 * p - d * (k - 1) - 1) // s + 1
        for n, k, s, p, d in zip((6, 7), (3, 2), stride, padding, dilation, strict=True)
    ]
    shapes = (2, 8, 6, 7), (2, 48, *sides), (6, 4, 3, 2), (6,), (2, 24, *sides), (2, 6, *sides)
    arrays = [rng.standard_normal(shape) for shape in shapes]
    arrays[1][0] = 0  # as training starts, with samples at exactly -1
    arrays[3], arrays[4] = arrays[3] if with_bias else None, arrays[4] if modulated else None
    expected = deform_conv2d(*arrays, stride, padding, dilation, slope_at_border=False)
    return [
        [None if each is None else torch.tensor(each, device=device) for each in part] for part in (arrays, expected)
    ]


def check_plain(forward, backward_input, backward_weight, device):
    (input, offset, weight, _, _, grad_output), expected = convolution(device, (2, 1), (1, 2), (1, 2), modulated=False)
    sizes, scratch = (2, 3, 1, 2, 2, 1, 2, 1, *GROUPS), input.new_empty(0)  # widths first
    output, gradients = torch.empty_like(grad_output), [torch.zeros_like(each) for each in (input, offset, weight)]
    forward(input, weight, offset, output, scratch, scratch, *sizes, 2)
    backward_input(input, offset, grad_output, *gradients[:2], weight, scratch, *sizes, 2)
    backward_weight(input, offset, grad_output, gradients[2], scratch, scratch, *sizes, 1, 2)
    assert_close([output, *gradients], expected[:4])


def check_modulated(extension, with_bias, device):
    tensors, expected = convolution(device, (2, 2), (1, 1), (1, 1), modulated=True, with_bias=with_bias)
    input, offset, weight, bias, mask, grad_output = tensors
    bias = bias if with_bias else input.new_full((1,), torch.nan)
    sizes, scratch = (3, 2, 2, 2, 1, 1, 1, 1, *GROUPS, with_bias), input.new_empty(0)
    output, given = torch.empty_like(grad_output), (input, weight, bias, scratch, offset, mask)
    to_input, to_weight, to_bias, to_offset, to_mask = gradients = [
        torch.zeros_like(each) for each in (input, weight, bias, offset, mask)
    ]
    extension.modulated_deform_conv_forward(*given, output, scratch, *sizes)
    extension.modulated_deform_conv_backward(*given, scratch, *gradients, grad_output, *sizes)
    assert_close([output, to_input, to_offset, to_weight, to_bias if with_bias else None, to_mask], expected)


def test_plain_convolution(device):
    backward = basicsr.deform_conv_backward_input, basicsr.deform_conv_backward_parameters
    check_plain(basicsr.deform_conv_forward, *backward, device)


def test_modulated_convolution(device):
    for with_bias in False, True:
        check_modulated(basicsr, with_bias, device)
