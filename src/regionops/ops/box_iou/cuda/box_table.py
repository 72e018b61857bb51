"""Rotated boxes, ready for all pairs: with their sines, and with upright bounds that rule most pairs out."""

from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.box_iou.cuda.pairs import WARP
from regionops.ops.common.cuda.iou import Box, load_box
from regionops.ops.common.cuda.rotated import BOX_FIELDS, RotatedBox, box_at, read_box, store_box, upright_bounds
from regionops.ops.common.cuda.rows import StridedRows, as_rows, row_ptrs
from regionops.ops.common.rotated import AngleUnit
from regionops.runtime.cuda.language import jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Recipe
from regionops.runtime.spec import ceil_divide

_BLOCK = 128


class BoxTable(NamedTuple):
    boxes_ptr: Any  # (B, BOX_FIELDS, rows)
    bounds_ptr: Any  # (B, 4, rows)
    images: Any
    rows: Any


def tabulate(recipe: Recipe, first: Buffer, second: Buffer, unit: AngleUnit) -> tuple[BoxTable, BoxTable]:
    def allocate(boxes: Buffer) -> BoxTable:
        images, rows, _ = boxes.shape
        table = recipe.allocate((images, BOX_FIELDS.value, rows), "float64")
        return BoxTable(table, recipe.allocate((images, 4, rows), boxes.dtype), images, rows)

    tables = allocate(first), allocate(second)
    blocks = [ceil_divide(table.images * table.rows, _BLOCK) for table in tables]
    launch = recipe.launch(box_iou_rotated_table_kernel, sum(blocks))
    launch(as_rows(first), as_rows(second), *tables, blocks[0], unit, BLOCK=_BLOCK)
    return tables


@jit
def box_iou_rotated_table_kernel(
    first: StridedRows,  # (B, N, 5)
    second: StridedRows,  # (B, M, 5)
    first_table: BoxTable,
    second_table: BoxTable,
    first_blocks: tl.tensor,
    unit: AngleUnit,
    BLOCK: tl.constexpr,
) -> None:
    """One program takes `BLOCK` boxes of one of the two arrays."""
    pdl_wait()
    if tl.program_id(0) < first_blocks:
        _fill(first, first_table, tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), unit)
    else:
        _fill(second, second_table, (tl.program_id(0) - first_blocks) * BLOCK + tl.arange(0, BLOCK), unit)


@jit
def _fill(boxes: StridedRows, table: BoxTable, index: tl.tensor, unit: AngleUnit) -> None:
    image, row, exists = (index // table.rows).to(tl.int64), index % table.rows, index < table.images * table.rows
    box = read_box(row_ptrs(boxes, image, row), boxes.column_stride, exists, unit)
    store_box(table.boxes_ptr + image * BOX_FIELDS * table.rows + row, table.rows.to(tl.int64), box, exists)
    bounds = upright_bounds(box, boxes.ptr.dtype.element_ty)
    for side in tl.static_range(4):
        tl.store(table.bounds_ptr + (image * 4 + side) * table.rows + row, bounds[side], exists)


@jit
def table_box(table: BoxTable, image: tl.tensor, row: tl.tensor, exists: tl.tensor) -> RotatedBox:
    return box_at(table.boxes_ptr + image * BOX_FIELDS * table.rows + row, table.rows.to(tl.int64), exists)


@jit
def table_bounds(table: BoxTable, image: tl.tensor, row: tl.tensor) -> Box:
    return load_box(table.bounds_ptr + image * 4 * table.rows + row, table.rows.to(tl.int64), row < table.rows)


@jit
def find_near(own: Box, table: BoxTable, image: tl.tensor, first: tl.tensor) -> tl.tuple:
    """Which of the 32 boxes from `first` on may meet each own box: as `(others, own)` flags, and as a word for each.

    A box that is not finite is near all others.
    """
    bit = tl.arange(0, WARP)[:, None]
    other = table_bounds(table, image, first + bit)
    is_apart = (other.x1 > own.x2[None, :]) | (other.x2 < own.x1[None, :])
    is_apart |= (other.y1 > own.y2[None, :]) | (other.y2 < own.y1[None, :])
    is_near = ~is_apart & (first + bit < table.rows)
    return is_near, tl.sum(tl.where(is_near, 1 << bit, 0), 0)
