"""Where a box's samples lie on the map."""

from typing import NamedTuple

import numpy as np

from regionops.ops.common.cpu.boxes import Real, Rois, image_of
from regionops.ops.common.cpu.rotated import cos_sin
from regionops.ops.common.pooling import FARTHEST
from regionops.ops.common.rotated import AngleUnit, angle_unit
from regionops.ops.roi_align_rotated.shapes import REGION_MARGIN, Options
from regionops.runtime.cpu.arithmetic import as_type_of, at_least, clip
from regionops.runtime.cpu.jit import helper, inlined, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.simd import address, advance

_FIELDS = 10  # of a box in the table: those of `Roi` up to its two axes
_FEW_SAMPLES = 4  # in a bin along one axis. Visiting all of them costs less than finding a window


class BoxAxis(NamedTuple):
    """One of a box's own axes, from its centre."""

    start: Real
    bin_size: Real
    samples: Real  # in a bin


class Roi(NamedTuple):
    x: Real
    y: Real
    cos: Real
    sin: Real
    rows: BoxAxis
    columns: BoxAxis
    support: tuple[int, int, int, int]  # top, left, bottom and right of the pixels that it may read
    map_size: tuple[int, int]
    is_adaptive: bool


class RoiTable(NamedTuple):
    fields: HostArray  # (K, _FIELDS)
    support: HostArray  # `Rois.support`
    map_size: tuple[int, int]
    is_adaptive: bool


class Sample(NamedTuple):
    is_inside: bool
    top: int
    left: int
    bottom: int  # the row of its lower two pixels
    right: int
    down: Real  # the weight of that row
    across: Real


class _Rule(NamedTuple):
    scale: Real
    offset: Real
    smallest_extent: Real
    samples: int
    bins: tuple[int, int]


def place_boxes(options: Options, boxes: HostArray, map_shape: tuple[int, ...]) -> tuple[Rois, RoiTable, float]:
    """The last result is about how many pixels the bins of one channel read."""
    real, rois = boxes.dtype.type, Rois.empty(len(boxes))
    table = RoiTable(
        np.zeros((len(boxes), _FIELDS), real), rois.support, (map_shape[2], map_shape[3]), not options.samples
    )
    scale, offset, smallest = real(options.spatial_scale), real(options.offset), real(options.smallest_extent)
    rule = _Rule(scale, offset, smallest, options.samples, (options.pooled_height, options.pooled_width))
    unit = angle_unit(options.degrees, options.clockwise)
    return rois, table, _fill_table(boxes, rule, unit, map_shape[0], rois.images, table)


@kernel
def _fill_table(
    boxes: HostArray, rule: _Rule, unit: AngleUnit, batch: int, images: HostArray, table: RoiTable
) -> float:
    """One call does all of the `(K, 6)` boxes. One that is not valid keeps its zeros, and so has no samples."""
    reads = 0.0
    for box in range(len(boxes)):
        images[box] = image_of(boxes, box, batch)
        if images[box] < 0:
            continue
        x, y = _scaled(boxes[box, 1], rule) - rule.offset, _scaled(boxes[box, 2], rule) - rule.offset
        columns, rows = _divide(boxes[box, 3], rule, rule.bins[1]), _divide(boxes[box, 4], rule, rule.bins[0])
        cos, sin = cos_sin(np.float64(boxes[box, 5]), unit)
        reach_x, reach_y = (
            abs(columns.start * cos) + abs(rows.start * sin),
            abs(columns.start * sin) + abs(rows.start * cos),
        )
        top, bottom = _support(y, reach_y, table.map_size[0])
        left, right = _support(x, reach_x, table.map_size[1])
        if top < bottom and left < right:
            at, support = advance(address(table.fields), box * _FIELDS), advance(address(table.support), 4 * box)
            at[0], at[1], at[2], at[3] = x, y, cos, sin
            (at[4], at[5], at[6]), (at[7], at[8], at[9]) = rows, columns
            support[0], support[1], support[2], support[3] = top, bottom, left, right
            samples = np.float64(rows.samples) * columns.samples * rule.bins[0] * rule.bins[1]
            reads += 4 * (samples if rule.samples else min(samples, 4.0 * (bottom - top) * (right - left)))
    return reads


@inlined
def _scaled(length: Real, rule: _Rule) -> Real:
    return clip(length * rule.scale, -FARTHEST, FARTHEST)


@helper
def _divide(side: Real, rule: _Rule, bins: int) -> BoxAxis:
    extent = at_least(_scaled(side, rule), rule.smallest_extent)
    size = extent / as_type_of(bins, side)
    samples = as_type_of(rule.samples, side) if rule.samples else at_least(np.ceil(size), 0)
    return BoxAxis(np.float32(-0.5) * extent, size, samples)


