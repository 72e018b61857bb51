"""What the pooling families' cases share: an operator with its options, and inputs for it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

import regionops
from tests.support.boxes import awkward_boxes, random_boxes
from tests.support.case import Limit, bound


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


def maps_and_rois(make):
    return {"maps": make.maps(), "rois": make.rois()}


def pooling_limits(pooling):
    """For an operator that is called as `roi_pool` is."""
    return [
        Limit(bound(pooling, (1, 4097)), [(1, 1, 8, 8), (1, 5)], "output_size must be between 1 and 4096"),
        Limit(bound(pooling, 1), [(1, 1, 2**20 + 1, 2**10), (1, 5)], "at most 1048576 rows"),
        Limit(bound(pooling, 1), [(1, 1, 2**10, 2**20 + 1), (1, 5)], "at most 1048576 columns"),
        Limit(bound(pooling, 1), [(1, 1, 2**16, 2**15), (1, 5)], "at most 2147483647 pixels"),
        Limit(bound(pooling, 1), [(2**24 + 1, 1, 8, 8), (1, 5)], "at most 16777216 images"),
        Limit(bound(pooling, 1), [(1, 2**31, 1, 1), (1, 5)], "at most 2147483647 channels"),
        Limit(bound(pooling, 4096), [(1, 1, 8, 8), (128, 5)], "at most 2147483647 bins"),
    ]


def sampling_limit(pooling):
    return Limit(bound(pooling, 1, sampling_ratio=1025), [(1, 1, 8, 8), (1, 5)], "sampling_ratio must be at most 1024")


def huge_result(pooling):
    return lambda ones: pooling(ones(1, 4096, 8, 8), 0 * ones(2**16, 5), 2)


def huge_scratch(pooling):
    boxes = [[0.0, 0, 0, 2**15, 2**15], [1, 0, 0, 2**15, 2**15]]
    return lambda ones: pooling(ones(2, 32, 2**15, 2**15), torch.tensor(boxes), 2)


def large_maps():
    """For a `LongCall`, with the boxes of `whole_maps`."""
    return torch.ones(1).expand(1, 8, 1000, 1000).requires_grad_()


def whole_maps(count):
    return torch.tensor([0.0, 0, 0, 999, 999]).repeat(count, 1)
