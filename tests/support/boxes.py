"""Boxes to pool."""

import numpy as np


def random_boxes(random, count, map_shape, spatial_scale, dtype=np.float32):
    """From under a pixel to larger than the map, and often hanging off it."""
    images, _, height, width = map_shape
    centre = random.uniform(-0.1, 1.1, (count, 2)) * (width, height)
    size = np.exp(random.uniform(np.log(0.3), np.log(1.3 * max(height, width)), (count, 2)))
    corners = np.hstack([centre - size / 2, centre + size / 2]) / spatial_scale
    return np.hstack([random.integers(images, size=(count, 1)), corners]).astype(dtype)


def awkward_boxes(map_shape, spatial_scale, dtype=np.float32):
    images, _, height, width = map_shape
    corners = [
        (0, 0, width, height),  # the whole map
        (1, 2, 4, 5),  # whole coordinates
        (-0.5, 0.5, 2.5, 3.5),  # halves, which round away from zero
        (2.3, 1.7, 2.3, 1.7),  # a point
        (1.2, 3.1, 5.6, 3.1),  # a line
        (6.4, 5.3, 1.1, 0.2),  # reversed
        (5.2, 1.3, 2.1, 4.4),  # reversed on one axis
        (-9, -8, -3, -2),  # outside
        (width - 1.5, height - 1.5, width + 4, height + 3),  # over the far corner
        (-3 * width, -2 * height, 4.2 * width, 3.1 * height),  # far larger than the map
    ]
    return np.hstack([np.arange(len(corners))[:, None] % images, np.array(corners) / spatial_scale]).astype(dtype)
