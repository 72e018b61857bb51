"""Where to file a kept box, and where to look for those that could suppress another.

An IoU above `t` means, on each axis, that the boxes' extents are within a factor `t` of each other, and that their
centres are less than `(1 - t) / (2 + 2t)` times the sum of those extents apart. So each axis has *levels*, each for
extents four times the last one's, and each level has *cells* in proportion. A *slot* names a level and a cell, and a
class and two slots are hashed to a bucket. The bounds are widened beyond all rounding, and whatever else shares a
bucket only costs time.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from regionops.runtime.cpu.arithmetic import to_bits
from regionops.runtime.cpu.jit import inlined
from regionops.runtime.cpu.simd import Pointer

MOST_SLOTS = 64
"""On one axis. A box that reaches more is tested against all kept ones."""

_LOWEST_OCTAVE = -40  # below it, areas may underflow
_LEVELS = 50
_LEVEL_STARTS = 2.0**_LOWEST_OCTAVE * 4.0 ** np.arange(_LEVELS + 1)
_LEVEL_INVERSES = 1 / _LEVEL_STARTS
_MARGIN = 2.0**-10
_FARTHEST = 2.0**36  # in extents from the origin; beyond it, rounding moves a centre by more than the margin


class Grid(NamedTuple):
    narrowest: float
    """The least extent that the bounds hold for. Infinite if there is no grid."""
    least_ratio: float
    most_ratio: float
    reach: float
    cells_per_extent: float
    """For the least extent of a level."""
    bucket_bits: int


class Span(NamedTuple):
    """A box on one axis."""

    centre: float
    extent: float


NO_GRID = Grid(math.inf, 0.0, 0.0, 0.0, 0.0, 0)


def make_grid(threshold: float, offset: int, buckets: int) -> Grid:
    if threshold < 0:
        return NO_GRID
    ratio = min(threshold, 1.0) * (1 - _MARGIN)
    reach = (1 - ratio) / (2 + 2 * ratio) + _MARGIN
    # Adding the offset to a difference near -1 leaves few digits.
    narrowest = _MARGIN if offset else 2.0**_LOWEST_OCTAVE
    return Grid(
        narrowest, ratio, 1 / max(ratio, 2.0**-200), reach, 1 / max(CELL * reach, 0.25), max(buckets.bit_length(), 1)
    )


CELL = 24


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
def own_slot(grid: Grid, span: Span) -> int:
    level = level_of(span.extent)
    return _slot(level, math.floor(span.centre * _density(grid, level)))


@inlined
def list_slots(grid: Grid, span: Span, levels_in_use: int, slots: Pointer) -> int:
    """Write the slots that a suppressor could have, and return how many they are, or -1 if too many."""
    count = 0
    widest = span.extent * grid.most_ratio
    for level in range(max(level_of(span.extent * grid.least_ratio), 0), min(level_of(widest) + 1, _LEVELS)):
        if levels_in_use >> level & 1:
            density = _density(grid, level)
            reach = grid.reach * (span.extent + min(widest, _LEVEL_STARTS[np.uint64(level + 1)]))
            if count + 2 * reach * density + 3 > MOST_SLOTS:
                return -1
            first, last = math.floor((span.centre - reach) * density), math.floor((span.centre + reach) * density)
            for cell in range(first, last + 1):
                slots[count] = _slot(level, cell)
                count += 1
    return count


@inlined
def bucket_of(grid: Grid, label: int, across: int, down: int) -> int:
    """Multiplicative hashing, with odd constants of no other significance."""
    mixed = np.uint64(label * 0x2545F4914F6CDD1D + across * 0x61C8864680B583EB + down * 0x3C79AC492BA7B653)
    mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0x61C8864680B583EB)
    return int(np.int64(mixed >> np.uint64(64 - grid.bucket_bits)))


@inlined
def _density(grid: Grid, level: int) -> float:
    density: float = grid.cells_per_extent * _LEVEL_INVERSES[np.uint64(level)]
    return density


@inlined
def _slot(level: int, cell: int) -> int:
    return cell * 64 + level
