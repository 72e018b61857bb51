"""Finding the items that touch a tile of the maps, so that their gradient can be gathered instead of scattered.

Offsets can send any item anywhere, so each has a bit in every row of tiles and every column of tiles, set if it
touches that line. A tile's items are then the AND of its row and its column, 32 items to a word, in a fixed order.
Items are numbered apart for each *plane*: a class and a position.
"""

from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.ps_roi_pool.cuda.items import Axis, Items, place_items, position_of
from regionops.ops.ps_roi_pool.shapes import Rule
from regionops.runtime.cuda.language import count_bits, find_ranks, jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Recipe, as_constants
from regionops.runtime.spec import ceil_divide

WORD = tl.constexpr(32)
# The fields of an `Axis` that are kept, since placing an item again in each tile would cost more than all else.
_FIELDS = tl.constexpr(4)


class Marks(NamedTuple):
    bits: Any
    """`(planes, lines, words)`. The lines are the rows of tiles, the columns, and the bits of the image's number."""
    axes: Any
    """`(planes, words, 2, fields, 32)`."""
    words: Any
    tile_rows: Any
    tile_columns: Any
    image_bits: Any


def mark(recipe: Recipe, rule: Rule, items: Items, planes: int, tile_height: int, tile_width: int) -> Marks:
    boxes: Buffer = items.boxes.data
    bins = ceil_divide(rule.bin_rows, rule.group_rows) * ceil_divide(rule.bin_columns, rule.group_columns)
    words = ceil_divide(boxes.shape[0] * bins, WORD.value)
    lines = (
        ceil_divide(items.height, tile_height),
        ceil_divide(items.width, tile_width),
        (items.images - 1).bit_length(),
    )
    bits = recipe.allocate((planes, sum(lines), words), "int32")
    marks = Marks(bits, recipe.allocate((planes, words, 2, _FIELDS.value, WORD.value), boxes.dtype), words, *lines)
    arguments = marks, as_constants(rule), items
    recipe.launch(mark_items, planes * words, num_warps=1)(*arguments, TILE_HEIGHT=tile_height, TILE_WIDTH=tile_width)
    return marks


@jit
def mark_items(marks: Marks, rule: Rule, items: Items, TILE_HEIGHT: tl.constexpr, TILE_WIDTH: tl.constexpr) -> None:
    """One program places 32 items of one plane, and writes their word in all lines."""
    pdl_wait()
    plane, word, bit = tl.program_id(0) // marks.words, tl.program_id(0) % marks.words, tl.arange(0, WORD)
    box, row, column = identify(rule, plane, word * WORD + bit)
    position, class_ = plane % (rule.group_rows * rule.group_columns), plane // (rule.group_rows * rule.group_columns)
    exists = (box < items.boxes.total) & (row < rule.bin_rows) & (column < rule.bin_columns)
    exists &= position_of(rule, row, column) == position
    box, row, column = tl.where(exists, box, 0), tl.where(exists, row, 0), tl.where(exists, column, 0)
    image, down, across = place_items(rule, items, box, class_, row, column)
    _store_axis(_axis_fields(marks, plane, word * WORD + bit, 0), down)
    _store_axis(_axis_fields(marks, plane, word * WORD + bit, 1), across)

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
def identify(rule: Rule, plane: tl.tensor, number: tl.tensor) -> tl.tensor:
    """The boxes, rows and columns of a plane's items. Each box has as many numbers as any position has bins."""
    rows: tl.constexpr = (rule.bin_rows + rule.group_rows - 1) // rule.group_rows
    columns: tl.constexpr = (rule.bin_columns + rule.group_columns - 1) // rule.group_columns
    first_row = tl.cdiv(plane // rule.group_columns % rule.group_rows * rule.bin_rows, rule.group_rows)
    first_column = tl.cdiv(plane % rule.group_columns * rule.bin_columns, rule.group_columns)
    return number // (rows * columns), first_row + number // columns % rows, first_column + number % columns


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
def load_axis(
    marks: Marks, plane: tl.tensor, number: tl.tensor, mask: tl.tensor, AXIS: tl.constexpr, length: tl.tensor
) -> Axis:
    """As much of an axis as gives weights. Masked items weigh nothing."""
    fields = _axis_fields(marks, plane, number, AXIS)
    start, size = tl.load(fields, mask, 0), tl.load(fields + WORD, mask, 0)
    samples, share = tl.load(fields + 2 * WORD, mask, 0), tl.load(fields + 3 * WORD, mask, 0)
    unknown = tl.zeros_like(number)
    return Axis(start, size, samples, share, length, unknown, unknown, unknown)


@jit
def find_bits(words: tl.tensor, running_count: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """Where the set bits of these ranks are among the words, by binary search for the word and then for the bit."""
    slot, rank = find_ranks(running_count, rank)
    word, place = tl.gather(words, slot, 0), slot * WORD
    for level in tl.static_range(1, 6):
        lower = count_bits(word & ((1 << (32 >> level)) - 1))
        width = tl.where(lower <= rank, 32 >> level, 0)
        word, place, rank = word >> width.to(tl.uint32), place + width, tl.where(lower <= rank, rank - lower, rank)
    return place


@jit
def _store_axis(fields: tl.tensor, axis: Axis) -> None:
    for field in tl.static_range(_FIELDS):
        tl.store(fields + field * 32, axis[field])


@jit
def _axis_fields(marks: Marks, plane: tl.tensor, number: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    word = plane.to(tl.int64) * marks.words + (number >> 5)
    return marks.axes + (2 * word + AXIS) * (_FIELDS * WORD) + (number & 31)


@jit
def _line(marks: Marks, plane: tl.tensor, line: tl.tensor) -> tl.tensor:
    lines = marks.tile_rows + marks.tile_columns + marks.image_bits
    return marks.bits + (plane.to(tl.int64) * lines + line) * marks.words
