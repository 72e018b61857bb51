"""Finding the items that touch a tile of the feature map, so that `grad_input` is gathered instead of scattered.

Offsets can send any item anywhere. So every row of tiles and every column of tiles has a bitmask, with a bit for each
item, set if the item touches it. A tile's items are the AND of its row's mask and its column's, in a fixed order. One
more mask for each bit of the image index selects an image. Each *plane*, a class and a position, has its own masks.
"""

from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.ps_roi_pool.cuda.items import ItemArgs, ItemAxis, locate_items, position_of
from regionops.ops.ps_roi_pool.shapes import Rule
from regionops.runtime.cuda.language import find_ranks, find_set_bit, jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Recipe, as_constants
from regionops.runtime.spec import ceil_divide

WORD = tl.constexpr(32)
# Store the first fields of each `ItemAxis`: locating an item again in every tile would cost more than all else.
_FIELDS = tl.constexpr(4)


class TileMasks(NamedTuple):
    bits: Any  # (planes, tile_rows + tile_columns + image_bits, words)
    axes: Any  # (planes, words, 2, _FIELDS, WORD): the items' y and x axes
    words: Any  # in one mask
    tile_rows: Any
    tile_columns: Any
    image_bits: Any


def build_tile_masks(recipe: Recipe, rule: Rule, items: ItemArgs, planes: int, tile_size: tuple[int, int]) -> TileMasks:
    boxes: Buffer = items.boxes.data
    tile_height, tile_width = tile_size
    bins = ceil_divide(rule.bin_rows, rule.group_rows) * ceil_divide(rule.bin_columns, rule.group_columns)
    words = ceil_divide(boxes.shape[0] * bins, WORD.value)
    tile_rows, tile_columns = ceil_divide(items.height, tile_height), ceil_divide(items.width, tile_width)
    image_bits = (items.images - 1).bit_length()
    bits = recipe.allocate((planes, tile_rows + tile_columns + image_bits, words), "int32")
    axes = recipe.allocate((planes, words, 2, _FIELDS.value, WORD.value), boxes.dtype)
    masks = TileMasks(bits, axes, words, tile_rows, tile_columns, image_bits)
    launch = recipe.launch(ps_roi_pool_tile_masks_kernel, planes * words, num_warps=1)
    launch(masks, as_constants(rule), items, TILE_HEIGHT=tile_height, TILE_WIDTH=tile_width)
    return masks


@jit
def ps_roi_pool_tile_masks_kernel(
    masks: TileMasks, rule: Rule, items: ItemArgs, TILE_HEIGHT: tl.constexpr, TILE_WIDTH: tl.constexpr
) -> None:
    """One program locates 32 items of one plane, stores their axes, and writes their word of every mask."""
    pdl_wait()
    positions: tl.constexpr = rule.group_rows * rule.group_columns
    plane, word, bit = tl.program_id(0) // masks.words, tl.program_id(0) % masks.words, tl.arange(0, WORD)
    item = word * WORD + bit
    box, row, column = item_bin(rule, plane, item)
    position, class_ = plane % positions, plane // positions
    exists = (box < items.boxes.num_boxes) & (row < rule.bin_rows) & (column < rule.bin_columns)
    exists &= position_of(rule, row, column) == position
    box, row, column = tl.where(exists, box, 0), tl.where(exists, row, 0), tl.where(exists, column, 0)
    image, y, x = locate_items(rule, items, box, class_, row, column)
    _store_axis(_axis_ptr(masks, plane, item, 0), y)
    _store_axis(_axis_ptr(masks, plane, item, 1), x)

    flag = tl.where(exists & (y.first < y.stop) & (x.first < x.stop), 1 << bit, 0)
    for tile_row in range(masks.tile_rows):
        touches = (y.first < (tile_row + 1) * TILE_HEIGHT) & (y.stop > tile_row * TILE_HEIGHT)
        tl.store(_mask_ptr(masks, plane, tile_row) + word, tl.sum(tl.where(touches, flag, 0)))
    for tile_column in range(masks.tile_columns):
        touches = (x.first < (tile_column + 1) * TILE_WIDTH) & (x.stop > tile_column * TILE_WIDTH)
        tl.store(_mask_ptr(masks, plane, masks.tile_rows + tile_column) + word, tl.sum(tl.where(touches, flag, 0)))
    for image_bit in range(masks.image_bits):
        word_ptr = _mask_ptr(masks, plane, masks.tile_rows + masks.tile_columns + image_bit) + word
        tl.store(word_ptr, tl.sum(tl.where((image >> image_bit & 1) != 0, flag, 0)))


@jit
def item_bin(rule: Rule, plane: tl.tensor, item: tl.tensor) -> tl.tensor:
    """The boxes, rows and columns of a plane's items. Each box has as many items as any position has bins."""
    rows: tl.constexpr = (rule.bin_rows + rule.group_rows - 1) // rule.group_rows
    columns: tl.constexpr = (rule.bin_columns + rule.group_columns - 1) // rule.group_columns
    first_row = tl.cdiv(plane // rule.group_columns % rule.group_rows * rule.bin_rows, rule.group_rows)
    first_column = tl.cdiv(plane % rule.group_columns * rule.bin_columns, rule.group_columns)
    return item // (rows * columns), first_row + item // columns % rows, first_column + item % columns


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
def load_axis(
    masks: TileMasks, plane: tl.tensor, item: tl.tensor, exists: tl.tensor, AXIS: tl.constexpr, length: tl.tensor
) -> ItemAxis:
    """The fields of an axis that `axis_weights` needs. Items that do not exist get no weight."""
    axis_ptr = _axis_ptr(masks, plane, item, AXIS)
    start, size = tl.load(axis_ptr, exists, 0), tl.load(axis_ptr + WORD, exists, 0)
    samples, inv_count = tl.load(axis_ptr + 2 * WORD, exists, 0), tl.load(axis_ptr + 3 * WORD, exists, 0)
    unused = tl.zeros_like(item)
    return ItemAxis(start, size, samples, inv_count, length, unused, unused, unused)


@jit
def find_set_bits(words: tl.tensor, cumulative: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """The index of the `rank`-th set bit among the words, by binary search for the word and then within the word."""
    slot, rank = find_ranks(cumulative, rank)
    return slot * WORD + find_set_bit(tl.gather(words, slot, 0), rank)


@jit
def _store_axis(axis_ptr: tl.tensor, axis: ItemAxis) -> None:
    for field in tl.static_range(_FIELDS):
        tl.store(axis_ptr + field * 32, axis[field])


@jit
def _axis_ptr(masks: TileMasks, plane: tl.tensor, item: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    word = plane.to(tl.int64) * masks.words + (item >> 5)
    return masks.axes + (2 * word + AXIS) * (_FIELDS * WORD) + (item & 31)


@jit
def _mask_ptr(masks: TileMasks, plane: tl.tensor, mask: tl.tensor) -> tl.tensor:
    masks_per_plane = masks.tile_rows + masks.tile_columns + masks.image_bits
    return masks.bits + (plane.to(tl.int64) * masks_per_plane + mask) * masks.words
