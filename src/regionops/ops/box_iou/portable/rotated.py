"""`box_iou_rotated`."""

import math

from regionops.core.namespace import Array, Namespace
from regionops.ops.box_iou.portable.pairs import as_pairs, sum_pairs
from regionops.ops.box_iou.shapes import BackwardInputs, Grads, Inputs, Outputs, RotatedBackwardOptions, RotatedOptions
from regionops.ops.common.portable.rotated import RotatedBox, intersection, pose_of, read_boxes, union
from regionops.ops.common.rotated import MIN_AREA, MIN_SINE, AngleUnit, angle_unit

_GAUSS_NODES = 0.5 - math.sqrt(1 / 12), 0.5 + math.sqrt(1 / 12)


def forward(options: RotatedOptions, xp: Namespace, x: Inputs[Array]) -> Outputs[Array]:
    unit, pair = angle_unit(options.degrees, options.clockwise), as_pairs(options, xp, x.boxes1, x.boxes2)
    first, second = (read_boxes(xp, boxes, unit) for boxes in pair)
    area = _intersection(xp, unit, pair, (first, second), in_backward=False)
    whole = first.area if options.mode == "iof" else union(xp, first, second, area)
    is_finite = xp.isfinite(first.area + second.area)
    output = xp.divide(xp.where(is_finite, area, 0), xp.where(is_finite, xp.clip(whole, MIN_AREA), 1))
    return Outputs(xp.where(is_finite, output, math.nan))


def backward(options: RotatedBackwardOptions, xp: Namespace, x: BackwardInputs[Array]) -> Grads[Array]:
    unit, pair = angle_unit(options.degrees, options.clockwise), as_pairs(options, xp, x.boxes1, x.boxes2)
    first, second = (read_boxes(xp, boxes, unit) for boxes in pair)
    area = _intersection(xp, unit, pair, (first, second), in_backward=True)
    whole = first.area if options.mode == "iof" else union(xp, first, second, area)
    own, other = (second, first) if options.of_boxes2 else (first, second)
    slopes = _intersection_gradient(xp, unit, own, other)
    # Boxes that are apart pass nothing on, even of an infinite gradient. A tiny area may round to 0, unlike its edges.
    overlaps = (first.area > 0) & (second.area > 0) & ((area > 0) | (slopes[2] + slopes[3] > 0))
    area, whole = xp.where(overlaps, area, 0), xp.where(overlaps, whole, 1)

    scale, overlap = xp.where(overlaps, x.grad_output, 0) / whole, area / whole
    by_intersection = scale if options.mode == "iof" else scale * (1 + overlap)
    columns = [by_intersection * slope for slope in slopes]
    if options.mode == "iou" or not options.of_boxes2:
        columns[2] = columns[2] - scale * overlap * (2 * own.half_height)
        columns[3] = columns[3] - scale * overlap * (2 * own.half_width)
    return sum_pairs(options, xp, columns)


def _intersection(
    xp: Namespace, unit: AngleUnit, pair: tuple[Array, Array], boxes: tuple[RotatedBox, RotatedBox], in_backward: bool
) -> Array:
    """The common area, in a form that the framework can differentiate.

    Differentiating the area's own formula would give noise for boxes that are nearly parallel. So the area is a
    constant, plus the integral of the closed-form gradient from where the boxes are to where they move. That adds zero,
    and Gauss's rule with n nodes gives it the right derivatives up to order 2n. The first order needs no integral.
    """
    orders = [xp.derivative_order(each, in_backward) for each in pair]
    if not any(orders):
        return intersection(xp, *boxes)
    fixed = [RotatedBox(*map(xp.detach, box)) for box in boxes]
    total, have_area = intersection(xp, *fixed), (fixed[0].area > 0) & (fixed[1].area > 0)
    moves = [xp.where(xp.isfinite(each), each - xp.detach(each), 0) for each in pair]
    nodes = (0,) if sum(orders) == 1 else (0.5,) if sum(orders) == 2 else _GAUSS_NODES
    for node in nodes:
        moved = [
            read_boxes(xp, xp.detach(each) + node * move, unit) if node and order else box
            for each, move, order, box in zip(pair, moves, orders, fixed, strict=True)
        ]
        for own in [index for index in (0, 1) if orders[index]]:
            for column, slope in enumerate(_intersection_gradient(xp, unit, moved[own], moved[1 - own])):
                total = total + xp.where(have_area, slope, 0) * moves[own][..., column] / len(nodes)
    return total


def _intersection_gradient(xp: Namespace, unit: AngleUnit, own: RotatedBox, other: RotatedBox) -> list[Array]:
    """By the own box's `(cx, cy, w, h, angle)`."""
    left, top, right, bottom, cos, sin = pose_of(xp, own, other)

    def inside(reach: Array, x: Array, y: Array, dx: Array, dy: Array) -> tuple[Array, Array]:
        """The length and moment of an edge's part in the other box, from its middle and direction on those axes."""
        start, stop, weight = -reach, reach, 1
        for low, high, step in (left - x, right - x, dx), (top - y, bottom - y, dy):
            is_parallel = xp.abs(step) < MIN_SINE
            one, another = (bound / xp.where(is_parallel, 1, step) for bound in (low, high))
            # Not `maximum`, whose tangent in PyTorch 2.5 loses digits to that of the loser, which here may be huge.
            enters, leaves = xp.where(step > 0, one, another), xp.where(step > 0, another, one)
            start = xp.where(~is_parallel & (enters > start), enters, start)
            stop = xp.where(~is_parallel & (leaves < stop), leaves, stop)
            within = xp.astype((low < 0) & (high > 0), xp.dtype(x)) + xp.astype((low <= 0) & (high >= 0), xp.dtype(x))
            weight = weight * xp.where(is_parallel, within / 2, 1)
        start, stop = (xp.where(start < stop, end, 0) for end in (start, stop))
        return weight * (stop - start), weight * (stop - start) * (stop + start) / 2

    width, height = own.half_width, own.half_height
    top_length, top_moment = inside(width, -height * sin, -height * cos, cos, -sin)
    right_length, right_moment = inside(height, width * cos, -width * sin, sin, cos)
    bottom_length, bottom_moment = inside(width, height * sin, height * cos, -cos, sin)
    left_length, left_moment = inside(height, -width * cos, width * sin, -sin, -cos)
    by_u, by_v = right_length - left_length, bottom_length - top_length
    own_cos, own_sin = own.cos.rounded(), own.sin.rounded()
    return [
        by_u * own_cos - by_v * own_sin,
        by_u * own_sin + by_v * own_cos,
        (left_length + right_length) / 2,
        (top_length + bottom_length) / 2,
        (top_moment + right_moment + bottom_moment + left_moment) * (-unit.radians * unit.direction),
    ]
