"""Position-sensitive pooling as a slow, obvious loop. Geometry is in the boxes' type and sums are in float64."""

import math

import numpy as np


def position_sensitive(case, arrays, gradient, scale):
    """The output, and the gradients for the maps, the boxes and any offsets."""
    maps, boxes, gradient = arrays[0].astype(np.float64), arrays[1], gradient.astype(np.float64)
    real, classes = boxes.dtype.type, max(case.classes, 1)
    offset = arrays[2].astype(real) if case.classes else np.zeros((len(boxes), 2, 1, 1), real)
    output, map_gradient, offset_gradient = np.zeros(gradient.shape), np.zeros(maps.shape), np.zeros(offset.shape)
    rule = RULES[case.function.__name__]
    for box, class_, *bin in np.ndindex(len(boxes), classes, *case.size):
        image, left, top, right, bottom = boxes[box]
        channels = np.arange(gradient.shape[1]).reshape(classes, -1)[class_]
        part = [math.floor(real(bin[i]) / real(case.size[i]) * real(offset.shape[2 + i])) for i in (0, 1)]
        shift_x, shift_y = offset[box, 2 * class_ : 2 * class_ + 2, part[0], part[1]]
        if image == -1:
            continue
        if image not in range(len(maps)) or not np.isfinite(boxes[box]).all() or np.isnan([shift_x, shift_y]).any():
            output[box, channels, bin[0], bin[1]] = np.nan
            continue
        with np.errstate(over="ignore"):
            rows, by_y = rule(top, bottom, real(scale), bin[0], case.size[0], maps.shape[2], shift_y, case.options)
            columns, by_x = rule(left, right, real(scale), bin[1], case.size[1], maps.shape[3], shift_x, case.options)
        group_row, group_column = (bin[i] * case.groups[i] // case.size[i] for i in (0, 1))
        planes = int(image), (channels * case.groups[0] + group_row) * case.groups[1] + group_column
        grad_output = gradient[box, channels, bin[0], bin[1]]
        output[box, channels, bin[0], bin[1]] = rows @ maps[planes] @ columns
        map_gradient[planes] += grad_output[:, None, None] * np.outer(rows, columns)
        offset_gradient[box, 2 * class_, part[0], part[1]] += grad_output @ (rows @ maps[planes] @ by_x)
        offset_gradient[box, 2 * class_ + 1, part[0], part[1]] += grad_output @ (by_y @ maps[planes] @ columns)
    return output, map_gradient, np.zeros(boxes.shape), offset_gradient


def _round(value):
    return type(value)(math.copysign(math.floor(abs(float(value)) + 0.5), value))


def _pixels(first, stop, limit, length):
    inside = np.array([first <= pixel < min(stop, limit) for pixel in range(length)])
    return inside / max(inside.sum(), 1), np.zeros(length)


def _samples(positions, length):
    """The sums of the samples' weights and of their slopes."""
    weights, slopes = np.zeros(length), np.zeros(length)
    for position in positions:
        position = min(max(float(position), 0), length - 1)
        below, above = math.floor(position), math.ceil(position)
        weights[below] += 1 - (position - below)
        weights[above] += position - below
        slopes[below] -= 1
        slopes[above] += 1
    return weights, slopes


def _torchvision_pixels(low, high, scale, bin, bins, length, shift, options):
    real, start = type(low), _round(low * scale)
    size = max(_round(high * scale) - start, real(1)) / real(bins)
    return _pixels(np.floor(real(bin) * size) + start, np.ceil(real(bin + 1) * size) + start, length - 1, length)


def _mxnet_pixels(low, high, scale, bin, bins, length, shift, options):
    real, start = type(low), _round(low) * scale
    size = max((_round(high) + real(1)) * scale - start, real(0.1)) / real(bins)
    return _pixels(np.floor(real(bin) * size + start), np.ceil(real(bin + 1) * size + start), length, length)


def _aligned(low, high, scale, bin, bins, length, shift, options):
    real = type(low)
    start = low * scale - real(0.5)
    size = (high * scale - real(0.5) - start) / real(bins)
    count = options.get("sampling_ratio", math.ceil(size))
    positions = start + real(bin) * size + (np.arange(count, dtype=real) + real(0.5)) * size / real(count)
    weights, _ = _samples(positions[(positions >= -1) & (positions <= length)], length)
    return weights / max(count, 1), np.zeros(length)


def _deformed(low, high, scale, bin, bins, length, shift, options):
    real, count, trans_std = type(low), options.get("sample_per_part", 4), options.get("trans_std", 0.1)
    start = _round(low) * scale - real(0.5)
    extent = max((_round(high) + real(1)) * scale - real(0.5) - start, real(0.1))
    size = extent / real(bins)
    corner = real(bin) * size + start + shift * real(trans_std) * extent
    positions = corner + np.arange(count, dtype=real) * (size / real(count))
    positions = positions[(positions >= -0.5) & (positions <= length - 0.5)]
    weights, slopes = _samples(positions, length)
    return weights / max(len(positions), 1), slopes * trans_std * float(extent) / max(len(positions), 1)


RULES = {
    "ps_roi_pool": _torchvision_pixels,
    "mxnet_rule": _mxnet_pixels,
    "ps_roi_align": _aligned,
    "deform_ps_roi_pool": _deformed,
}
