"""Rotated RoI align as a plain loop over bins, with the samples' positions in the boxes' type."""

import math

import numpy as np


def _positions(side, bins, sampling_ratio, aligned):
    """`(bins, samples)`, from the box's centre."""
    real = type(side)
    extent = side if aligned else max(side, real(1))
    size = extent / real(bins)
    samples = sampling_ratio if sampling_ratio > 0 else max(math.ceil(size), 0)
    starts = -extent / real(2) + np.arange(bins, dtype=real) * size
    return starts[:, None] + (np.arange(samples, dtype=real) + real(0.5)) * size / real(max(samples, 1))


def _pixels(position, length):
    position = np.clip(position.astype(np.float64), 0, length - 1)
    fraction = position - np.floor(position)
    return (np.floor(position).astype(int), 1 - fraction), (np.ceil(position).astype(int), fraction)


def roi_align_rotated(maps, boxes, gradient, scale=1.0, sampling_ratio=-1, aligned=True, degrees=False, clockwise=True):
    """The output and both gradients, in float64."""
    maps, real, (height, width) = maps.astype(np.float64), boxes.dtype.type, maps.shape[2:]
    output, grad_input = np.zeros(gradient.shape), np.zeros(maps.shape)
    for box, (image, *lengths, angle) in enumerate(boxes):
        if image == -1 or not np.isfinite(boxes[box]).all():
            output[box] = 0 if image == -1 else math.nan
            continue
        centre_x, centre_y, *sides = (length * real(scale) for length in lengths)
        radians = (math.radians(angle) if degrees else float(angle)) * (1 if clockwise else -1)
        cos, sin = (
            real(round(value) if degrees and angle % 90 == 0 else value)
            for value in (math.cos(radians), math.sin(radians))
        )
        columns, rows = (
            _positions(side, bins, sampling_ratio, aligned)
            for side, bins in zip(sides, gradient.shape[:1:-1], strict=True)
        )
        for row, column in np.ndindex(gradient.shape[2:]):
            u, v = np.meshgrid(columns[column], rows[row])
            x = (u * cos - v * sin) + (centre_x - real(0.5 * aligned))
            y = (u * sin + v * cos) + (centre_y - real(0.5 * aligned))
            counts, weights = (y >= -1) & (y <= height) & (x >= -1) & (x <= width), np.zeros((height, width))
            for pixel_rows, row_weights in _pixels(y[counts], height):
                for pixel_columns, column_weights in _pixels(x[counts], width):
                    np.add.at(weights, (pixel_rows, pixel_columns), row_weights * column_weights / max(u.size, 1))
            output[box, :, row, column] = maps[int(image)][:, weights > 0] @ weights[weights > 0]
            grad_input[int(image)] += gradient[box, :, row, column, None, None].astype(np.float64) * weights
    return output, grad_input, np.zeros(boxes.shape)
