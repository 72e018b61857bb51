"""Where a box's samples lie on the map. A first kernel puts each box's geometry in a table, for all that follow."""

from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.common.cuda.boxes import BROKEN, FARTHEST, INFINITY, PADDING, Boxes, as_boxes
from regionops.ops.common.cuda.rotated import as_angle_unit, cos_sin
from regionops.ops.common.rotated import AngleUnit
from regionops.ops.roi_align_rotated import shapes
from regionops.ops.roi_align_rotated.shapes import Options
from regionops.runtime.cuda.language import clip, divide, jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Constant, Recipe, Scalar
from regionops.runtime.spec import ceil_divide

_FIELDS = tl.constexpr(9)  # the image, the centre, the cosine and the sine, and each axis's start and bin size
_MARGIN = tl.constexpr(shapes.REGION_MARGIN)
_BLOCK = 128


class RoiTable(NamedTuple):
    fields_ptr: Any  # (K, _FIELDS)
    num_boxes: Any
    bin_rows: Any
    bin_columns: Any
    samples: Any  # for each bin and axis, or 0 if their number depends on the box


class BinAxis(NamedTuple):
    """A bin along one of its box's own axes, from the box's centre."""

    start: Any
    size: Any
    samples: Any


class Bin(NamedTuple):
    image: Any  # or `PADDING` or `BROKEN`
    x: Any
    y: Any
    cos: Any
    sin: Any
    rows: Any
    columns: Any


class Window(NamedTuple):
    """The samples along one axis that may fall in a region: `count` of them, from `start + slope * v` on."""

    start: Any
    slope: Any
    count: Any


def place_boxes(recipe: Recipe, options: Options, boxes: Buffer, images: int) -> RoiTable:
    constants = map(Constant, (options.pooled_height, options.pooled_width, options.samples))
    table = RoiTable(recipe.allocate((boxes.shape[0], _FIELDS.value), boxes.dtype), boxes.shape[0], *constants)
    offset, smallest = Scalar(options.offset, boxes.dtype), Scalar(options.smallest_extent, boxes.dtype)
    unit = as_angle_unit(options.degrees, options.clockwise)
    launch = recipe.launch(roi_align_rotated_table_kernel, ceil_divide(boxes.shape[0], _BLOCK))
    launch(as_boxes(boxes, options.spatial_scale), images, offset, smallest, unit, table, BLOCK=_BLOCK)
    return table


@jit
def roi_align_rotated_table_kernel(
    boxes: Boxes,  # (K, 6)
    images: tl.tensor,
    offset: tl.tensor,
    smallest_extent: tl.tensor,
    unit: AngleUnit,
    table: RoiTable,
    BLOCK: tl.constexpr,
) -> None:
    """One program takes `BLOCK` boxes."""
    pdl_wait()
    box = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    exists, row_ptrs = box < boxes.num_boxes, boxes.data + box * boxes.box_stride
    index = tl.load(row_ptrs, exists, 0)
    valid = (index >= 0) & (index < images) & (index == tl.floor(index))
    for column in tl.static_range(1, 6):
        valid &= tl.abs(tl.load(row_ptrs + column * boxes.column_stride, exists, 0)) < INFINITY
    lengths: tl.tuple = ()
    for column in tl.static_range(1, 5):
        length = tl.load(row_ptrs + column * boxes.column_stride, exists & valid, 0)
        lengths += (clip(length * boxes.scale, -FARTHEST, FARTHEST),)
    x, y, width, height = lengths
    width, height = tl.maximum(width, smallest_extent), tl.maximum(height, smallest_extent)
    cos, sin = cos_sin(tl.load(row_ptrs + 5 * boxes.column_stride, exists & valid, 0).to(tl.float64), unit)

    image = tl.where(valid, index, tl.where(index == PADDING, PADDING, BROKEN))
    bin_height, bin_width = divide(height, table.bin_rows), divide(width, table.bin_columns)
    fields = image, x - offset, y - offset, cos, sin, -0.5 * height, -0.5 * width, bin_height, bin_width
    for field in tl.static_range(_FIELDS):
        tl.store(table.fields_ptr + box * _FIELDS + field, fields[field], exists)


