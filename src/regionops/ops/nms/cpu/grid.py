"""A hashed spatial grid, which narrows down the boxes that a kept box could suppress.

If one box is to suppress another, then on each axis their extents are within some factor of each other, and their
centres within some part of those extents: see `search_limits.py`. So each axis has *levels*, each for extents 16 times
the last one's, and a level is divided into *cells* in proportion to its extents. One level is centred on the typical
extent, and usually holds most boxes. A label, two levels and a vertical cell make a *row*. It is hashed to a bucket,
and its cells take consecutive buckets from there on.

The limits are widened beyond all rounding, and a hash collision only costs time.
"""

from typing import Any, NamedTuple

import numpy as np

from regionops.ops.nms.search_limits import MARGIN, MAX_DISTANCE, MAX_EXTENT, MIN_EXTENT, SearchLimits
from regionops.runtime.cpu.arithmetic import at_least, at_most, from_bits, to_bits
from regionops.runtime.cpu.jit import inlined

# A level leaves out a float64's mantissa and the two lowest bits of its exponent. With three, 12,000 clustered boxes
# took a tenth less time, but boxes of widely different sizes two to four times as long.
_LEVEL_SHIFT = 54
_HALF_LEVEL = 1 << (_LEVEL_SHIFT - 1)
_ROUNDING_BIAS = 1.5 * 2.0**52  # adding it rounds a float64 to an integer, which its lowest bits then hold

# A cell's size, in search radii of its level's middle box. Narrow cells are free, since neighbours are read as one.
# With twice this width or two thirds of this height, 1,000 to 100,000 clustered boxes took the same time within 6%.
_CELL_WIDTH = 2
_CELL_HEIGHT = 12
# Below this threshold the typical level is the finest, or a typical box would search all cells of the finer ones.
# For the sake of one tiny box among 60,000, that took 50 times as long at 0.01.
_LOW_THRESHOLD = 0.25
_MAX_CELLS = 2**12  # in a search radius; with more, a box could lie too many cells from the origin for the bias

ExtentRange = tuple[float, float]  # the least and the greatest
SizeRange = tuple[ExtentRange, ExtentRange]  # of widths, and of heights


class BoxSide(NamedTuple):
    """A box on one axis."""

    centre: float
    extent: float


class HashAxis(NamedTuple):
    level_bias: int  # added to an extent's bits, it makes the leading ones the extent's level
    cells_per_extent: float  # for a level's middle box
    min_level: int  # it takes all smaller boxes too


class HashGrid(NamedTuple):
    min_extent: float  # the least that the limits hold for; infinite if there is no grid
    min_ratio: float
    max_ratio: float
    own_radius: float
    other_radius: float
    x: HashAxis
    y: HashAxis
    bucket_bits: int


@inlined
def make_grid(
    limits: SearchLimits, offset: Any, typical_width: float, typical_height: float, bucket_bits: int
) -> HashGrid:
    """With no `bucket_bits` or no limits, no box fits."""
    ratio = at_least(at_most(limits.min_ratio, 1), 0) * (1 - MARGIN)
    own_radius, other_radius = limits.own_radius + 2 * MARGIN, limits.other_radius + 2 * MARGIN
    radius = 0.5 * (own_radius + other_radius)
    # Adding the offset to a difference near -1 leaves few digits.
    min_extent = np.inf if limits.min_ratio < 0 or bucket_bits == 0 else MARGIN if offset else MIN_EXTENT
    x = _make_axis(typical_width, ratio, radius, _CELL_WIDTH)
    y = _make_axis(typical_height, ratio, radius, _CELL_HEIGHT)
    return HashGrid(min_extent, ratio, 1 / at_least(ratio, 2.0**-200), own_radius, other_radius, x, y, bucket_bits)


