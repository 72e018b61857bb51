"""A small pyramid, its reference, and a way to run `multiscale_roi_align` on any engine."""

import math

import numpy as np

from regionops import multiscale_roi_align
from tests.ops.roi_align import reference
from tests.support.boxes import random_boxes

SCALES = 1 / 2, 1 / 4, 1 / 8
SIDES = (13, 18), (7, 9), (4, 5)
# The levels part at sides of 6 and 12.
CANONICAL = {"canonical_scale": 12, "canonical_level": 3}


def problem(seed, dtype="float32", channels=3, count=9):
    random = np.random.default_rng(seed)
    maps = [random.normal(size=(2, channels, *sides)).astype(dtype) for sides in SIDES]
    boxes = random_boxes(random, count, maps[0].shape, SCALES[0], np.float64 if dtype == "float64" else np.float32)
    # One box for each level, two of them exactly on a boundary.
    boxes[:3, 1:] = (1, 2, 6.9, 8), (1, 2, 10, 6), (3, 4, 15, 16)
    return maps, boxes, random.normal(size=(count, channels, 2, 3)).astype(dtype)


def level_of(box):
    area = float(box[3] - box[1]) * float(box[4] - box[2])
    return min(max(math.floor(3 + math.log2(math.sqrt(area) / 12) + 1e-6), 1), 3) - 1 if area > 0 else 0


def expected(maps, boxes, gradient, **options):
    """The result, and each level's gradient."""
    pooled, gradients = np.empty(gradient.shape), []
    for level, (own, scale) in enumerate(zip(maps, SCALES, strict=True)):
        rows = np.array([level_of(box) == level for box in boxes], bool)
        arrays = own.astype(np.float64), boxes[rows], gradient[rows].astype(np.float64)
        pooled[rows], to_map, _ = reference.roi_align(*arrays, scale, **options)
        gradients.append(to_map)
    return [pooled, *gradients]


def run(engine, maps, boxes, gradient, **options):
    """The result, and each level's gradient if the engine has any."""

    def function(finest, boxes, *coarser):
        keywords = CANONICAL | options
        return (multiscale_roi_align([finest, *coarser], boxes, (2, 3), SCALES, backend=engine.backend, **keywords),)

    results = engine.run(function, maps[0], boxes, gradient, *maps[1:])
    assert not np.any(results[2:3]), "boxes are constants"
    return [*results[:2], *results[3:]]
