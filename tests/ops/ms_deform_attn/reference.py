"""Deformable attention, one sample at a time. Coordinates are rounded as the kernels' are, and sums are float64."""

import itertools
import math
from fractions import Fraction

import numpy as np


def ms_deform_attn(value, shapes, locations, weights, gradient, points=None, mode="bilinear", like_grid_sample=False):
    """The result, then the gradients of value, locations and weights."""
    geometry = np.float64 if value.dtype == np.float64 else np.float32
    (images, _, heads, channels), queries = value.shape, locations.shape[1]
    points = points or [locations.shape[4]] * len(shapes)
    level_of = [level for level, count in enumerate(points) for _ in range(count)]
    starts = [0, *itertools.accumulate(height * width for height, width in shapes)]

    value, grad_output = value.astype(np.float64), gradient.astype(np.float64).reshape(images, queries, heads, channels)
    places = locations.astype(geometry).reshape(images, queries, heads, len(level_of), 2)
    factors = weights.astype(np.float64).reshape(places.shape[:4])
    output, to_value, to_places, to_factors = (np.zeros(each.shape) for each in (grad_output, value, places, factors))

    for row in np.ndindex(images, queries, heads):
        if np.isnan(places[row]).any():
            output[row] = np.nan
            continue
        for point, level in enumerate(level_of):
            (height, width), sample = shapes[level], (*row, point)
            columns = _neighbours(places[sample][0], width, mode, like_grid_sample)
            lines = _neighbours(places[sample][1], height, mode, like_grid_sample)
            for (y, y_weight, y_slope), (x, x_weight, x_slope) in itertools.product(lines, columns):
                pixel = row[0], starts[level] + y * width + x, row[2]
                output[row] += factors[sample] * y_weight * x_weight * value[pixel]
                to_value[pixel] += factors[sample] * y_weight * x_weight * grad_output[row]
                dot = grad_output[row] @ value[pixel]
                to_places[sample] += factors[sample] * dot * np.array([y_weight * x_slope, y_slope * x_weight])
                to_factors[sample] += y_weight * x_weight * dot
    return (
        output.reshape(gradient.shape),
        to_value,
        to_places.reshape(locations.shape),
        to_factors.reshape(weights.shape),
    )


def _neighbours(location, side, mode, like_grid_sample):
    """The pixels that a location reads on one axis, each with its weight and that weight's slope."""
    geometry = type(location)
    location = geometry(min(max(location, -9), 9))  # which is off any map
    if mode == "discrete":
        return [(min(max(int(location * geometry(side) + geometry(0.5)), 0), side - 1), 1, 0)]
    if like_grid_sample:
        location = (location + location - geometry(1) + geometry(1)) / geometry(2)
        coordinate = float(geometry(float(Fraction(float(location)) * side - Fraction(1, 2))))
    else:
        coordinate = float(location * geometry(side) - geometry(0.5))
        if coordinate == -1:
            return []
    low = math.floor(coordinate)
    both = (low, 1 - (coordinate - low), -side), (low + 1, coordinate - low, side)
    return [each for each in both if 0 <= each[0] < side]


def module(state, heads, query, reference_points, pyramid, shapes, mask=None):
    """The paper's module in float64. `state` has the entries of a checkpoint."""

    def project(name, array):
        return array.astype(np.float64) @ np.float64(state[f"{name}.weight"]).T + np.float64(state[f"{name}.bias"])

    value = project("value_proj", pyramid)
    if mask is not None:
        value[mask] = 0
    samples = *query.shape[:2], heads, len(shapes), -1
    scores = np.exp(project("attention_weights", query)).reshape(samples)
    weights = scores / scores.sum((3, 4), keepdims=True)
    locations = project("sampling_offsets", query).reshape(*weights.shape, 2)
    reference_points = np.broadcast_to(reference_points, (*query.shape[:2], len(shapes), reference_points.shape[3]))
    for image, number, level in np.ndindex(reference_points.shape[:3]):
        centre, size = np.split(reference_points[image, number, level].astype(np.float64), [2])
        step = size / 2 / weights.shape[4] if size.size else 1 / np.array(shapes[level][::-1])
        locations[image, number, :, level] = centre + locations[image, number, :, level] * step
    value = value.reshape(*value.shape[:2], heads, -1)
    return project("output_proj", ms_deform_attn(value, shapes, locations, weights, np.zeros(query.shape))[0])