@helper
def _support(centre: float, reach: float, length: int) -> tuple[int, int]:
    reach += (abs(centre) + reach) * 2.0**-20  # for the rounding of the samples' positions
    if centre + reach < -1 or centre - reach > length:
        return 0, 0
    return int(clip(centre - reach, 0, length - 1)), int(clip(centre + reach + 1, 0, length - 1)) + 1


@inlined
def roi_at(table: RoiTable, box: int) -> Roi:
    at, support = advance(address(table.fields), box * _FIELDS), advance(address(table.support), 4 * box)
    pixels = support[0], support[2], support[1], support[3]
    rows, columns = BoxAxis(at[4], at[5], at[6]), BoxAxis(at[7], at[8], at[9])
    return Roi(at[0], at[1], at[2], at[3], rows, columns, pixels, table.map_size, table.is_adaptive)


@inlined
def inv_count(roi: Roi) -> Real:
    return np.float32(1) / at_least(roi.rows.samples, 1) / at_least(roi.columns.samples, 1)


@inlined
def position(axis: BoxAxis, bin: int, sample: int) -> Real:
    bin_start = axis.start + np.float32(bin) * axis.bin_size
    return bin_start + (as_type_of(sample, axis.start) + np.float32(0.5)) * axis.bin_size / axis.samples


@inlined
def window_rows(roi: Roi, bin_row: int) -> tuple[int, int]:
    """The range of a bin's rows of samples that cross the box's support."""
    if not roi.is_adaptive or roi.rows.samples <= _FEW_SAMPLES:
        return 0, int(roi.rows.samples)
    dx, dy, reach_x, reach_y = _region(roi)
    return _window(roi.rows, bin_row, dy * roi.cos - dx * roi.sin, reach_x * abs(roi.sin) + reach_y * abs(roi.cos))


@inlined
def window_columns(roi: Roi, bin_column: int, v: Real) -> tuple[int, int]:
    """The range of a bin's samples in the row at `v` that may lie in the box's support."""
    if not roi.is_adaptive or roi.columns.samples <= _FEW_SAMPLES:
        return 0, int(roi.columns.samples)
    dx, dy, reach_x, reach_y = _region(roi)
    if reach_x * abs(roi.sin) < reach_y * abs(roi.cos):
        return _window(roi.columns, bin_column, (dx + v * roi.sin) / roi.cos, reach_x / abs(roi.cos))
    return _window(roi.columns, bin_column, (dy - v * roi.cos) / roi.sin, reach_y / abs(roi.sin))


@inlined
def _region(roi: Roi) -> tuple[float, float, float, float]:
    """The support's centre from the box's, and its half sides."""
    top, left, bottom, right = roi.support
    dx, dy = 0.5 * (left + right - 1) - roi.x, 0.5 * (top + bottom - 1) - roi.y
    return dx, dy, 0.5 * (right - left - 1) + REGION_MARGIN, 0.5 * (bottom - top - 1) + REGION_MARGIN


@helper
def _window(axis: BoxAxis, bin: int, middle: float, reach: float) -> tuple[int, int]:
    """Samples beyond the 2^62nd of a bin are left out. Each weighs less than 2^-62."""
    per_pixel, samples = np.float64(axis.samples) / axis.bin_size, min(np.float64(axis.samples), 2.0**62)
    first = np.floor((middle - reach - (axis.start + np.float32(bin) * axis.bin_size)) * per_pixel - 0.5)
    count = np.floor(2 * reach * per_pixel) + 2
    start = int(clip(first, 0, samples))
    return start, min(int(clip(first + count, 0, samples)), start + int(count))


@inlined
def locate(roi: Roi, u: Real, v: Real) -> Sample:
    """Its pixels are in the box's support, whatever the rounding."""
    x, y = (u * roi.cos - v * roi.sin) + roi.x, (u * roi.sin + v * roi.cos) + roi.y
    height, width = as_type_of(roi.map_size[0], u), as_type_of(roi.map_size[1], u)
    is_inside = (y >= -1) & (y <= height) & (x >= -1) & (x <= width)
    top, left, bottom, right = roi.support
    y, x = clip(y if is_inside else height, top, bottom - 1), clip(x if is_inside else width, left, right - 1)
    row, column = int(y), int(x)
    down, across = y - as_type_of(row, u), x - as_type_of(column, u)
    return Sample(is_inside, row, column, row + (down > 0), column + (across > 0), down, across)
