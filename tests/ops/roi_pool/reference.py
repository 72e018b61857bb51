"""`roi_pool` as a slow, obvious loop. Geometry is in the boxes' type and sums are in float64."""

import math

import numpy as np

from tests.ops.common.reference import live_boxes


def roi_pool(maps, boxes, gradient, spatial_scale):
    output, indices = roi_pool_with_indices(maps, boxes, gradient.shape[2:], spatial_scale)
    map_gradient = np.zeros(maps.shape)
    for (box, channel, row, column), index in np.ndenumerate(indices):
        if index >= 0:
            y, x = divmod(index, maps.shape[3])
            map_gradient[int(boxes[box, 0]), channel, y, x] += gradient[box, channel, row, column]
    return output, map_gradient, np.zeros(boxes.shape)


def roi_pool_with_indices(maps, boxes, output_size, spatial_scale):
    real = boxes.dtype.type
    output = np.zeros((len(boxes), maps.shape[1], *output_size))
    indices = np.full(output.shape, -1)

    def pixels(low, high, bin, bins, length):
        start, end = (int(math.copysign(math.floor(abs(float(u * real(spatial_scale))) + 0.5), u)) for u in (low, high))
        size = real(max(end - start + 1, 1)) / real(bins)
        first, stop = math.floor(real(bin) * size) + start, math.ceil(real(bin + 1) * size) + start
        return range(max(first, 0), min(stop, length))

    for box, image, (left, top, right, bottom) in live_boxes(boxes, maps, output):
        for row, column in np.ndindex(*output_size):
            rows = pixels(top, bottom, row, output_size[0], maps.shape[2])
            columns = pixels(left, right, column, output_size[1], maps.shape[3])
            candidates = np.array([y * maps.shape[3] + x for y in rows for x in columns])
            if len(candidates):
                values = maps[image].reshape(maps.shape[1], -1)[:, candidates]
                output[box, :, row, column] = values.max(1)
                indices[box, :, row, column] = candidates[values.argmax(1)]
    return output, indices
