"""The forward pass of `box_iou_rotated`.

Most pairs are far apart, but nearly every warp has one that is not, and would pay for clipping it. So a warp first
compares the upright bounds of a whole tile, and then clips only the pairs that are near, 32 at a time.
"""

import triton.language as tl

from regionops.ops.box_iou.cuda.box_table import BoxTable, find_near, table_bounds, table_box, tabulate
from regionops.ops.box_iou.cuda.pairs import WARP, as_batch
from regionops.ops.box_iou.shapes import Inputs, Outputs, RotatedOptions
from regionops.ops.common.cuda.rotated import as_angle_unit, overlap, read_box
from regionops.ops.common.cuda.rows import StridedRows, as_rows, row_ptrs
from regionops.ops.common.rotated import AngleUnit
from regionops.runtime.cuda.language import count_bits, find_ranks, find_set_bit, jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Recipe
from regionops.runtime.spec import ceil_divide

_BLOCK_PAIRS = 128


def forward(options: RotatedOptions, recipe: Recipe, x: Inputs[Buffer], out: Outputs[Buffer]) -> None:
    boxes1, boxes2 = as_batch(recipe, x.boxes1), as_batch(recipe, x.boxes2)
    (images, rows, _), columns = boxes1.shape, boxes2.shape[1]
    unit, is_iof = as_angle_unit(options.degrees, options.clockwise), int(options.mode == "iof")
    if options.aligned:
        launch = recipe.launch(box_iou_rotated_aligned_kernel, ceil_divide(images * rows, _BLOCK_PAIRS))
        launch(as_rows(boxes1), as_rows(boxes2), out.output, images, rows, unit, is_iof, BLOCK=_BLOCK_PAIRS)
        return
    tables = tabulate(recipe, boxes1, boxes2, unit)
    programs = images * ceil_divide(rows, WARP.value) * ceil_divide(columns, WARP.value)
    recipe.launch(box_iou_rotated_pairwise_kernel, programs, num_warps=1)(*tables, out.output, is_iof)


@jit
def box_iou_rotated_aligned_kernel(
    boxes1: StridedRows,  # (B, N, 5)
    boxes2: StridedRows,  # (B, N, 5)
    output_ptr: tl.tensor,  # (B, N)
    images: tl.tensor,
    rows: tl.tensor,
    unit: AngleUnit,
    is_iof: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program takes `BLOCK` pairs."""
    pdl_wait()
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    image, row, exists = pair // rows, pair % rows, pair < images * rows
    first = read_box(row_ptrs(boxes1, image, row), boxes1.column_stride, exists, unit)
    second = read_box(row_ptrs(boxes2, image, row), boxes2.column_stride, exists, unit)
    tl.store(output_ptr + pair, overlap(first, second, is_iof != 0, output_ptr.dtype.element_ty), exists)


@jit
def box_iou_rotated_pairwise_kernel(
    boxes1: BoxTable,
    boxes2: BoxTable,
    output_ptr: tl.tensor,  # (B, N, M)
    is_iof: tl.tensor,
) -> None:
    """One program, a single warp, computes a 32 × 32 tile of one image's result."""
    pdl_wait()
    row_blocks, column_blocks = tl.cdiv(boxes1.rows, WARP), tl.cdiv(boxes2.rows, WARP)
    image = (tl.program_id(0) // column_blocks // row_blocks).to(tl.int64)
    top, left = tl.program_id(0) // column_blocks % row_blocks * WARP, tl.program_id(0) % column_blocks * WARP
    thread, columns = tl.arange(0, WARP), boxes2.rows.to(tl.int64)
    tile_ptr = output_ptr + (image * boxes1.rows + top) * columns + left

    has_column = left + thread < boxes2.rows
    is_near, words = find_near(table_bounds(boxes2, image, left + thread), boxes1, image, top)
    is_zero = ~is_near & (top + thread[:, None] < boxes1.rows) & has_column[None, :]
    tl.store(tile_ptr + thread[:, None] * columns + thread[None, :], 0, is_zero)

    words = tl.where(has_column, words, 0).to(tl.uint32, bitcast=True)
    counts = count_bits(words)
    running_count, count = tl.cumsum(counts), tl.sum(counts)
    for done in range(0, count, WARP):
        column, rank = find_ranks(running_count, done + thread)
        row, exists = find_set_bit(tl.gather(words, column, 0), rank), done + thread < count
        first, second = table_box(boxes1, image, top + row, exists), table_box(boxes2, image, left + column, exists)
        result = overlap(first, second, is_iof != 0, output_ptr.dtype.element_ty)
        tl.store(tile_ptr + row * columns + column, result, exists)