@jit
def load_bin(table: RoiTable, box: tl.tensor, bin: tl.tensor) -> Bin:
    at = table.fields_ptr + box.to(tl.int64) * _FIELDS
    rows = _axis(table, tl.load(at + 5), tl.load(at + 7), bin // table.bin_columns)
    columns = _axis(table, tl.load(at + 6), tl.load(at + 8), bin % table.bin_columns)
    image = tl.load(at).to(tl.int32)
    return Bin(image, tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4), rows, columns)


@jit
def _axis(table: RoiTable, start: tl.tensor, size: tl.tensor, bin: tl.tensor) -> BinAxis:
    samples = tl.full(size.shape, table.samples, size.dtype) if table.samples else tl.maximum(tl.ceil(size), 0)
    return BinAxis(start + bin * size, size, samples)


@jit
def inv_count(bin: Bin) -> tl.tensor:
    return 1 / tl.maximum(bin.rows.samples, 1) / tl.maximum(bin.columns.samples, 1)


@jit
def find_windows(table: RoiTable, bin: Bin, region: tl.tuple) -> tl.tuple:
    """For the rows and for the columns. The region is the `(top, left, height, width)` of some pixels."""
    top, left, height, width = region
    dx, dy = left + 0.5 * (width - 1) - bin.x, top + 0.5 * (height - 1) - bin.y
    reach_x, reach_y = 0.5 * (width - 1) + _MARGIN, 0.5 * (height - 1) + _MARGIN
    reach = reach_x * tl.abs(bin.sin) + reach_y * tl.abs(bin.cos)
    rows = Window(dy * bin.cos - dx * bin.sin - reach, 0, _count(table, bin.rows, reach))
    by_x = reach_x * tl.abs(bin.sin) < reach_y * tl.abs(bin.cos)
    inverse = 1 / tl.where(by_x, bin.cos, bin.sin)
    reach, slope = tl.where(by_x, reach_x, reach_y) * tl.abs(inverse), tl.where(by_x, bin.sin, -bin.cos) * inverse
    return rows, Window(tl.where(by_x, dx, dy) * inverse - reach, slope, _count(table, bin.columns, reach))


@jit
def _count(table: RoiTable, axis: BinAxis, reach: tl.tensor) -> tl.tensor:
    if table.samples:
        count = tl.full(axis.samples.shape, table.samples, tl.int32)
    else:
        in_reach = tl.floor(2 * reach * tl.where(axis.samples > 1, divide(axis.samples, axis.size), 1)) + 2
        count = tl.minimum(axis.samples, in_reach).to(tl.int32)
    return count


@jit
def position(table: RoiTable, axis: BinAxis, window: Window, v: tl.tensor, step: tl.tensor) -> tl.tensor:
    """Of a window's sample. For the columns, `v` is the position of the row."""
    sample = tl.cast(step, axis.size.dtype)
    if table.samples == 0:
        first = tl.floor((window.start + window.slope * v - axis.start) * (axis.samples / axis.size) - 0.5)
        sample += tl.minimum(tl.where(first > 0, first, 0), axis.samples - window.count)
    distance = (sample + 0.5) * axis.size
    # Dividing by a power of two is exact either way, and multiplying is much cheaper.
    if table.samples > 0 and table.samples & (table.samples - 1) == 0:
        distance *= 1 / table.samples
    else:
        distance = divide(distance, axis.samples)
    return axis.start + distance


@jit
def locate(bin: Bin, u: tl.tensor, v: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tuple:
    """A sample's `y` and `x`, moved onto the map, and whether it counts."""
    x, y = (u * bin.cos - v * bin.sin) + bin.x, (u * bin.sin + v * bin.cos) + bin.y
    is_inside = (y >= -1) & (y <= height) & (x >= -1) & (x <= width)
    return tl.where(is_inside, clip(y, 0, height - 1), 0), tl.where(is_inside, clip(x, 0, width - 1), 0), is_inside
