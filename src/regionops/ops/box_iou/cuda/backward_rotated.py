"""The backward pass of `box_iou_rotated`. A box's gradient is summed along its own axes, and turned at the end."""

from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.box_iou.cuda.box_table import BoxTable, find_near, table_bounds, table_box, tabulate
from regionops.ops.box_iou.cuda.pairs import WARP, BackwardPlan, Reduction, program_boxes, store_sums
from regionops.ops.box_iou.shapes import BackwardInputs, Grads, RotatedBackwardOptions
from regionops.ops.common.cuda.rotated import MIN_SINE, Pose, RotatedBox, as_angle_unit, intersection, pose_of, read_box
from regionops.ops.common.cuda.rows import StridedRows, as_rows, row_ptrs
from regionops.ops.common.rotated import AngleUnit
from regionops.runtime.cuda.language import bit_index, count_bits, jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Recipe


class Divisor(NamedTuple):
    """Which areas are in the result's divisor, as 1 or 0. With both, it is the union."""

    own: Any
    other: Any


def backward(options: RotatedBackwardOptions, recipe: Recipe, x: BackwardInputs[Buffer], out: Grads[Buffer]) -> None:
    plan, unit = BackwardPlan(recipe, options, x, out.grad_boxes), as_angle_unit(options.degrees, options.clockwise)
    divisor = Divisor(1, 1) if options.mode == "iou" else Divisor(int(not options.of_boxes2), int(options.of_boxes2))
    if options.aligned:
        launch = recipe.launch(box_iou_rotated_aligned_backward_kernel, plan.programs, num_warps=1)
        launch(as_rows(plan.own), as_rows(plan.others), plan.reduction, divisor, unit)
    else:
        tables = tabulate(recipe, plan.own, plan.others, unit)
        recipe.launch(box_iou_rotated_backward_kernel, plan.programs, num_warps=1)(
            *tables, plan.reduction, divisor, unit
        )
    plan.finish()


@jit
def box_iou_rotated_aligned_backward_kernel(
    own_boxes: StridedRows, other_boxes: StridedRows, reduction: Reduction, divisor: Divisor, unit: AngleUnit
) -> None:
    """One program takes 32 pairs of the `(B, N, 5)` boxes."""
    pdl_wait()
    image, own, _first, _stop = program_boxes(reduction)
    exists = own < reduction.num_own
    box = read_box(row_ptrs(own_boxes, image, own), own_boxes.column_stride, exists, unit)
    other = read_box(row_ptrs(other_boxes, image, own), other_boxes.column_stride, exists, unit)
    grad = tl.load(row_ptrs(reduction.grad_output, image, own), exists, 0)
    _store_turned(reduction, own, box, _gradient(box, other, grad, divisor), unit)


@jit
def box_iou_rotated_backward_kernel(
    own_boxes: BoxTable, other_boxes: BoxTable, reduction: Reduction, divisor: Divisor, unit: AngleUnit
) -> None:
    """One program sums the gradients of 32 own boxes over one range of the others. Each visits only those near it."""
    pdl_wait()
    image, own, first, stop = program_boxes(reduction)
    box, bounds = table_box(own_boxes, image, own, own < reduction.num_own), table_bounds(own_boxes, image, own)
    grad_ptrs, zero = row_ptrs(reduction.grad_output, image, own), tl.zeros_like(box.x)
    u, v, width, height, angle = zero, zero, zero, zero, zero
    for start in range(first, stop, WARP):
        pending = tl.where(own < reduction.num_own, find_near(bounds, other_boxes, image, start)[1], 0)
        for _ in range(tl.max(count_bits(pending), 0)):
            bit = pending & -pending
            index, pending = start + bit_index(bit), pending ^ bit
            grad = tl.load(grad_ptrs + index * reduction.grad_output.column_stride, bit != 0, 0)
            terms = _gradient(box, table_box(other_boxes, image, index, bit != 0), grad, divisor)
            u, v, width, height, angle = (
                u + terms[0],
                v + terms[1],
                width + terms[2],
                height + terms[3],
                angle + terms[4],
            )
    _store_turned(reduction, own, box, (u, v, width, height, angle), unit)


@jit
def _store_turned(reduction: Reduction, own: tl.tensor, box: RotatedBox, gradient: tl.tuple, unit: AngleUnit) -> None:
    u, v, width, height, angle = gradient
    x, y = u * box.cos - v * box.sin, u * box.sin + v * box.cos
    store_sums(reduction, own, (x, y, width, height, angle * (unit.radians * unit.direction)))


@jit
def _gradient(own: RotatedBox, other: RotatedBox, grad: tl.tensor, divisor: Divisor) -> tl.tuple:
    """One pair's terms, for the own box's centre along its axes, its sides and its angle."""
    pose = pose_of(own, other, tl.float64)  # since nearly parallel edges cross at a point that rounding moves far
    cos, sin, x, y = pose.cos, pose.sin, own.half_width, own.half_height
    top, top_moment = _inside(pose, x, (-y * sin, -y * cos), (cos, -sin))
    right, right_moment = _inside(pose, y, (x * cos, -x * sin), (sin, cos))
    bottom, bottom_moment = _inside(pose, x, (y * sin, y * cos), (-cos, sin))
    left, left_moment = _inside(pose, y, (-x * cos, x * sin), (-sin, -cos))

    area, is_union = intersection(own, other, grad.dtype), divisor.own * divisor.other
    whole = divisor.own * own.area.to(grad.dtype) + divisor.other * other.area.to(grad.dtype) - is_union * area
    # Boxes that are apart pass nothing on, even of an infinite `grad`. A tiny area may round to 0, unlike its edges.
    overlaps = (own.area > 0) & (other.area > 0) & ((area > 0) | (top + right + bottom + left > 0))
    by_area = tl.where(overlaps, -grad * (area / whole) / whole, 0) * divisor.own
    by_intersection = tl.where(overlaps, grad / whole, 0) - is_union * by_area
    return (
        by_intersection * (right - left),
        by_intersection * (bottom - top),
        by_intersection * 0.5 * (left + right) + by_area * 2 * y,
        by_intersection * 0.5 * (top + bottom) + by_area * 2 * x,
        -by_intersection * (top_moment + right_moment + bottom_moment + left_moment),
    )


@jit
def _inside(pose: Pose, reach: tl.tensor, middle: tl.tuple, direction: tl.tuple) -> tl.tuple:
    """The length and moment of an edge's part in the other box. Its middle and direction are on that box's axes."""
    span = _between((-reach, reach, 1.0), pose.left - middle[0], pose.right - middle[0], direction[0])
    start, stop, weight = _between(span, pose.top - middle[1], pose.bottom - middle[1], direction[1])
    length = weight * (stop - start)
    return tl.where(start < stop, length, 0), tl.where(start < stop, length * 0.5 * (start + stop), 0)


@jit
def _between(span: tl.tuple, low: tl.tensor, high: tl.tensor, step: tl.tensor) -> tl.tuple:
    """Narrow an edge's `(start, stop, weight)` to the `t` for which `t * step` is between `low` and `high`."""
    start, stop, weight = span
    is_parallel, one, another = tl.abs(step) < MIN_SINE, low * (1 / step), high * (1 / step)
    within = tl.where((low < 0) & (high > 0), 1.0, tl.where((low <= 0) & (high >= 0), 0.5, 0.0))
    start = tl.where(is_parallel, start, tl.maximum(start, tl.minimum(one, another)))
    stop = tl.where(is_parallel, stop, tl.minimum(stop, tl.maximum(one, another)))
    return start, stop, weight * tl.where(is_parallel, within, 1.0)
