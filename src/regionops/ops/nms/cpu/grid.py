"""Where to file a box, and where to look for those that it could suppress.

An IoU above `t` means, on each axis, that the boxes' extents are within a factor `t` of each other, and that their
centres are less than `(1 - t) / (2 + 2t)` times the sum of those extents apart. So each axis has *levels*, each for
extents four times the last one's, and each level has *cells* in proportion. A class, two levels and a cell on the
vertical axis make a *row*. It is hashed to a bucket, and its cells take the buckets from there on.

The bounds are widened beyond all rounding, and whatever else shares a bucket only costs time.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from regionops.runtime.cpu.arithmetic import to_bits
from regionops.runtime.cpu.jit import inlined

_LOWEST_OCTAVE = -40  # below it, areas may underflow
_LEVELS = 50
_LEVEL_STARTS = 2.0**_LOWEST_OCTAVE * 4.0 ** np.arange(_LEVELS + 1)
_LEVEL_INVERSES = 1 / _LEVEL_STARTS
_MARGIN = 2.0**-10
_FARTHEST = 2.0**36  # in extents from the origin; beyond it, rounding moves a centre by more than the margin

# A cell's size over the reach of its level's smallest box. Narrow cells are free, since neighbours are read as one.
# From half to twice these, and with levels of one octave, 12,000 to 400,000 clustered boxes took no less time.
_CELL_WIDTH = 4
_CELL_HEIGHT = 22


class Grid(NamedTuple):
    narrowest: float
    """The least extent that the bounds hold for. Infinite if there is no grid."""
    least_ratio: float
    most_ratio: float
    reach: float
    density: float
    """One over the reach, within bounds."""
    bucket_bits: int


class Span(NamedTuple):
    """A box on one axis."""

    centre: float
    extent: float


NO_GRID = Grid(math.inf, 0.0, 0.0, 0.0, 0.0, 0)


def make_grid(threshold: float, offset: int, boxes: int) -> Grid:
    if threshold < 0:
        return NO_GRID
    ratio = min(threshold, 1.0) * (1 - _MARGIN)
    reach = (1 - ratio) / (2 + 2 * ratio) + _MARGIN
    # Adding the offset to a difference near -1 leaves few digits.
    narrowest = _MARGIN if offset else 2.0**_LOWEST_OCTAVE
    return Grid(narrowest, ratio, 1 / max(ratio, 2.0**-200), reach, 1 / max(reach, 0.02), (boxes | 1).bit_length())


@inlined
def span_of(start: Any, end: Any, offset: Any) -> Span:
    return Span(0.5 * (np.float64(start) + np.float64(end)), np.float64(end - start + offset))


@inlined
def fits(grid: Grid, span: Span) -> bool:
    in_range = (span.extent >= grid.narrowest) & (span.extent < _LEVEL_STARTS[_LEVELS])
    return bool(in_range & (abs(span.centre) < _FARTHEST * span.extent))


@inlined
def level_of(extent: float) -> int:
    """Out of range for an extent that does not fit."""
    octave: int = (to_bits(extent) >> 52) - 1023
    return (octave - _LOWEST_OCTAVE) >> 1


@inlined
def own_bucket(grid: Grid, label: int, across: Span, down: Span) -> int:
    level_across, level_down = level_of(across.extent), level_of(down.extent)
    column = math.floor(across.centre * _density(grid, level_across, False))
    row = math.floor(down.centre * _density(grid, level_down, True))
    return (row_start(grid, label, level_across, level_down, row) + column) & ((1 << grid.bucket_bits) - 1)


@inlined
def levels_near(grid: Grid, span: Span) -> int:
    """A bit for each."""
    lowest = max(level_of(span.extent * grid.least_ratio), 0)
    return (2 << min(level_of(span.extent * grid.most_ratio), _LEVELS - 1)) - (1 << lowest)


@inlined
def cells_near(grid: Grid, span: Span, level: int, is_down: bool) -> tuple[int, int]:
    """The first, and how many. If those are far more than there are buckets, neither is exact."""
    density = _density(grid, level, is_down)
    reach = grid.reach * (span.extent + min(span.extent * grid.most_ratio, _LEVEL_STARTS[np.uint64(level + 1)]))
    if reach * density > 2**30:
        return 0, 2**30
    first = math.floor((span.centre - reach) * density)
    return first, math.floor((span.centre + reach) * density) - first + 1


@inlined
def row_start(grid: Grid, label: int, level_across: int, level_down: int, row: int) -> int:
    """Multiplicative hashing, with odd constants of no other significance."""
    mixed = np.uint64(label * 0x2545F4914F6CDD1D + ((row * 64 + level_down) * 64 + level_across) * 0x3C79AC492BA7B653)
    mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0x61C8864680B583EB)
    return int(np.int64(mixed >> np.uint64(64 - grid.bucket_bits)))


@inlined
def _density(grid: Grid, level: int, is_down: bool) -> float:
    inverse: float = _LEVEL_INVERSES[np.uint64(level)]
    return grid.density * (1 / _CELL_HEIGHT if is_down else 1 / _CELL_WIDTH) * inverse
