"""The operators as slow, obvious loops. Geometry is in the boxes' type and sums are in float64.

Each function returns the output, the maps' gradient and the boxes' gradient for an upstream gradient.
"""

import math

import numpy as np


def roi_pool(maps, boxes, gradient, spatial_scale):
    output, indices = roi_pool_with_indices(maps, boxes, gradient.shape[2:], spatial_scale)
    map_gradient = np.zeros(maps.shape)
    for (box, channel, row, column), index in np.ndenumerate(indices):
        if index >= 0:
            cell = divmod(index, maps.shape[3])
            map_gradient[int(boxes[box, 0]), channel, *cell] += gradient[box, channel, row, column]
    return output, map_gradient, np.zeros(boxes.shape)


def roi_pool_with_indices(maps, boxes, output_size, spatial_scale):
    real = boxes.dtype.type
    output = np.zeros((len(boxes), maps.shape[1], *output_size))
    indices = np.full(output.shape, -1)

    def cells(low, high, bin, bins, length):
        start, end = (int(math.copysign(math.floor(abs(float(u * real(spatial_scale))) + 0.5), u)) for u in (low, high))
        size = real(max(end - start + 1, 1)) / real(bins)
        first, stop = math.floor(real(bin) * size) + start, math.ceil(real(bin + 1) * size) + start
        return range(max(first, 0), min(stop, length))

    for box, image, (left, top, right, bottom) in _live_boxes(boxes, maps, output):
        for row, column in np.ndindex(*output_size):
            rows = cells(top, bottom, row, output_size[0], maps.shape[2])
            columns = cells(left, right, column, output_size[1], maps.shape[3])
            candidates = np.array([y * maps.shape[3] + x for y in rows for x in columns])
            if len(candidates):
                values = maps[image].reshape(maps.shape[1], -1)[:, candidates]
                output[box, :, row, column] = values.max(1)
                indices[box, :, row, column] = candidates[values.argmax(1)]
    return output, indices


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
    for box, image, (left, top, right, bottom) in _live_boxes(boxes, maps, output):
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
    """The run of cells along an axis outside which all these are zero."""
    cells = np.flatnonzero(np.any(weights, (0, 1)))
    return slice(cells[0], cells[-1] + 1) if len(cells) else slice(0)


def _live_boxes(boxes, maps, output):
    """Skips padding, and marks broken boxes' rows in `output`."""
    for box, (image, *corners) in enumerate(boxes):
        if image in range(len(maps)) and np.isfinite(corners).all():
            yield box, int(image), corners
        elif image != -1:
            output[box] = np.nan
