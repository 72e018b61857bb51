"""The forward pass of `box_iou`. Every step rounds as torchvision's does."""

import math
from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.box_iou import shapes
from regionops.ops.box_iou.cuda.pairs import as_batch
from regionops.ops.box_iou.shapes import MODES, Inputs, Outputs, UprightOptions
from regionops.ops.common.cuda.iou import Box, box_area, extent, intersection_area, load_box
from regionops.ops.common.cuda.rows import StridedRows, as_rows, row_ptrs
from regionops.runtime.cuda.language import divide, divide_sparse, jit, pdl_wait, polynomial
from regionops.runtime.cuda.recipe import Buffer, Recipe
from regionops.runtime.spec import ceil_divide

IOF, GIOU, DIOU, CIOU = map(tl.constexpr, (shapes.IOF, shapes.GIOU, shapes.DIOU, shapes.CIOU))
ASPECT_WEIGHT = tl.constexpr(shapes.ASPECT_WEIGHT)

_EPSILON = tl.constexpr(shapes.EPSILON)
# One warp, with 4 × 4 pairs for each thread. H200, 200,000 × 100 boxes: 55 µs, against 81 with 8 rows.
_BLOCK_ROWS, _BLOCK_COLUMNS = 4, 128
_BLOCK_PAIRS = 128

# `atan(t) / t` in `t²`, up to the tangent of π/8. Triton's only arctangent is libdevice's, which its interpreter lacks.
_ATAN_SERIES = tuple((-1) ** term / (2 * term + 1) for term in range(20, -1, -1))
_ATAN_FLOAT64, _ATAN_FLOAT32 = tl.constexpr(_ATAN_SERIES), tl.constexpr(_ATAN_SERIES[-9:])
_EIGHTH_TURN = tl.constexpr(math.pi / 4)


class Pair(NamedTuple):
    """The steps of the formulas. The compiler drops those that a mode does not use."""

    intersection: Any
    union: Any
    hull_width: Any
    hull_height: Any
    dx: Any  # from the second box's centre to the first one's
    dy: Any
    distance: Any  # squared
    diagonal: Any  # of the hull, squared
    aspect: Any  # the first box's `atan(width / height)`, less the second one's
    alpha: Any
    result: Any


def forward(options: UprightOptions, recipe: Recipe, x: Inputs[Buffer], out: Outputs[Buffer]) -> None:
    boxes1, boxes2 = as_batch(recipe, x.boxes1), as_batch(recipe, x.boxes2)
    (images, rows, _), columns = boxes1.shape, boxes2.shape[1]
    arrays, mode, offset = (
        (as_rows(boxes1), as_rows(boxes2), out.output),
        MODES.index(options.mode),
        options.pixel_offset,
    )
    if options.aligned:
        launch = recipe.launch(box_iou_aligned_kernel, ceil_divide(images * rows, _BLOCK_PAIRS))
        launch(*arrays, images, rows, MODE=mode, OFFSET=offset, BLOCK=_BLOCK_PAIRS)
        return
    programs = images * ceil_divide(rows, _BLOCK_ROWS) * ceil_divide(columns, _BLOCK_COLUMNS)
    recipe.launch(box_iou_pairwise_kernel, programs, num_warps=1)(
        *arrays, rows, columns, MODE=mode, OFFSET=offset, BLOCK_ROWS=_BLOCK_ROWS, BLOCK_COLUMNS=_BLOCK_COLUMNS
    )


