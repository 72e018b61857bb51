"""Finding the samples that touch a tile of a level, so that `grad_value` is gathered instead of scattered.

Every row of tiles and every column of tiles has a bitmask, with a bit for each sample of the level, set if the sample
touches it. A tile's samples are the AND of its row's mask and its column's, which takes no sort and has a fixed order.

The host may not know a level's shape, so there is a fixed number of masks, enough for 256 pixels on each axis. Beyond
that the masks are used again, and a tile also finds the samples of a few others, which it must leave out.

A word holds one point of 32 adjacent queries. A level's words run over its points first, and then over the queries.
"""

from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.ms_deform_attn.cuda.blocks import block_points
from regionops.ops.ms_deform_attn.cuda.samples import Samples, count_levels, has_nan_location, level_sizes, locate
from regionops.runtime.cuda.language import clip, count_bits, find_ranks, find_set_bit, jit, pdl_wait
from regionops.runtime.cuda.recipe import Recipe, Scalar
from regionops.runtime.spec import ceil_divide

# H100, the `encoder` workload in float32: `grad_value` takes 730 µs with these tiles, and 990 with 8 × 8.
TILE_HEIGHT, TILE_WIDTH = tl.constexpr(4), tl.constexpr(8)
WORD = tl.constexpr(32)
WORDS_PER_LOAD = tl.constexpr(4)
_ROW_MASKS, _COLUMN_MASKS = tl.constexpr(64), tl.constexpr(32)


class TileMasks(NamedTuple):
    words_ptr: Any  # (N * M, _ROW_MASKS + _COLUMN_MASKS, words), with level after level in each mask
    query_blocks: Any  # of `WORD` queries, rounded up so that each level's words can be loaded as vectors


def build_tile_masks(recipe: Recipe, samples: Samples, batch_heads: int) -> TileMasks:
    query_blocks = ceil_divide(samples.queries, WORD.value * WORDS_PER_LOAD.value) * WORDS_PER_LOAD.value
    shape = batch_heads, _ROW_MASKS.value + _COLUMN_MASKS.value, query_blocks * samples.total_points.value
    words = recipe.allocate(shape, "int32")
    masks = TileMasks(words, Scalar(query_blocks, "int32", WORDS_PER_LOAD.value))
    launch = recipe.launch(ms_deform_attn_tile_masks_kernel, batch_heads * query_blocks, num_warps=1)
    launch(samples, masks, BLOCK_POINTS=block_points(samples, 4))
    return masks


@jit
def ms_deform_attn_tile_masks_kernel(samples: Samples, masks: TileMasks, BLOCK_POINTS: tl.constexpr) -> None:
    """One program locates all samples of 32 queries in one head, and writes their words of every mask."""
    pdl_wait()
    batch_head, block = tl.program_id(0) // masks.query_blocks, tl.program_id(0) % masks.query_blocks
    query = block * WORD + tl.arange(0, WORD)
    has_gradient = (query < samples.queries) & ~has_nan_location(samples, batch_head, query)

    first_point = 0
    for level in range(count_levels(samples)):
        height, width, points = level_sizes(samples, level)
        for first in range(0, points, BLOCK_POINTS):
            point = first + tl.arange(0, BLOCK_POINTS)[None, :]
            exists = has_gradient[:, None] & (point < points)
            y, x, is_inside = locate(samples, batch_head, query[:, None], first_point + point, exists, height, width)
            word = first_point * masks.query_blocks + block * points + point
            words = word, point < points, is_inside
            _write_words(samples, masks, batch_head, words, y, height, TILE_HEIGHT, 0, _ROW_MASKS)
            _write_words(samples, masks, batch_head, words, x, width, TILE_WIDTH, _ROW_MASKS, _COLUMN_MASKS)
        first_point += points


@jit
def tile_mask_ptrs(
    samples: Samples, masks: TileMasks, batch_head: tl.tensor, top: tl.tensor, left: tl.tensor, first_point: tl.tensor
) -> tl.tuple:
    """Where a level's words start, in the masks of the row and of the column of the tile at `(top, left)`."""
    row_mask, column_mask = top // TILE_HEIGHT % _ROW_MASKS, _ROW_MASKS + left // TILE_WIDTH % _COLUMN_MASKS
    first_word = first_point * masks.query_blocks
    return (
        _mask_ptr(samples, masks, batch_head, row_mask) + first_word,
        _mask_ptr(samples, masks, batch_head, column_mask) + first_word,
    )


