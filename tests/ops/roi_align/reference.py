"""`roi_align` and `prroi_pool` as slow, obvious loops. Geometry is in the boxes' type and sums are in float64.

Each function returns the output, `grad_input` and `grad_boxes` for a `grad_output`.
"""

import math

import numpy as np

from tests.ops.common.reference import live_boxes


def roi_align(maps, boxes, gradient, spatial_scale, sampling_ratio=-1, aligned=False):
    real = boxes.dtype.type

    def axis(low, high, bins, length):
        offset = real(0.5 if aligned else 0)
        start = low * real(spatial_scale) - offset
        extent = high * real(spatial_scale) - offset - start
        fixed_extent = not aligned and extent < 1
        size = (real(1) if fixed_extent else extent) / real(bins)
        samples = sampling_ratio if sampling_ratio > 0 else math.ceil(size)
        weights, by_low, by_high = np.zeros((3, bins, length))
        for bin in range(bins):
            for sample in range(samples):
                position = start + real(bin) * size + real(sample + 0.5) * size / real(samples)
                if not -1 <= position <= length:
                    continue
                inside = min(max(float(position), 0), length - 1)
                below = math.floor(inside)
                weights[bin, below] += (1 - (inside - below)) / samples
                weights[bin, min(below + 1, length - 1)] += (inside - below) / samples
                if 0 <= position < length - 1:
                    along = 0 if fixed_extent else (bin + (sample + 0.5) / samples) / bins
                    slope = np.array([-1, 1]) * spatial_scale / samples
                    by_low[bin, below : below + 2] += slope * (1 - along)
                    by_high[bin, below : below + 2] += slope * along
        return weights, by_low, by_high

    return _separable(maps, boxes, gradient, axis)


def prroi_pool(maps, boxes, gradient, spatial_scale):
    real = boxes.dtype.type

    def tent(t):
        return np.maximum(1 - abs(t), 0)

    def tent_integral(t):
        t = np.clip(t, -1, 1)
        return np.where(t < 0, (1 + t) ** 2 / 2, 1 - (1 - t) ** 2 / 2)

    def axis(low, high, bins, length):
        start = low * real(spatial_scale)
        size = max(high * real(spatial_scale) - start, real(0)) / real(bins)
        weights, by_low, by_high = np.zeros((3, bins, length))
        for bin in range(bins if size > 0 else 0):
            alpha = float(start + real(bin) * size) - np.arange(length)
            beta = alpha + float(size)
            weights[bin] = (tent_integral(beta) - tent_integral(alpha)) / size
            by_alpha, by_beta = (weights[bin] - tent(alpha)) / size, (tent(beta) - weights[bin]) / size
            by_low[bin] = spatial_scale * (by_alpha * (1 - bin / bins) + by_beta * (1 - (bin + 1) / bins))
            by_high[bin] = spatial_scale * (by_alpha * (bin / bins) + by_beta * ((bin + 1) / bins))
        return weights, by_low, by_high

    return _separable(maps, boxes, gradient, axis)


def _separable(maps, boxes, gradient, axis):
    maps, gradient = maps.astype(np.float64), gradient.astype(np.float64)
    output, map_gradient, box_gradient = np.zeros(gradient.shape), np.zeros(maps.shape), np.zeros(boxes.shape)
    for box, image, (left, top, right, bottom) in live_boxes(boxes, maps, output):
        vertical = axis(top, bottom, gradient.shape[2], maps.shape[2])
        horizontal = axis(left, right, gradient.shape[3], maps.shape[3])
        window = image, slice(None), _reach(*vertical), _reach(*horizontal)
        rows, by_top, by_bottom = (weights[:, window[2]] for weights in vertical)
        columns, by_left, by_right = (weights[:, window[3]] for weights in horizontal)
        output[box] = rows @ maps[window] @ columns.T
        map_gradient[window] += rows.T @ gradient[box] @ columns
        slopes = (rows, by_left), (by_top, columns), (rows, by_right), (by_bottom, columns)
        box_gradient[box, 1:] = [np.sum(gradient[box] * (down @ maps[window] @ across.T)) for down, across in slopes]
    return output, map_gradient, box_gradient


def _reach(*weights):
    """The run of pixels along an axis outside which all these are zero."""
    pixels = np.flatnonzero(np.any(weights, (0, 1)))
    return slice(pixels[0], pixels[-1] + 1) if len(pixels) else slice(0)
