"""Which items touch each tile of the feature map (`common/cuda/tile_masks.py`), and where they lie.

Offsets can send any item anywhere. A *plane* is one class at one position.
"""

import triton.language as tl

from regionops.ops.common.cuda.tile_masks import WORD, TileMasks, allocate_masks, write_words
from regionops.ops.ps_roi_pool.cuda.items import ItemArgs, ItemAxis, locate_items, position_of
from regionops.ops.ps_roi_pool.shapes import Rule
from regionops.runtime.cuda.language import jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Recipe, as_constants
from regionops.runtime.spec import ceil_divide

# Store the first fields of each `ItemAxis`: locating an item again in every tile would cost more than all else.
_FIELDS = tl.constexpr(4)


def build_tile_masks(
    recipe: Recipe, rule: Rule, items: ItemArgs, planes: int, tile_size: tuple[int, int]
) -> tuple[TileMasks, Buffer]:
    """The masks, and the items' y and x axes as `(planes, words, 2, _FIELDS, WORD)`."""
    boxes: Buffer = items.boxes.data
    bins = ceil_divide(rule.bin_rows, rule.group_rows) * ceil_divide(rule.bin_columns, rule.group_columns)
    masks = allocate_masks(recipe, planes, boxes.shape[0] * bins, (items.images, items.height, items.width), tile_size)
    axes = recipe.allocate((planes, masks.words, 2, _FIELDS.value, WORD.value), boxes.dtype)
    recipe.launch(ps_roi_pool_tile_masks_kernel, planes * masks.words, num_warps=1)(
        masks, axes, as_constants(rule), items
    )
    return masks, axes


@jit
def ps_roi_pool_tile_masks_kernel(masks: TileMasks, axes_ptr: tl.tensor, rule: Rule, items: ItemArgs) -> None:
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
    _store_axis(_axis_ptr(masks, axes_ptr, plane, item, 0), y)
    _store_axis(_axis_ptr(masks, axes_ptr, plane, item, 1), x)
    write_words(masks, plane, word, exists, image, (y.first, x.first, y.stop, x.stop))


@jit
def item_bin(rule: Rule, plane: tl.tensor, item: tl.tensor) -> tl.tensor:
    """The boxes, rows and columns of a plane's items. Each box has as many items as any position has bins."""
    rows: tl.constexpr = (rule.bin_rows + rule.group_rows - 1) // rule.group_rows
    columns: tl.constexpr = (rule.bin_columns + rule.group_columns - 1) // rule.group_columns
    first_row = tl.cdiv(plane // rule.group_columns % rule.group_rows * rule.bin_rows, rule.group_rows)
    first_column = tl.cdiv(plane % rule.group_columns * rule.bin_columns, rule.group_columns)
    return item // (rows * columns), first_row + item // columns % rows, first_column + item % columns


@jit
def load_axis(
    masks: TileMasks,
    axes_ptr: tl.tensor,
    plane: tl.tensor,
    item: tl.tensor,
    exists: tl.tensor,
    AXIS: tl.constexpr,
    length: tl.tensor,
) -> ItemAxis:
    """The fields of an axis that `axis_weights` needs. Items that do not exist get no weight."""
    axis_ptr = _axis_ptr(masks, axes_ptr, plane, item, AXIS)
    start, size = tl.load(axis_ptr, exists, 0), tl.load(axis_ptr + WORD, exists, 0)
    samples, inv_count = tl.load(axis_ptr + 2 * WORD, exists, 0), tl.load(axis_ptr + 3 * WORD, exists, 0)
    unused = tl.zeros_like(item)
    return ItemAxis(start, size, samples, inv_count, length, unused, unused, unused)


@jit
def _store_axis(axis_ptr: tl.tensor, axis: ItemAxis) -> None:
    for field in tl.static_range(_FIELDS):
        tl.store(axis_ptr + field * 32, axis[field])


@jit
def _axis_ptr(
    masks: TileMasks, axes_ptr: tl.tensor, plane: tl.tensor, item: tl.tensor, AXIS: tl.constexpr
) -> tl.tensor:
    word = plane.to(tl.int64) * masks.words + (item >> 5)
    return axes_ptr + (2 * word + AXIS) * (_FIELDS * WORD) + (item & 31)