@jit
def reuses_masks(height: tl.tensor, width: tl.tensor) -> tl.tensor:
    return (height > _ROW_MASKS * TILE_HEIGHT) | (width > _COLUMN_MASKS * TILE_WIDTH)


@jit
def find_samples(
    words: tl.tensor, running_count: tl.tensor, rank: tl.tensor, first_word: tl.tensor, points: tl.tensor
) -> tl.tuple:
    """The query, and the point on its level, of the `rank`-th set bit among some words of a level's mask.

    `words` is `(threads, WORDS_PER_LOAD)`, and `running_count` the inclusive prefix sum of its rows' set bits. The
    search finds the row, then the word, then the bit. Each step exchanges values only within a warp.
    """
    row, rank = find_ranks(running_count, rank)
    row_words = tl.gather(words, tl.broadcast_to(row[:, None], words.shape), 0)
    counts = count_bits(row_words)
    is_before = tl.cumsum(counts, 1) <= rank[:, None]
    column = tl.sum(is_before.to(tl.int32), 1)
    word = tl.sum(tl.where(tl.arange(0, WORDS_PER_LOAD)[None, :] == column[:, None], row_words, 0), 1)
    bit = find_set_bit(word, rank - tl.sum(tl.where(is_before, counts, 0), 1))

    word_index = first_word + row * WORDS_PER_LOAD + column
    block = (word_index.to(tl.uint32) // tl.cast(points, tl.uint32)).to(tl.int32)
    return block * WORD + bit, word_index - block * points


@jit
def _write_words(
    samples: Samples,
    masks: TileMasks,
    batch_head: tl.tensor,
    words: tl.tuple,
    coordinate: tl.tensor,  # (32 queries, points)
    length: tl.tensor,
    TILE: tl.constexpr,
    FIRST_MASK: tl.constexpr,
    MASKS: tl.constexpr,
) -> None:
    """For one axis. Each sample first gets a word with a bit for each of 32 masks, and those bits are transposed."""
    word, has_word, is_inside = words
    before = clip(tl.floor(coordinate).to(tl.int32), 0, length - 1).to(tl.uint32) // TILE % MASKS
    after = clip(tl.ceil(coordinate).to(tl.int32), 0, length - 1).to(tl.uint32) // TILE % MASKS
    masks_in_use = tl.minimum(tl.cdiv(length, TILE), MASKS)
    for group in range(tl.cdiv(masks_in_use, WORD)):
        bits = (before // WORD == group).to(tl.uint32) << before % WORD
        bits |= (after // WORD == group).to(tl.uint32) << after % WORD
        mask = group * WORD + tl.arange(0, WORD)[:, None]
        word_ptrs = _mask_ptr(samples, masks, batch_head, FIRST_MASK + mask) + word
        tl.store(word_ptrs, _transpose_bits(tl.where(is_inside, bits, 0)), (mask < masks_in_use) & has_word)


@jit
def _transpose_bits(words: tl.tensor) -> tl.tensor:
    """Each column of `(32, n)` words is a 32 × 32 matrix of bits. Transpose it by swapping ever smaller blocks."""
    row = tl.broadcast_to(tl.arange(0, WORD)[:, None], words.shape)
    for level in tl.static_range(1, 6):
        words = _swap_blocks(words, row, WORD >> level)
    return words


@jit
def _swap_blocks(words: tl.tensor, row: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """In every two by two blocks of `SIZE` × `SIZE` bits, swap the two that are off the diagonal."""
    low_bits = tl.full((), 0xFFFFFFFF // (2**SIZE + 1), tl.uint32)  # 0x0000FFFF, 0x00FF00FF, ..., 0x55555555
    other = tl.gather(words, row ^ SIZE, 0)
    upper = (words & low_bits) | ((other & low_bits) << SIZE)
    lower = (words & (low_bits << SIZE)) | ((other >> SIZE) & low_bits)
    return tl.where(row & SIZE == 0, upper, lower)


@jit
def _mask_ptr(samples: Samples, masks: TileMasks, batch_head: tl.tensor, mask: tl.tensor) -> tl.tensor:
    row = batch_head.to(tl.int64) * (_ROW_MASKS + _COLUMN_MASKS) + mask
    return masks.words_ptr + row * (masks.query_blocks * samples.total_points)
