"""The position-sensitive operators with their options, and a slow, obvious loop that computes each.

In the loop, geometry is in the boxes' type and sums are in float64.
"""

import math
from dataclasses import dataclass, field

import numpy as np
from cases import problem

import regionops
from regionops.frameworks.settings import resolve_backend
from regionops.ops.ps_pool.operators import MXNET_PS_ROI_POOL
from regionops.ops.ps_pool.options import MXNetOptions
from regionops.ops.regions.arguments import map_and_boxes


def mxnet_rule(maps, boxes, size, scale, group_size, layout="NCHW", backend=None):
    """What `PSROIPooling` runs, with the keywords that the stand-in lacks."""
    framework, boxes = map_and_boxes("PSROIPooling", maps, boxes)
    options = MXNetOptions(*size, scale, layout, group_size)
    return framework.apply(MXNET_PS_ROI_POOL, options, resolve_backend("PSROIPooling", backend), maps, boxes)[0]


@dataclass
class Case:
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
        """The output, and the gradients for the maps, the boxes and any offsets."""
        maps, boxes, gradient = arrays[0].astype(np.float64), arrays[1], gradient.astype(np.float64)
        real, classes = boxes.dtype.type, max(self.classes, 1)
        offset = arrays[2].astype(real) if self.classes else np.zeros((len(boxes), 2, 1, 1), real)
        output, map_gradient, offset_gradient = np.zeros(gradient.shape), np.zeros(maps.shape), np.zeros(offset.shape)
        rule = RULES[self.function.__name__]
        for box, class_, *bin in np.ndindex(len(boxes), classes, *self.size):
            image, left, top, right, bottom = boxes[box]
            channels = np.arange(gradient.shape[1]).reshape(classes, -1)[class_]
            part = [math.floor(real(bin[i]) / real(self.size[i]) * real(offset.shape[2 + i])) for i in (0, 1)]
            shift_x, shift_y = offset[box, 2 * class_ : 2 * class_ + 2, *part]
            if image == -1:
                continue
            if image not in range(len(maps)) or not np.isfinite(boxes[box]).all() or np.isnan([shift_x, shift_y]).any():
                output[box, channels, *bin] = np.nan
                continue
            with np.errstate(over="ignore"):
                rows, by_y = rule(top, bottom, real(scale), bin[0], self.size[0], maps.shape[2], shift_y, self.options)
                columns, by_x = rule(
                    left, right, real(scale), bin[1], self.size[1], maps.shape[3], shift_x, self.options
                )
            group_row, group_column = (bin[i] * self.groups[i] // self.size[i] for i in (0, 1))
            planes = int(image), (channels * self.groups[0] + group_row) * self.groups[1] + group_column
            upstream = gradient[box, channels, *bin]
            output[box, channels, *bin] = rows @ maps[planes] @ columns
            map_gradient[planes] += upstream[:, None, None] * np.outer(rows, columns)
            offset_gradient[box, 2 * class_, *part] += upstream @ (rows @ maps[planes] @ by_x)
            offset_gradient[box, 2 * class_ + 1, *part] += upstream @ (by_y @ maps[planes] @ columns)
        return output, map_gradient, np.zeros(boxes.shape), offset_gradient


def _round(value):
    return type(value)(math.copysign(math.floor(abs(float(value)) + 0.5), value))


def _cells(first, stop, limit, length):
    inside = np.array([first <= cell < min(stop, limit) for cell in range(length)])
    return inside / max(inside.sum(), 1), np.zeros(length)


def _samples(positions, length):
    """The sums of the samples' weights and of their slopes."""
    weights, slopes = np.zeros(length), np.zeros(length)
    for position in positions:
        position = min(max(float(position), 0), length - 1)
        below, above = math.floor(position), math.ceil(position)
        weights[below] += 1 - (position - below)
        weights[above] += position - below
        slopes[below] -= 1
        slopes[above] += 1
    return weights, slopes


def _torchvision_cells(low, high, scale, bin, bins, length, shift, options):
    real, start = type(low), _round(low * scale)
    size = max(_round(high * scale) - start, real(1)) / real(bins)
    return _cells(np.floor(real(bin) * size) + start, np.ceil(real(bin + 1) * size) + start, length - 1, length)


def _mxnet_cells(low, high, scale, bin, bins, length, shift, options):
    real, start = type(low), _round(low) * scale
    size = max((_round(high) + real(1)) * scale - start, real(0.1)) / real(bins)
    return _cells(np.floor(real(bin) * size + start), np.ceil(real(bin + 1) * size + start), length, length)


def _aligned(low, high, scale, bin, bins, length, shift, options):
    real = type(low)
    start = low * scale - real(0.5)
    size = (high * scale - real(0.5) - start) / real(bins)
    count = options.get("sampling_ratio", math.ceil(size))
    positions = start + real(bin) * size + (np.arange(count, dtype=real) + real(0.5)) * size / real(count)
    weights, _ = _samples(positions[(positions >= -1) & (positions <= length)], length)
    return weights / max(count, 1), np.zeros(length)


def _deformed(low, high, scale, bin, bins, length, shift, options):
    real, count, trans_std = type(low), options.get("sample_per_part", 4), options.get("trans_std", 0.1)
    start = _round(low) * scale - real(0.5)
    extent = max((_round(high) + real(1)) * scale - real(0.5) - start, real(0.1))
    size = extent / real(bins)
    corner = real(bin) * size + start + shift * real(trans_std) * extent
    positions = corner + np.arange(count, dtype=real) * (size / real(count))
    positions = positions[(positions >= -0.5) & (positions <= length - 0.5)]
    weights, slopes = _samples(positions, length)
    return weights / max(len(positions), 1), slopes * trans_std * float(extent) / max(len(positions), 1)


RULES = {
    "ps_roi_pool": _torchvision_cells,
    "mxnet_rule": _mxnet_cells,
    "ps_roi_align": _aligned,
    "deform_ps_roi_pool": _deformed,
}

POOL = Case("pool", regionops.ps_roi_pool, (2, 3))
MXNET = Case("mxnet", mxnet_rule, (3, 5), {"group_size": 2})
ADAPTIVE = Case("align-adaptive", regionops.ps_roi_align, (2, 3))
FIXED = Case("align-3", regionops.ps_roi_align, (2, 3), {"sampling_ratio": 3})
DEFORM = Case(
    "deform",
    regionops.deform_ps_roi_pool,
    (3, 4),
    {"group_size": (2, 1), "part_size": (2, 3), "sample_per_part": 2, "trans_std": 0.2},
    classes=2,
)
WIDE = Case("deform-wide", regionops.deform_ps_roi_pool, (3, 2), channels=72, classes=1)
