"""Finding the items that touch a tile of the maps, so that their gradient can be gathered instead of scattered.

Offsets can send any item anywhere, so each has a bit in every row of tiles and every column of tiles, set if it
touches that line. A tile's items are then the AND of its row and its column, 32 items to a word, in a fixed order.
Items are listed apart for each *plane*: a class and a position.
"""

from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.ps_pool.cuda.items import Items, place_items
from regionops.ops.ps_pool.options import Rule
from regionops.runtime.cuda.language import jit

WORD = tl.constexpr(32)


class Marks(NamedTuple):
    data: Any
    """`(planes, lines, words)`. The lines are the rows of tiles, the columns, and the bits of the image's number."""
    words: Any
    tile_rows: Any
    tile_columns: Any
    image_bits: Any


@jit
def mark_items(marks: Marks, rule: Rule, items: Items, TILE_HEIGHT: tl.constexpr, TILE_WIDTH: tl.constexpr) -> None:
    """One program writes one word of one plane, in all lines."""
    plane, word, bit = tl.program_id(0) // marks.words, tl.program_id(0) % marks.words, tl.arange(0, WORD)
    exists, box, class_, row, column = identify(rule, items, plane, word * WORD + bit)
    image, down, across = place_items(rule, items, box, class_, row, column)
    flag = tl.where(exists & (down.first < down.stop) & (across.first < across.stop), 1 << bit, 0)
    for line in range(marks.tile_rows):
        touches = (down.first < (line + 1) * TILE_HEIGHT) & (down.stop > line * TILE_HEIGHT)
        tl.store(_line(marks, plane, line) + word, tl.sum(tl.where(touches, flag, 0)))
    for line in range(marks.tile_columns):
        touches = (across.first < (line + 1) * TILE_WIDTH) & (across.stop > line * TILE_WIDTH)
        tl.store(_line(marks, plane, marks.tile_rows + line) + word, tl.sum(tl.where(touches, flag, 0)))
    for line in range(marks.image_bits):
        place = _line(marks, plane, marks.tile_rows + marks.tile_columns + line) + word
        tl.store(place, tl.sum(tl.where((image >> line & 1) != 0, flag, 0)))


@jit
def identify(rule: Rule, items: Items, plane: tl.tensor, number: tl.tensor) -> tl.tensor:
    """Whether a plane has items of these numbers, and their boxes, class, rows and columns, all in range.

    Each box has as many numbers as the position with the most bins needs.
    """
    rows: tl.constexpr = (rule.bin_rows + rule.group_rows - 1) // rule.group_rows
    columns: tl.constexpr = (rule.bin_columns + rule.group_columns - 1) // rule.group_columns
    group_row, group_column = plane // rule.group_columns % rule.group_rows, plane % rule.group_columns
    box = number // (rows * columns)
    row = tl.cdiv(group_row * rule.bin_rows, rule.group_rows) + number // columns % rows
    column = tl.cdiv(group_column * rule.bin_columns, rule.group_columns) + number % columns
    exists = (box < items.boxes.total) & (row * rule.group_rows // rule.bin_rows == group_row)
    exists &= column * rule.group_columns // rule.bin_columns == group_column
    class_ = plane // (rule.group_rows * rule.group_columns)
    return exists, tl.where(exists, box, 0), class_, tl.where(exists, row, 0), tl.where(exists, column, 0)


@jit
def load_marks(
    marks: Marks,
    plane: tl.tensor,
    image: tl.tensor,
    tile_row: tl.tensor,
    tile_column: tl.tensor,
    word: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    """Words whose set bits are the items that touch a tile."""
    found = tl.load(_line(marks, plane, tile_row) + word, mask, 0)
    found &= tl.load(_line(marks, plane, marks.tile_rows + tile_column) + word, mask, 0)
    for line in range(marks.image_bits):
        ones = tl.load(_line(marks, plane, marks.tile_rows + marks.tile_columns + line) + word, mask, 0)
        found &= ones ^ ((image >> line & 1) - 1)
    return found.to(tl.uint32, bitcast=True)


@jit
def count_bits(word: tl.tensor) -> tl.tensor:
    """The compiler knows this idiom, and makes it one instruction."""
    pairs = word - (word >> 1 & 0x55555555)
    nibbles = (pairs & 0x33333333) + (pairs >> 2 & 0x33333333)
    return ((nibbles + (nibbles >> 4) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)


@jit
def find_bits(words: tl.tensor, running_count: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """Where the set bits of these ranks are among the words. Ranks beyond the last give a place in range."""
    # One sum finds both how many words come before, and how many set bits they hold.
    before = tl.sum(tl.where(running_count[None, :] <= rank[:, None], (count_bits(words) + (1 << 16))[None, :], 0), 1)
    slot, rank = tl.minimum(before >> 16, words.shape[0] - 1), rank - (before & 0xFFFF)
    word, place = tl.gather(words, slot, 0), slot * WORD
    for level in tl.static_range(1, 6):
        lower = count_bits(word & ((1 << (32 >> level)) - 1))
        skipped = tl.where(lower <= rank, 32 >> level, 0)
        word, place, rank = word >> skipped.to(tl.uint32), place + skipped, tl.where(lower <= rank, rank - lower, rank)
    return place


@jit
def _line(marks: Marks, plane: tl.tensor, line: tl.tensor) -> tl.tensor:
    return (
        marks.data
        + (plane.to(tl.int64) * (marks.tile_rows + marks.tile_columns + marks.image_bits) + line) * marks.words
    )
