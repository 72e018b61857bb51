"""Where to file a box, and where to look for those that it could suppress.

An IoU above `t` means, on each axis, that the boxes' extents are within a factor `t` of each other, and that their
centres are less than `(1 - t) / (2 + 2t)` times the sum of those extents apart. So each axis has *levels*, each for
extents 16 times the last one's, and each level has *cells* in proportion. One level is centred on the typical extent,
and usually holds most boxes. A class, two levels and a cell on the vertical axis make a *row*. It is hashed to a
bucket, and its cells take the buckets from there on.

The bounds are widened beyond all rounding, and whatever else shares a bucket only costs time.
"""

from typing import Any, NamedTuple

import numpy as np

from regionops.runtime.cpu.arithmetic import at_least, at_most, from_bits, to_bits
from regionops.runtime.cpu.jit import inlined

_NARROWEST, _WIDEST = 2.0**-40, 2.0**60  # beyond them, areas may underflow or overflow
_MARGIN = 2.0**-10
_FARTHEST = 2.0**36  # in extents from the origin; beyond it, rounding moves a centre by more than the margin

# A float64's mantissa, and the two lowest bits of its exponent. With three, 12,000 clustered boxes took a tenth less
# time, but boxes of widely different sizes two to four times as long.
_LEVEL_BITS = 54
_HALF_A_LEVEL = 1 << _LEVEL_BITS - 1
_ROUNDER = 1.5 * 2.0**52  # the bits of a sum with it count whole numbers

# A cell's size over the reach of its level's middle box. Narrow cells are free, since neighbours are read as one.
# With twice this width or two thirds of this height, 1,000 to 100,000 clustered boxes took the same time within 6%.
_CELL_WIDTH = 2
_CELL_HEIGHT = 12
# Below this threshold a typical box could suppress boxes of finer levels, and would search all their cells. For the
# sake of one tiny box among 60,000, that took 50 times as long at 0.01. So the typical level is the finest then.
_FAR_REACHING = 0.25
_MOST_CELLS = 2**12  # in reach. With more, a box could lie too many cells from the origin for `_ROUNDER`.


Extents = tuple[float, float]
"""The least and the greatest on one axis."""


class Span(NamedTuple):
    """A box on one axis."""

    centre: float
    extent: float


class Axis(NamedTuple):
    shift: int
    """Added to an extent's bits, it makes the first of them the extent's level."""
    fineness: float
    """The cells in the extent of a level's middle box."""
    lowest_level: int
    """It takes all narrower boxes too."""


class Grid(NamedTuple):
    narrowest: float
    """The least extent that the bounds hold for. Infinite if there is no grid."""
    least_ratio: float
    most_ratio: float
    reach: float
    across: Axis
    down: Axis
    bucket_bits: int


@inlined
def make_grid(threshold: Any, offset: Any, typical_width: float, typical_height: float, bucket_bits: int) -> Grid:
    """With no `bucket_bits` or a negative threshold, no box fits."""
    ratio = at_least(at_most(np.float64(threshold), 1), 0) * (1 - _MARGIN)
    reach = (1 - ratio) / (2 + 2 * ratio) + _MARGIN
    # Adding the offset to a difference near -1 leaves few digits.
    narrowest = np.inf if threshold < 0 or bucket_bits == 0 else _MARGIN if offset else _NARROWEST
    across, down = _axis(typical_width, ratio, reach, _CELL_WIDTH), _axis(typical_height, ratio, reach, _CELL_HEIGHT)
    return Grid(narrowest, ratio, 1 / at_least(ratio, 2.0**-200), reach, across, down, bucket_bits)


@inlined
def _axis(typical: float, ratio: float, reach: float, cell_size: float) -> Axis:
    shift = (_HALF_A_LEVEL - to_bits(typical)) & (2 * _HALF_A_LEVEL - 1)
    lowest_level = to_bits(typical) + shift >> _LEVEL_BITS if ratio < _FAR_REACHING else 0
    return Axis(shift, 1 / (at_least(reach, 0.02) * cell_size), lowest_level)


@inlined
def span_of(start: Any, end: Any, offset: Any) -> Span:
    return Span(0.5 * (np.float64(start) + np.float64(end)), np.float64(end - start + offset))


@inlined
def fits(grid: Grid, span: Span) -> Any:
    return (span.extent >= grid.narrowest) & (span.extent < _WIDEST) & (abs(span.centre) < _FARTHEST * span.extent)


@inlined
def own_bucket(grid: Grid, label: int, across: Span, down: Span) -> int:
    """It has no branch and no 64-bit product, so that loops which call it become vectors."""
    level_across, level_down = _level_of(grid.across, across.extent), _level_of(grid.down, down.extent)
    column = _cell_of(across.centre, _density(grid.across, level_across))
    row = _cell_of(down.centre, _density(grid.down, level_down))
    return (row_start(grid, label, level_across, level_down, row) + column) & ((1 << grid.bucket_bits) - 1)


@inlined
def extents_near(grid: Grid, span: Span, filed: Extents) -> Extents:
    """Those that a box could suppress, of those that are filed."""
    return at_least(span.extent * grid.least_ratio, filed[0]), at_most(span.extent * grid.most_ratio, filed[1])


@inlined
def levels_of(axis: Axis, extents: Extents) -> tuple[int, int]:
    """The first, and the one after the last."""
    return _level_of(axis, extents[0]), _level_of(axis, extents[1]) + 1


@inlined
def cells_near(grid: Grid, axis: Axis, span: Span, level: int, greatest: float) -> tuple[int, int]:
    """The first, and how many. If those are too many, it says far more than there are buckets."""
    density, level_end = _density(axis, level), from_bits((level + 1 << _LEVEL_BITS) - axis.shift)
    reach = grid.reach * (span.extent + at_most(greatest, level_end))
    if reach * density > _MOST_CELLS:
        return 0, 2**30
    first = _cell_of(span.centre - reach, density)
    return first, _cell_of(span.centre + reach, density) - first + 1


@inlined
def row_start(grid: Grid, label: int, level_across: int, level_down: int, row: int) -> int:
    """Multiplicative hashing, with odd constants of no other significance."""
    levels = level_across * 512 + level_down
    mixed = np.uint32(np.uint32(label ^ label >> 32) * 0x2545F491 + np.uint32(row) * 0x3C79AC49 + levels * 0x1B873593)
    mixed = np.uint32(np.uint32(mixed ^ mixed >> 15) * 0x61C88647)
    return int(np.int64(mixed) >> 32 - grid.bucket_bits)


@inlined
def _level_of(axis: Axis, extent: float) -> int:
    level: int = max(to_bits(extent) + axis.shift >> _LEVEL_BITS, axis.lowest_level)
    return level


@inlined
def _density(axis: Axis, level: int) -> float:
    """Cells to the unit. Negating a float's bits about those of 1 gives its inverse, to within an eighth."""
    middle = (level << _LEVEL_BITS) + _HALF_A_LEVEL - axis.shift
    density: float = axis.fineness * from_bits(2 * to_bits(1.0) - middle)
    return density


@inlined
def _cell_of(position: float, density: float) -> int:
    cell: int = to_bits(position * density + _ROUNDER)
    return cell