@jit
def box_iou_aligned_kernel(
    boxes1: StridedRows,  # (B, N, 4)
    boxes2: StridedRows,  # (B, N, 4)
    output_ptr: tl.tensor,  # (B, N)
    images: tl.tensor,
    rows: tl.tensor,
    MODE: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program takes `BLOCK` pairs."""
    pdl_wait()
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    image, row, exists = pair // rows, pair % rows, pair < images * rows
    first, second = read_box(boxes1, image, row, exists), read_box(boxes2, image, row, exists)
    tl.store(output_ptr + pair, compare(first, second, MODE, OFFSET).result, exists)


@jit
def box_iou_pairwise_kernel(
    boxes1: StridedRows,  # (B, N, 4)
    boxes2: StridedRows,  # (B, M, 4)
    output_ptr: tl.tensor,  # (B, N, M)
    rows: tl.tensor,
    columns: tl.tensor,
    MODE: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """One program computes one tile of one image's result."""
    pdl_wait()
    row_blocks, column_blocks = tl.cdiv(rows, BLOCK_ROWS), tl.cdiv(columns, BLOCK_COLUMNS)
    image = (tl.program_id(0) // column_blocks // row_blocks).to(tl.int64)
    row = tl.program_id(0) // column_blocks % row_blocks * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.program_id(0) % column_blocks * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    first, second = read_box(boxes1, image, row, row < rows), read_box(boxes2, image, column, column < columns)
    output_ptrs = output_ptr + (image * rows + row) * columns + column
    tl.store(output_ptrs, compare(first, second, MODE, OFFSET).result, (row < rows) & (column < columns))


@jit
def read_box(boxes: StridedRows, image: tl.tensor, row: tl.tensor, exists: tl.tensor) -> Box:
    return load_box(row_ptrs(boxes, image, row), boxes.column_stride, exists)


@jit
def compare(box: Box, other: Box, MODE: tl.constexpr, OFFSET: tl.constexpr) -> Pair:
    intersection, area, other_area = (
        intersection_area(box, other, OFFSET),
        box_area(box, OFFSET),
        box_area(other, OFFSET),
    )
    union = area + other_area - intersection
    iou = divide_sparse(intersection, union)
    width = tl.maximum(extent(tl.minimum(box.x1, other.x1), tl.maximum(box.x2, other.x2), OFFSET), 0.0)
    height = tl.maximum(extent(tl.minimum(box.y1, other.y1), tl.maximum(box.y2, other.y2), OFFSET), 0.0)
    dx = 0.5 * (box.x1 + box.x2) - 0.5 * (other.x1 + other.x2)
    dy = 0.5 * (box.y1 + box.y2) - 0.5 * (other.y1 + other.y2)
    distance, diagonal = dx * dx + dy * dy, width * width + height * height + _EPSILON
    aspect = _aspect(box, OFFSET) - _aspect(other, OFFSET)
    v = ASPECT_WEIGHT * (aspect * aspect)
    alpha = divide(v, 1 - iou + v + _EPSILON)

    if MODE == IOF:
        result = divide_sparse(intersection, area + (other_area - other_area))
    elif MODE == GIOU:
        result = iou - divide(width * height - union, width * height)
    elif MODE == DIOU:
        result = iou - divide(distance, diagonal)
    elif MODE == CIOU:
        result = iou - divide(distance, diagonal) - alpha * v
    else:
        result = iou
    return Pair(intersection, union, width, height, dx, dy, distance, diagonal, aspect, alpha, result)


@jit
def _aspect(box: Box, OFFSET: tl.constexpr) -> tl.tensor:
    """`atan(width / height)`, from the nearest multiple of an eighth of a turn."""
    width, height = extent(box.x1, box.x2, OFFSET), extent(box.y1, box.y2, OFFSET)
    is_negative, width, height = (width < 0) != (height < 0), tl.abs(width), tl.abs(height)
    is_tall, is_wide = width < 0.4142 * height, height < 0.4142 * width
    rise = tl.where(is_tall, width, tl.where(is_wide, -height, width - height))
    tangent = divide(rise, tl.where(is_tall, height, tl.where(is_wide, width, width + height)))
    series = polynomial(_ATAN_FLOAT64 if tangent.dtype == tl.float64 else _ATAN_FLOAT32, tangent * tangent)
    angle = tl.where(is_tall, 0, tl.where(is_wide, 2, 1)).to(tangent.dtype) * _EIGHTH_TURN + tangent * series
    return tl.where(is_negative, -angle, angle)
