"""The position-sensitive operators with their options, and their entries in the tests of every operator."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch

import regionops
from regionops.compat import mxnet
from regionops.frameworks.settings import resolve_backend
from regionops.ops.common.pooling import map_and_boxes
from regionops.ops.ps_roi_pool.op import MXNET_PS_ROI_POOL
from regionops.ops.ps_roi_pool.shapes import Inputs, MXNetOptions
from tests.ops.common.pooling import (
    huge_result,
    huge_scratch,
    large_maps,
    maps_and_rois,
    pooling_limits,
    problem,
    sampling_limit,
    whole_maps,
)
from tests.ops.ps_roi_pool.reference import position_sensitive
from tests.support.case import Case, Limit, LongCall, Module, WrongSizes, bound


def mxnet_rule(maps, boxes, size, scale, group_size, layout="NCHW", backend=None):
    """What `PSROIPooling` runs, with the keywords that the stand-in lacks."""
    framework, boxes = map_and_boxes("PSROIPooling", maps, boxes)
    options = MXNetOptions(*size, scale, layout, group_size)
    return framework.apply(MXNET_PS_ROI_POOL, options, resolve_backend("PSROIPooling", backend), Inputs(maps, boxes))[0]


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


def _grouped(make, multiple=6):
    """The channels are rounded up to a multiple of the groups and classes."""
    return {"maps": make.maps(math.ceil(make.channels / multiple) * multiple), "rois": make.rois()}


def _shifted(maps, rois, shifts, layout):
    options = {"group_size": (2, 3), "sample_per_part": 2}
    return regionops.deform_ps_roi_pool(maps, rois, shifts, (2, 3), 0.5, **options, layout=layout)


def _unshifted(maps, rois, *arguments, **keywords):
    return regionops.deform_ps_roi_pool(maps, rois, None, *arguments, **keywords)


PS_ROI_POOL = Case(
    "ps_roi_pool",
    lambda maps, rois, layout: regionops.ps_roi_pool(maps, rois, (2, 3), 0.5, layout=layout),
    _grouped,
    maps=("maps",),
    variables=("maps",),
)
PS_ROI_ALIGN = Case(
    "ps_roi_align",
    lambda maps, rois, layout: regionops.ps_roi_align(maps, rois, (2, 3), 0.5, layout=layout),
    _grouped,
    maps=("maps",),
    variables=("maps",),
)
DEFORM_PS_ROI_POOL = Case(
    "deform_ps_roi_pool",
    _shifted,
    lambda make: _grouped(make, 12) | {"shifts": make.offsets(make.images * make.count, 4, 2, 3)},
    maps=("maps", "shifts"),
    variables=("maps", "shifts"),
)
CASES = [
    PS_ROI_POOL,
    PS_ROI_ALIGN,
    DEFORM_PS_ROI_POOL,
    Case(
        "deform_ps_roi_pool-rigid",
        lambda maps, rois: _unshifted(maps, rois, 2, sample_per_part=1),
        maps_and_rois,
        variables=("maps",),
    ),
    Case(
        "PSROIPooling",
        lambda maps, rois: mxnet.PSROIPooling(maps, rois, 0.5, maps.shape[1] // 4, 2),
        lambda make: _grouped(make, 4),
        variables=("maps",),
    ),
]

_SIZE, _SCALE = np.array([2, 3]), np.float32(0.5)
MODULES = [
    Module("PSRoIPool", lambda: regionops.torch.PSRoIPool(_SIZE, _SCALE), PS_ROI_POOL),
    Module("PSRoIAlign", lambda: regionops.torch.PSRoIAlign(_SIZE, _SCALE), PS_ROI_ALIGN),
    Module(
        "DeformPSRoIPool",
        lambda: regionops.torch.DeformPSRoIPool(_SIZE, _SCALE, group_size=(2, 3), sample_per_part=np.int64(2)),
        DEFORM_PS_ROI_POOL,
    ),
]

_POOLINGS = regionops.ps_roi_pool, regionops.ps_roi_align, _unshifted
_SMALL, _CLASSES = [(1, 1, 8, 8), (1, 5)], [(1, 128, 8, 8), (1, 5)]
LIMITS = [
    *(limit for pooling in _POOLINGS for limit in pooling_limits(pooling)),
    sampling_limit(regionops.ps_roi_align),
    Limit(bound(_unshifted, 1, group_size=4097), _SMALL, "group_size must be between 1 and 4096"),
    Limit(bound(_unshifted, 1, part_size=4097), _SMALL, "part_size must be between 1 and 4096"),
    Limit(bound(_unshifted, 1, sample_per_part=1025), _SMALL, "sample_per_part must be between 1 and 1024"),
    Limit(
        bound(regionops.deform_ps_roi_pool, 4096, part_size=1),
        [*_CLASSES, (1, 256, 1, 1)],
        "2147483647 bins in all boxes and classes",
    ),
    Limit(
        bound(regionops.deform_ps_roi_pool, 1, part_size=4096), [*_CLASSES, (1, 256, 4096, 4096)], "2147483647 parts"
    ),
]

HUGE_RESULTS = [*map(huge_result, _POOLINGS)]
HUGE_SCRATCH = [*map(huge_scratch, _POOLINGS)]


def _many_shifted_boxes():
    shifts = torch.zeros(200_000, 2, 2, 2, requires_grad=True)
    return regionops.deform_ps_roi_pool(large_maps(), whole_maps(200_000), shifts, 2, group_size=2, sample_per_part=200)


LONG_CALLS = [
    LongCall(
        ("_load_boxes",), lambda: regionops.ps_roi_align(large_maps(), whole_maps(500_000), 2, sampling_ratio=1024)
    ),
    LongCall(
        ("ps_roi_pool_forward_packed", "ps_roi_pool_grad_input_packed", "ps_roi_pool_grad_offset"), _many_shifted_boxes
    ),
]


WRONG_SIZES = [
    WrongSizes(
        "deform_ps_roi_pool",
        lambda maps, boxes, offset: regionops.deform_ps_roi_pool(maps, boxes, offset, 2, group_size=2),
        [(2, 8, 5, 6), (3, 5), (3, 4, 2, 2)],
        [
            ({0: (2, 9, 5, 6)}, "input must have shape (N, C, H, W) with C a multiple of 4"),
            ({2: (1, 4, 2, 2)}, "offset must have shape (None, 2 * classes"),
            ({2: (3, 3, 2, 2)}, "offset must have shape (None, 2 * classes"),
            ({2: (3, 6, 2, 2)}, "offset must have two channels for each class"),
            ({2: (3, 4, 1, 2)}, "offset must have shape (K, 2 * classes, 2, 2) for part_size (2, 2)"),
        ],
    ),
    WrongSizes(
        "PSROIPooling",
        lambda maps, boxes: mxnet.PSROIPooling(maps, boxes, 1.0, 2, 2),
        [(2, 8, 5, 6), (3, 5)],
        [({0: (2, 4, 5, 6)}, "data must have shape (N, 8, H, W) for this output_dim")],
    ),
]


def _deformable_in_a_model(model):
    shape = (model.size, model.size, 2) if model.layout == "NHWC" else (2, model.size, model.size)
    offset = model.rand(model.count, *shape).requires_grad_()
    return regionops.deform_ps_roi_pool(model.maps(), model.rois, offset, model.size, 0.5, layout=model.layout)


MODEL_CALLS = [
    ("ps_roi_pool", lambda model: model.pool(regionops.ps_roi_pool, 21 * model.size**2)),
    ("ps_roi_align", lambda model: model.pool(regionops.ps_roi_align, 21 * model.size**2)),
    ("deform_ps_roi_pool", _deformable_in_a_model),
]
