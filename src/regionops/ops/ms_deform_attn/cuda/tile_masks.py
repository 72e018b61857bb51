"""Finding the samples that touch a tile of a level, so that `grad_value` is gathered instead of scattered.

Every row of tiles and every column of tiles has a bitmask, with a bit for each sample of the level, set if the sample
touches it. A tile's samples are the AND of its row's mask and its column's, which takes no sort and has a fixed order.

The host may not know a level's shape, so there are always 32 masks on each axis, and tile `i` has mask `i % 32`. On a
level of more than 256 pixels a side, a tile thus also finds samples of a few others, and gives them no weight.

A word holds one point of 32 adjacent queries. A level's words run over the points first and then over the queries.
"""

from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.ms_deform_attn.cuda.samples import Samples, count_levels, has_nan_location, level_sizes, locate
from regionops.runtime.cuda.language import jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Recipe, Constant, Scalar
from regionops.runtime.spec import ceil_divide

WORD = tl.constexpr(32)
TUNE = dict(warps=1, tile=(4, 8))


class TileMasks(NamedTuple):
    words_ptr: Any  # (planes, 2, 32, words): the masks of the rows, then of the columns; level after level in each
    query_blocks: Any  # of 32 queries
    tile_height: Any
    tile_width: Any


def build_tile_masks(recipe: Recipe, samples: Samples, planes: int) -> TileMasks:
    query_blocks = ceil_divide(samples.queries, 4 * WORD.value) * 4
    words = recipe.allocate((planes, 2, WORD.value, query_blocks * samples.total_points.value), "int32")
    masks = TileMasks(words, Scalar(query_blocks, "int32", 4), *map(Constant, TUNE["tile"]))
    recipe.launch(ms_deform_attn_tile_masks_kernel, planes * query_blocks, TUNE["warps"])(samples, masks)
    return masks


@jit
def ms_deform_attn_tile_masks_kernel(samples: Samples, masks: TileMasks) -> None:
    """One program locates all samples of 32 queries in one plane, and writes their words of every mask."""
    pdl_wait()
    program = tl.program_id(0)
    plane = program // samples.heads // masks.query_blocks * samples.heads + program % samples.heads
    block = program // samples.heads % masks.query_blocks
    query = block * WORD + tl.arange(0, WORD)
    counts = ((query < samples.queries) & ~has_nan_location(samples, plane, query))[:, None]
    mask = tl.arange(0, WORD)[:, None]

    first_point = 0
    for level in range(count_levels(samples)):
        height, width, points = level_sizes(samples, level)
        for first in range(0, points, samples.block_points):
            point = first + tl.arange(0, samples.block_points)[None, :]
            exists = counts & (point < points)
            y, x, is_inside = locate(samples, plane, query[:, None], first_point + point, exists, height, width)
            rows = _transpose_bits(tl.where(is_inside, _touched_tiles(y, height, masks.tile_height), 0))
            columns = _transpose_bits(tl.where(is_inside, _touched_tiles(x, width, masks.tile_width), 0))
            word = first_point * masks.query_blocks + block * points + point
            has_row, has_column = mask * masks.tile_height < height, mask * masks.tile_width < width
            tl.store(mask_ptr(samples, masks, plane, 0, mask) + word, rows, has_row & (point < points))
            tl.store(mask_ptr(samples, masks, plane, 1, mask) + word, columns, has_column & (point < points))
        first_point += points


@jit
def mask_ptr(samples: Samples, masks: TileMasks, plane: tl.tensor, AXIS: tl.constexpr, tile: tl.tensor) -> tl.tensor:
    """The start of the mask of a row of tiles, on axis 0, or of a column of tiles, on axis 1."""
    mask = (2 * plane.to(tl.int64) + AXIS) * WORD + tile % WORD
    return masks.words_ptr + mask * (masks.query_blocks * samples.total_points)


@jit
def _touched_tiles(coordinate: tl.tensor, length: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """For each sample, a word with the bits of the one or two masks on this axis that it belongs in."""
    before = tl.maximum(tl.floor(coordinate).to(tl.int32), 0).to(tl.uint32)
    after = tl.minimum(tl.maximum(tl.ceil(coordinate).to(tl.int32), 0), length - 1).to(tl.uint32)
    one = tl.full((), 1, tl.uint32)
    return one << (before // TILE % WORD) | one << (after // TILE % WORD)


@jit
def _transpose_bits(words: tl.tensor) -> tl.tensor:
    """Each column of `(32, n)` words is a 32 × 32 matrix of bits. Transpose it by swapping ever smaller blocks."""
    row = tl.broadcast_to(tl.arange(0, WORD)[:, None], words.shape)
    for level in tl.static_range(5):
        size = 16 >> level
        low_bits = tl.full((), 0xFFFFFFFF // ((1 << (16 >> level)) + 1), tl.uint32)  # 0x0000FFFF, 0x00FF00FF, ...
        other = tl.gather(words, row ^ size, 0)
        upper = (words & low_bits) | ((other & low_bits) << (16 >> level))
        lower = (words & (low_bits << (16 >> level))) | ((other >> (16 >> level)) & low_bits)
        words = tl.where(row & size == 0, upper, lower)
    return words
