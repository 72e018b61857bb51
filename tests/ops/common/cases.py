"""Operators with their options, inputs for them, and the one way results are compared."""

from dataclasses import dataclass, field

import numpy as np
import reference

import regionops

# The largest error, over the largest expected magnitude. For the half types it is half a unit in the last place.
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2**-11 + 1e-5, "bfloat16": 2**-8 + 1e-5}


@dataclass
class Pooling:
    name: str
    operator: str
    options: dict = field(default_factory=dict)

    def __call__(self, maps, boxes, output_size, spatial_scale=1.0, **keywords):
        if self.operator == "roi_align":
            keywords = {"box_grad": True} | keywords
        return getattr(regionops, self.operator)(maps, boxes, output_size, spatial_scale, **self.options, **keywords)

    def expected(self, maps, boxes, gradient, spatial_scale):
        maps, gradient = maps.astype(np.float64), gradient.astype(np.float64)
        return getattr(reference, self.operator)(maps, boxes, gradient, spatial_scale, **self.options)


ALIGN = Pooling("align-2-aligned", "roi_align", {"sampling_ratio": 2, "aligned": True})
ADAPTIVE = Pooling("align-adaptive", "roi_align")
PRECISE = Pooling("precise", "prroi_pool")
MAXIMUM = Pooling("maximum", "roi_pool")
POOLINGS = [ALIGN, ADAPTIVE, PRECISE, MAXIMUM]
OTHER_ALIGNS = [
    Pooling("align-adaptive-aligned", "roi_align", {"aligned": True}),
    Pooling("align-1", "roi_align", {"sampling_ratio": 1}),
    Pooling("align-3-aligned", "roi_align", {"sampling_ratio": 3, "aligned": True}),
    Pooling("align-9-aligned", "roi_align", {"sampling_ratio": 9, "aligned": True}),
]


def multiscale_roi_align(input, boxes, output_size, spatial_scale=1.0, **keywords):
    """Of one level, and with `roi_align`'s adaptive sampling."""
    return regionops.multiscale_roi_align([input], boxes, output_size, [spatial_scale], -1, **keywords)


def deform_ps_roi_pool(input, boxes, output_size, spatial_scale=1.0, **keywords):
    return regionops.deform_ps_roi_pool(input, boxes, None, output_size, spatial_scale, **keywords)


# Every pooling operator, called as `roi_pool` is.
OPERATORS = [
    regionops.roi_align,
    regionops.roi_pool,
    regionops.prroi_pool,
    multiscale_roi_align,
    regionops.ps_roi_pool,
    regionops.ps_roi_align,
    deform_ps_roi_pool,
]


def random_boxes(random, count, map_shape, spatial_scale, dtype=np.float32):
    """From under a cell to larger than the map, and often hanging off it."""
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


def problem(seed, map_shape, output_size, spatial_scale, dtype="float32", count=4, awkward=False):
    """Maps, boxes and an upstream gradient."""
    random = np.random.default_rng(seed)
    box_type = np.float64 if dtype == "float64" else np.float32
    boxes = random_boxes(random, count, map_shape, spatial_scale, box_type)
    if awkward:
        boxes = np.vstack([boxes, awkward_boxes(map_shape, spatial_scale, box_type)])
    gradient = random.normal(size=(len(boxes), map_shape[1], *output_size))
    return random.normal(size=map_shape).astype(dtype), boxes, gradient.astype(dtype)


def assert_close(results, expected):
    """`results` may stop short, for engines that have no gradients."""
    parts = "output", "map gradient", "box gradient", "offset gradient"
    for part, got, wanted in zip(parts, results, expected, strict=False):
        assert got.shape == wanted.shape, part
        wanted = np.asarray(wanted, np.float64)
        tolerance = TOLERANCES[got.dtype.name] * abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(got.astype(np.float64), wanted, rtol=0, atol=tolerance, err_msg=part)
