"""Deformable convolution, one sample at a time. Positions are rounded as the kernels' are, and sums are float64."""

import itertools
import math

import numpy as np


def deform_conv2d(input, offset, weight, bias, mask, gradient, stride, padding, dilation, slope_at_border=True):
    """The result, then the gradients of input, offset, weight, bias and mask. That of a missing array is `None`."""
    geometry = np.float64 if input.dtype == np.float64 else np.float32
    input, weight, gradient = (array.astype(np.float64) for array in (input, weight, gradient))
    images, channels, height, width = input.shape
    outputs, group_channels, kernel_height, kernel_width = weight.shape
    _, _, rows, columns = gradient.shape
    groups, taps = channels // group_channels, kernel_height * kernel_width
    offset_groups = offset.shape[1] // (2 * taps)
    factors = np.ones((images, offset_groups * taps, rows, columns)) if mask is None else mask.astype(np.float64)

    filters = weight.reshape(groups, outputs // groups, group_channels, taps)
    grad_output = gradient.reshape(images, groups, outputs // groups, rows, columns)
    to_samples = np.einsum("goct,ngoij->ngctij", filters, grad_output).reshape(images, channels, taps, rows, columns)
    samples, to_input = np.zeros(to_samples.shape), np.zeros(input.shape)
    to_offset, to_mask = np.zeros(offset.shape), np.zeros(factors.shape)

    for image, group, tap, i, j in np.ndindex(images, offset_groups, taps, rows, columns):
        shared = slice(group * channels // offset_groups, (group + 1) * channels // offset_groups)
        z = group * taps + tap
        y = geometry(i * stride[0] - padding[0] + tap // kernel_width * dilation[0])
        x = geometry(j * stride[1] - padding[1] + tap % kernel_width * dilation[1])
        y, x = float(y + geometry(offset[image, 2 * z, i, j])), float(x + geometry(offset[image, 2 * z + 1, i, j]))
        if math.isnan(y) or math.isnan(x):
            samples[image, shared, tap, i, j] = to_mask[image, z, i, j] = np.nan
            continue
        if math.isinf(y) or math.isinf(x) or (not slope_at_border and -1 in (y, x)):
            continue
        factor, share = factors[image, z, i, j], to_samples[image, shared, tap, i, j]
        for (row, row_weight, row_slope), (column, column_weight, column_slope) in itertools.product(
            _ends(y), _ends(x)
        ):
            if 0 <= row < height and 0 <= column < width:
                pixel = input[image, shared, row, column]
                samples[image, shared, tap, i, j] += factor * row_weight * column_weight * pixel
                to_input[image, shared, row, column] += factor * row_weight * column_weight * share
                to_offset[image, 2 * z, i, j] += factor * row_slope * column_weight * (share @ pixel)
                to_offset[image, 2 * z + 1, i, j] += factor * row_weight * column_slope * (share @ pixel)
                to_mask[image, z, i, j] += row_weight * column_weight * (share @ pixel)

    samples = samples.reshape(images, groups, group_channels, taps, rows, columns)
    output = np.einsum("goct,ngctij->ngoij", filters, samples).reshape(gradient.shape)
    to_weight = np.einsum("ngoij,ngctij->goct", grad_output, samples).reshape(weight.shape)
    if bias is not None:
        output += bias.astype(np.float64)[:, None, None]
    to_bias = None if bias is None else gradient.sum((0, 2, 3))
    return output, to_input, to_offset, to_weight, to_bias, None if mask is None else to_mask


def _ends(position):
    """The pixels on either side of a position, each with its weight and that weight's slope."""
    low = math.floor(position)
    return (low, 1 - (position - low), -1), (low + 1, position - low, 1)
