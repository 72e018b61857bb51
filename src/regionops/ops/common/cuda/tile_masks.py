"""Finding the items that touch a tile of the feature map, so that `grad_input` is gathered instead of scattered.

This serves bins that can lie anywhere, where `tile_index.py` needs a box's bins in upright rows and columns. Every row
of tiles and every column of tiles has a bitmask, with a bit for each *item*, set if the item touches it. A tile's items
are the AND of its row's mask and its column's, which takes no sort and has a fixed order. One more mask for each bit of
the image index selects an image. Each *plane*, a group of channels that share their items, has its own masks.
"""

from typing import Any, NamedTuple

import triton.language as tl

from regionops.runtime.cuda.language import find_ranks, find_set_bit, jit
from regionops.runtime.cuda.recipe import Constant, Recipe
from regionops.runtime.spec import ceil_divide

WORD = tl.constexpr(32)


class TileMasks(NamedTuple):
    bits: Any  # (planes, tile_rows + tile_columns + image_bits, words)
    words: Any  # in one mask
    tile_rows: Any
    tile_columns: Any
    image_bits: Any
    tile_height: Any
    tile_width: Any


def allocate_masks(
    recipe: Recipe, planes: int, items: int, sizes: tuple[int, int, int], tile_size: tuple[int, int]
) -> TileMasks:
    """`sizes` are the maps' `(N, H, W)`."""
    (images, height, width), words = sizes, ceil_divide(items, WORD.value)
    counts = ceil_divide(height, tile_size[0]), ceil_divide(width, tile_size[1]), (images - 1).bit_length()
    return TileMasks(recipe.allocate((planes, sum(counts), words), "int32"), words, *counts, *map(Constant, tile_size))


@jit
def write_words(
    masks: TileMasks, plane: tl.tensor, word: tl.tensor, exists: tl.tensor, image: tl.tensor, window: tl.tuple
) -> None:
    """Write one word of every mask, for 32 items that read the pixels from `(top, left)` up to `(bottom, right)`."""
    top, left, bottom, right = window
    flag = tl.where(exists & (top < bottom) & (left < right), 1 << tl.arange(0, WORD), 0)
    for tile_row in range(masks.tile_rows):
        touches = (top < (tile_row + 1) * masks.tile_height) & (bottom > tile_row * masks.tile_height)
        tl.store(_mask_ptr(masks, plane, tile_row) + word, tl.sum(tl.where(touches, flag, 0)))
    for tile_column in range(masks.tile_columns):
        touches = (left < (tile_column + 1) * masks.tile_width) & (right > tile_column * masks.tile_width)
        tl.store(_mask_ptr(masks, plane, masks.tile_rows + tile_column) + word, tl.sum(tl.where(touches, flag, 0)))
    for image_bit in range(masks.image_bits):
        word_ptr = _mask_ptr(masks, plane, masks.tile_rows + masks.tile_columns + image_bit) + word
        tl.store(word_ptr, tl.sum(tl.where((image >> image_bit & 1) != 0, flag, 0)))


@jit
def load_tile_mask(masks: TileMasks, plane: tl.tensor, tile: tl.tuple, word: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Some words of the mask of the items that touch a tile."""
    image, tile_row, tile_column = tile
    found = tl.load(_mask_ptr(masks, plane, tile_row) + word, exists, 0)
    found &= tl.load(_mask_ptr(masks, plane, masks.tile_rows + tile_column) + word, exists, 0)
    for image_bit in range(masks.image_bits):
        ones = tl.load(_mask_ptr(masks, plane, masks.tile_rows + masks.tile_columns + image_bit) + word, exists, 0)
        found &= ones ^ ((image >> image_bit & 1) - 1)  # inverted if this image's bit is 0
    return found.to(tl.uint32, bitcast=True)


@jit
def find_set_bits(words: tl.tensor, cumulative: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """The index of the `rank`-th set bit among the words, by binary search for the word and then within the word."""
    slot, rank = find_ranks(cumulative, rank)
    return slot * WORD + find_set_bit(tl.gather(words, slot, 0), rank)


@jit
def _mask_ptr(masks: TileMasks, plane: tl.tensor, mask: tl.tensor) -> tl.tensor:
    masks_per_plane = masks.tile_rows + masks.tile_columns + masks.image_bits
    return masks.bits + (plane.to(tl.int64) * masks_per_plane + mask) * masks.words
