"""The backward pass of `box_iou_rotated`."""

import numpy as np

from regionops.ops.box_iou.cpu.pairs import own_and_other, run_rows
from regionops.ops.box_iou.shapes import BackwardInputs, Grads, RotatedBackwardOptions
from regionops.ops.common.cpu.boxes import Real
from regionops.ops.common.cpu.rotated import Pose, RotatedBox, intersection, pose_of
from regionops.ops.common.cpu.rotated_pairs import LANES, BoxTable, box_at, lanes_near, tabulate
from regionops.ops.common.rotated import MIN_SINE, angle_unit
from regionops.runtime.cpu.arithmetic import lowest_bit
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import helper, inlined, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.simd import address, advance


def backward(
    options: RotatedBackwardOptions, threads: int, x: BackwardInputs[HostArray], out: Grads[HostArray]
) -> None:
    grad_output, own, others = own_and_other(options, x)
    unit = angle_unit(options.degrees, options.clockwise)
    arrays = tabulate(own, unit), tabulate(others, unit), out.grad_boxes.reshape(-1)
    settings = options.mode == "iof", options.of_boxes2, unit.radians * unit.direction
    run_rows(box_iou_rotated_backward, threads, 128 if options.aligned else 16, grad_output, *arrays, *settings)


@kernel
def box_iou_rotated_backward(
    first: int,
    last: int,
    grad_output: HostArray,  # (B, own, others)
    own: BoxTable,
    others: BoxTable,
    grad_boxes: HostArray,  # (B * own * 5,)
    is_iof: bool,
    of_boxes2: bool,
    angle_scale: float,  # from the caller's angles to clockwise radians
) -> None:
    """A job is one own box. Its gradient is summed along its own axes, and turned at the end."""
    _, rows, columns = grad_output.shape
    for row in range(first, last):
        poll_interrupt()
        image, box = row // rows, box_at(own, row)
        u = v = width = height = angle = 0.0
        for start in range(0, columns, LANES):
            near = lanes_near(own, row, others, image * columns + start, columns - start)
            while near:
                column, near = start + lowest_bit(near), near & (near - 1)
                grad = grad_output[np.uint64(image), np.uint64(row - image * rows), np.uint64(column)]
                if grad != 0:
                    terms = _gradient(box, box_at(others, image * columns + column), grad, is_iof, of_boxes2)
                    u, v, angle = u + terms[0], v + terms[1], angle + terms[4]
                    width, height = width + terms[2], height + terms[3]
        at = advance(address(grad_boxes), 5 * row)
        at[0], at[1] = u * box.cos - v * box.sin, u * box.sin + v * box.cos
        at[2], at[3], at[4] = width, height, angle * angle_scale


@helper
def _gradient(own: RotatedBox, other: RotatedBox, grad: Real, is_iof: bool, of_boxes2: bool) -> tuple[float, ...]:
    """One pair's terms, for the own box's centre along its axes, its sides and its angle."""
    area = intersection(own, other, grad)
    if not (own.area > 0 and other.area > 0):
        return 0.0, 0.0, 0.0, 0.0, 0.0
    whole = (other.area if of_boxes2 else own.area) if is_iof else own.area + other.area - area
    by_area = 0.0 if is_iof and of_boxes2 else -grad * (area / whole) / whole
    by_intersection = grad / whole if is_iof else grad / whole - by_area

    pose = pose_of(own, other, own.area)  # in float64, since nearly parallel edges cross at a point that rounding moves
    cos, sin, x, y = pose.cos, pose.sin, own.half_width, own.half_height
    top, top_moment = _inside(pose, x, (-y * sin, -y * cos), (cos, -sin))
    right, right_moment = _inside(pose, y, (x * cos, -x * sin), (sin, cos))
    bottom, bottom_moment = _inside(pose, x, (y * sin, y * cos), (-cos, sin))
    left, left_moment = _inside(pose, y, (-x * cos, x * sin), (-sin, -cos))
    if area == 0 and top + right + bottom + left == 0:  # they are apart, and `grad` may be infinite
        return 0.0, 0.0, 0.0, 0.0, 0.0
    return (
        by_intersection * (right - left),
        by_intersection * (bottom - top),
        by_intersection * 0.5 * (left + right) + by_area * 2 * y,
        by_intersection * 0.5 * (top + bottom) + by_area * 2 * x,
        -by_intersection * (top_moment + right_moment + bottom_moment + left_moment),
    )


@inlined
def _inside(
    pose: Pose, reach: float, middle: tuple[float, float], direction: tuple[float, float]
) -> tuple[float, float]:
    """The length and moment of an edge's part in the other box. Its middle and direction are on that box's axes."""
    span = -reach, reach, 1.0
    span = _between(span, pose.left - middle[0], pose.right - middle[0], direction[0])
    start, stop, weight = _between(span, pose.top - middle[1], pose.bottom - middle[1], direction[1])
    length = weight * (stop - start) if start < stop else 0.0
    return length, length * 0.5 * (start + stop) if start < stop else 0.0


@inlined
def _between(span: tuple[float, float, float], low: float, high: float, step: float) -> tuple[float, float, float]:
    """Narrow an edge's `(start, stop, weight)` to the `t` for which `t * step` is between `low` and `high`."""
    start, stop, weight = span
    if abs(step) < MIN_SINE:
        return start, stop, weight if low < 0 < high else 0.5 * weight if low <= 0 <= high else 0.0
    one, another = low / step, high / step
    return max(start, min(one, another)), min(stop, max(one, another)), weight
