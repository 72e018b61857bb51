"""Which tile of `grad_value` a program owns. The kernels work that out, since the host may not know the levels' shapes.

A coarse level has as many samples as a fine one, but few tiles. So each of its tiles is split among several programs
(split-K), whose partial sums are added afterwards. The splits depend on shapes alone, so the result is deterministic.
"""

from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.ms_deform_attn.cuda.samples import Samples, level_sizes
from regionops.ops.ms_deform_attn.cuda.tile_masks import TILE_HEIGHT, TILE_WIDTH
from regionops.runtime.cuda.language import jit
from regionops.runtime.spec import ceil_divide

TILE_PIXELS = tl.constexpr(TILE_HEIGHT.value * TILE_WIDTH.value)
# A tile is split only so far that each program keeps this many samples, on average.
_SAMPLES_PER_SPLIT = tl.constexpr(1024)


class Level(NamedTuple):
    height: Any
    width: Any
    first_pixel: Any
    points: Any
    first_point: Any


class Tile(NamedTuple):
    """One split of a tile."""

    level: Any
    top: Any
    left: Any
    split: Any
    num_splits: Any
    partial: Any  # its place among its head's partial sums, if there are several splits


def max_partials(samples: Samples) -> int:
    """The most partial sums that a head can have. It is never 0, so that a small call compiles every kernel too."""
    return max(int(samples.queries * samples.total_points.value // _SAMPLES_PER_SPLIT.value), 1)


def estimate_splits(samples: Samples) -> int:
    """About how many splits a head has. The edges of the usual pyramids add less than a quarter to its tiles."""
    tiles = ceil_divide(5 * samples.pixels, 4 * TILE_PIXELS.value) + len(samples.points)
    return tiles + max_partials(samples) * 3 // 4


@jit
def find_tile(samples: Samples, index: tl.tensor, ONLY_PARTIALS: tl.constexpr) -> tl.tuple:
    """The split with this index among all those of a head, and how many there are. The levels must be valid.

    The coarse levels come first, since their splits take longest. `ONLY_PARTIALS` leaves out tiles that are not split.
    """
    zero = tl.zeros((), tl.int32)
    first_pixel, first_point, total, partials = zero + samples.pixels, zero + samples.total_points, zero, zero
    found = Level(zero, zero + 1, zero, zero, zero), zero, zero + 1, zero
    for number in tl.static_range(len(samples.points) - 1, -1, -1):
        height, width, points = level_sizes(samples, number)
        first_pixel -= height * width
        first_point -= points
        tiles = tl.cdiv(height, TILE_HEIGHT) * tl.cdiv(width, TILE_WIDTH)
        splits = tl.maximum(samples.queries * points // _SAMPLES_PER_SPLIT // tiles, 1)
        if index >= total:
            found = Level(height, width, first_pixel, points, first_point), index - total, splits, partials
        partials += tl.where(splits > 1, tiles * splits, 0)
        total = partials if ONLY_PARTIALS else total + tiles * splits

    level, within, num_splits, first_partial = found
    tile, tile_columns = within // num_splits, tl.cdiv(level.width, TILE_WIDTH)
    top, left = tile // tile_columns * TILE_HEIGHT, tile % tile_columns * TILE_WIDTH
    return Tile(level, top, left, within % num_splits, num_splits, first_partial + within), total
