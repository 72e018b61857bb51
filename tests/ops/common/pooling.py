"""What the pooling families' cases share: an operator with its options, and inputs for it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

import regionops
from tests.support.boxes import awkward_boxes, random_boxes


@dataclass
class Pooling:
    name: str
    operator: str
    reference: Callable
    options: dict = field(default_factory=dict)

    def __call__(self, maps, boxes, output_size, spatial_scale=1.0, **keywords):
        if self.operator == "roi_align":
            keywords = {"box_grad": True} | keywords
        return getattr(regionops, self.operator)(maps, boxes, output_size, spatial_scale, **self.options, **keywords)

    def expected(self, maps, boxes, gradient, spatial_scale):
        maps, gradient = maps.astype(np.float64), gradient.astype(np.float64)
        return self.reference(maps, boxes, gradient, spatial_scale, **self.options)


def problem(seed, map_shape, output_size, spatial_scale, dtype="float32", count=4, awkward=False):
    """Maps, boxes and an upstream gradient."""
    random = np.random.default_rng(seed)
    box_type = np.float64 if dtype == "float64" else np.float32
    boxes = random_boxes(random, count, map_shape, spatial_scale, box_type)
    if awkward:
        boxes = np.vstack([boxes, awkward_boxes(map_shape, spatial_scale, box_type)])
    gradient = random.normal(size=(len(boxes), map_shape[1], *output_size))
    return random.normal(size=map_shape).astype(dtype), boxes, gradient.astype(dtype)


def maps_and_boxes(seed, images=2, sides=(9, 11), count=30, scale=0.3):
    """With reversed, empty and huge boxes, a padding row, and rows that are not finite."""
    maps, boxes, _ = problem(seed, (images, 6, *sides), (1, 1), scale, count=count, awkward=True)
    boxes[0, 0], boxes[1, 2], boxes[2, 3] = -1, np.nan, np.inf
    return maps, boxes
