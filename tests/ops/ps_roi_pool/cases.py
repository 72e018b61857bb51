"""The position-sensitive operators with their options, and their entries in the tests of every operator."""

import math
from dataclasses import dataclass, field

import numpy as np

import regionops
from regionops.frameworks.settings import resolve_backend
from regionops.ops.ps_pool.operators import MXNET_PS_ROI_POOL
from regionops.ops.ps_pool.options import MXNetOptions
from regionops.ops.regions.arguments import map_and_boxes
from tests.ops.common.pooling import problem
from tests.ops.ps_roi_pool.reference import position_sensitive


def mxnet_rule(maps, boxes, size, scale, group_size, layout="NCHW", backend=None):
    """What `PSROIPooling` runs, with the keywords that the stand-in lacks."""
    framework, boxes = map_and_boxes("PSROIPooling", maps, boxes)
    options = MXNetOptions(*size, scale, layout, group_size)
    return framework.apply(MXNET_PS_ROI_POOL, options, resolve_backend("PSROIPooling", backend), maps, boxes)[0]


@dataclass
class PositionSensitive:
    """An operator with its options."""

    name: str
    function: object
    size: tuple
    options: dict = field(default_factory=dict)
    channels: int = 3
    """In each class."""
    classes: int = 0
    """Of the offsets, if there are any."""

    def __call__(self, maps, boxes, *offset, scale=0.5, **keywords):
        if self.function is regionops.deform_ps_roi_pool:
            offset = offset or (None,)
        return self.function(maps, boxes, *offset, self.size, scale, **self.options, **keywords)

    @property
    def groups(self):
        default = 1 if self.function is regionops.deform_ps_roi_pool else self.size
        return tuple(np.broadcast_to(self.options.get("group_size", default), 2).tolist())

    def problem(self, seed, images=2, sides=(7, 9), scale=0.5, dtype="float32", count=4, awkward=False):
        """The operator's arrays, and an upstream gradient."""
        outputs = self.channels * max(self.classes, 1)
        shape = images, outputs * math.prod(self.groups), *sides
        maps, boxes, gradient = problem(seed, shape, self.size, scale, dtype, count, awkward)
        arrays = [maps, boxes]
        if self.classes:
            shape = len(boxes), 2 * self.classes, *self.options.get("part_size", self.size)
            arrays.append(np.random.default_rng(seed).normal(size=shape).astype(boxes.dtype))
        return arrays, gradient[:, :outputs].copy()

    def run(self, engine, arrays, gradient, **keywords):
        return engine(self, *arrays[:2], others=arrays[2:], gradient=gradient, **keywords)

    def expected(self, arrays, gradient, scale=0.5):
        return position_sensitive(self, arrays, gradient, scale)


POOL = PositionSensitive("pool", regionops.ps_roi_pool, (2, 3))
MXNET = PositionSensitive("mxnet", mxnet_rule, (3, 5), {"group_size": 2})
ADAPTIVE = PositionSensitive("align-adaptive", regionops.ps_roi_align, (2, 3))
FIXED = PositionSensitive("align-3", regionops.ps_roi_align, (2, 3), {"sampling_ratio": 3})
DEFORM = PositionSensitive(
    "deform",
    regionops.deform_ps_roi_pool,
    (3, 4),
    {"group_size": (2, 1), "part_size": (2, 3), "sample_per_part": 2, "trans_std": 0.2},
    classes=2,
)
WIDE = PositionSensitive("deform-wide", regionops.deform_ps_roi_pool, (3, 2), channels=72, classes=1)