@inlined
def _make_axis(typical: float, ratio: float, radius: float, cell_size: float) -> HashAxis:
    level_bias = (_HALF_LEVEL - to_bits(typical)) & (2 * _HALF_LEVEL - 1)
    min_level = (to_bits(typical) + level_bias) >> _LEVEL_SHIFT if ratio < _LOW_THRESHOLD else 0
    return HashAxis(level_bias, 1 / (at_least(radius, 0.02) * cell_size), min_level)


@inlined
def side_of(start: Any, end: Any, offset: Any) -> BoxSide:
    return BoxSide(0.5 * (np.float64(start) + np.float64(end)), np.float64(end - start + offset))


@inlined
def fits(grid: HashGrid, side: BoxSide) -> Any:
    has_usual_extent = (side.extent >= grid.min_extent) & (side.extent < MAX_EXTENT)
    return has_usual_extent & (abs(side.centre) < MAX_DISTANCE * side.extent)


@inlined
def bucket_of(grid: HashGrid, label: int, x: BoxSide, y: BoxSide) -> int:
    """It has no branch and no 64-bit product, so that loops which call it vectorise."""
    x_level, y_level = _level_of(grid.x, x.extent), _level_of(grid.y, y.extent)
    column = _cell_of(x.centre, _cells_per_unit(grid.x, x_level))
    row = _cell_of(y.centre, _cells_per_unit(grid.y, y_level))
    return (hash_row(grid, label, x_level, y_level, row) + column) & ((1 << grid.bucket_bits) - 1)


@inlined
def extents_near(grid: HashGrid, side: BoxSide, present: ExtentRange) -> ExtentRange:
    """The extents that a box could suppress, among those that are `present` in the grid."""
    return at_least(side.extent * grid.min_ratio, present[0]), at_most(side.extent * grid.max_ratio, present[1])


@inlined
def level_range(axis: HashAxis, extents: ExtentRange) -> tuple[int, int]:
    return _level_of(axis, extents[0]), _level_of(axis, extents[1]) + 1


@inlined
def cells_near(grid: HashGrid, axis: HashAxis, side: BoxSide, level: int, max_extent: float) -> tuple[int, int]:
    """The first cell to search, and how many. If those are too many, it says far more than there are buckets."""
    cells_per_unit = _cells_per_unit(axis, level)
    level_end = from_bits(((level + 1) << _LEVEL_SHIFT) - axis.level_bias)
    radius = grid.own_radius * side.extent + grid.other_radius * at_most(max_extent, level_end)
    if radius * cells_per_unit > _MAX_CELLS:
        return 0, 2**30
    first = _cell_of(side.centre - radius, cells_per_unit)
    return first, _cell_of(side.centre + radius, cells_per_unit) - first + 1


@inlined
def hash_row(grid: HashGrid, label: int, x_level: int, y_level: int, row: int) -> int:
    """The bucket of the row's cell 0. The hash is multiplicative, with odd constants of no other significance."""
    levels = x_level * 512 + y_level
    mixed = np.uint32(np.uint32(label ^ (label >> 32)) * 0x2545F491 + np.uint32(row) * 0x3C79AC49 + levels * 0x1B873593)
    mixed = np.uint32(np.uint32(mixed ^ (mixed >> 15)) * 0x61C88647)
    return int(np.int64(mixed) >> (32 - grid.bucket_bits))


@inlined
def _level_of(axis: HashAxis, extent: float) -> int:
    level: int = max((to_bits(extent) + axis.level_bias) >> _LEVEL_SHIFT, axis.min_level)
    return level


@inlined
def _cells_per_unit(axis: HashAxis, level: int) -> float:
    """Negating a float's bits about those of 1 gives its reciprocal, to within an eighth."""
    middle_extent_bits = (level << _LEVEL_SHIFT) + _HALF_LEVEL - axis.level_bias
    cells: float = axis.cells_per_extent * from_bits(2 * to_bits(1.0) - middle_extent_bits)
    return cells


@inlined
def _cell_of(position: float, cells_per_unit: float) -> int:
    cell: int = to_bits(position * cells_per_unit + _ROUNDING_BIAS)
    return cell
