"""The backward pass of `box_iou`."""

import math

import triton.language as tl

from regionops.ops.box_iou.cuda.forward import ASPECT_WEIGHT, CIOU, DIOU, GIOU, IOF, compare, read_box
from regionops.ops.box_iou.cuda.pairs import BackwardPlan, Reduction, program_boxes, store_sums
from regionops.ops.box_iou.shapes import MODES, BackwardInputs, Grads, UprightBackwardOptions
from regionops.ops.common.cuda.iou import Box, box_area, extent
from regionops.ops.common.cuda.rows import StridedRows, as_rows, row_ptrs
from regionops.runtime.cuda.language import jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Recipe

_INFINITY = tl.constexpr(math.inf)


def backward(options: UprightBackwardOptions, recipe: Recipe, x: BackwardInputs[Buffer], out: Grads[Buffer]) -> None:
    plan = BackwardPlan(recipe, options, x, out.grad_boxes)
    recipe.launch(box_iou_backward_kernel, plan.programs, num_warps=1)(
        as_rows(plan.own),
        as_rows(plan.others),
        plan.reduction,
        MODE=MODES.index(options.mode),
        OFFSET=options.pixel_offset,
        ALIGNED=options.aligned,
        OVER_OTHER_AREA=options.mode == "iof" and options.of_boxes2,
    )
    plan.finish()


@jit
def box_iou_backward_kernel(
    own_boxes: StridedRows,  # (B, own, 4)
    other_boxes: StridedRows,  # (B, others, 4)
    reduction: Reduction,
    MODE: tl.constexpr,
    OFFSET: tl.constexpr,
    ALIGNED: tl.constexpr,
    OVER_OTHER_AREA: tl.constexpr,  # for the IoF, which alone is not symmetric
) -> None:
    """One program sums the gradients of 32 own boxes over one range of the others."""
    pdl_wait()
    image, own, first, stop = program_boxes(reduction)
    exists, grad_ptrs = own < reduction.num_own, row_ptrs(reduction.grad_output, image, own)
    box = read_box(own_boxes, image, own, exists)
    if ALIGNED:
        other = read_box(other_boxes, image, own, exists)
        x1, y1, x2, y2 = _gradient(box, other, tl.load(grad_ptrs, exists, 0), MODE, OFFSET, OVER_OTHER_AREA)
    else:
        zero = tl.zeros_like(box.x1)
        x1, y1, x2, y2 = zero, zero, zero, zero
        for index in tl.range(first, stop, loop_unroll_factor=2):
            other = read_box(other_boxes, image, index, index < stop)
            grad = tl.load(grad_ptrs + index * reduction.grad_output.column_stride, exists, 0)
            terms = _gradient(box, other, grad, MODE, OFFSET, OVER_OTHER_AREA)
            x1, y1, x2, y2 = x1 + terms[0], y1 + terms[1], x2 + terms[2], y2 + terms[3]
    store_sums(reduction, own, (x1, y1, x2, y2))


@jit
def _gradient(
    own: Box, other: Box, grad: tl.tensor, MODE: tl.constexpr, OFFSET: tl.constexpr, OVER_OTHER_AREA: tl.constexpr
) -> tl.tuple:
    """A pair's terms for the own box's corners, or zeros if its result is not finite."""
    pair = compare(other, own, MODE, OFFSET) if OVER_OTHER_AREA else compare(own, other, MODE, OFFSET)
    width, height = extent(own.x1, own.x2, OFFSET), extent(own.y1, own.y2, OFFSET)
    overlap_width = extent(tl.maximum(own.x1, other.x1), tl.minimum(own.x2, other.x2), OFFSET)
    overlap_height = extent(tl.maximum(own.y1, other.y1), tl.minimum(own.y2, other.y2), OFFSET)

    zero = tl.zeros_like(grad)
    by_hull_width, by_hull_height, by_x, by_y, by_width, by_height = zero, zero, zero, zero, zero, zero
    by_area = -pair.intersection / pair.union / pair.union
    if MODE == GIOU:
        hull = pair.hull_width * pair.hull_height
        by_area += 1 / hull
        by_hull_width, by_hull_height = -pair.union / hull / pair.hull_width, -pair.union / hull / pair.hull_height
    by_intersection = 1 / pair.union - by_area
    if MODE == IOF:
        by_intersection = 1 / box_area(other if OVER_OTHER_AREA else own, OFFSET)
        by_area = zero if OVER_OTHER_AREA else -pair.result * by_intersection
    if MODE >= DIOU:
        by_diagonal = 2 * pair.distance / pair.diagonal / pair.diagonal
        by_hull_width, by_hull_height = by_diagonal * pair.hull_width, by_diagonal * pair.hull_height
        by_x, by_y = -pair.dx / pair.diagonal, -pair.dy / pair.diagonal
    if MODE == CIOU:
        factor = -2 * ASPECT_WEIGHT * pair.alpha * pair.aspect / (width * width + height * height)
        by_width, by_height = factor * height, -factor * width

    by_intersection = tl.where((overlap_width > 0) & (overlap_height > 0), by_intersection, 0)
    across = by_width + by_area * height, by_intersection * overlap_height, by_hull_width
    down = by_height + by_area * width, by_intersection * overlap_width, by_hull_height
    is_finite = tl.abs(pair.result) < _INFINITY
    return (
        tl.where(is_finite, grad * (by_x - _outwards(own.x1 - other.x1, across)), 0),
        tl.where(is_finite, grad * (by_y - _outwards(own.y1 - other.y1, down)), 0),
        tl.where(is_finite, grad * (by_x + _outwards(other.x2 - own.x2, across)), 0),
        tl.where(is_finite, grad * (by_y + _outwards(other.y2 - own.y2, down)), 0),
    )


@jit
def _outwards(inset: tl.tensor, by_lengths: tl.tuple) -> tl.tensor:
    """Moving a side out lengthens its box, and the intersection if it lies inside the other's, or else the hull."""
    by_own, by_overlap, by_hull = by_lengths
    return by_own + tl.where(inset > 0, by_overlap, tl.where(inset < 0, by_hull, 0.5 * (by_overlap + by_hull)))
