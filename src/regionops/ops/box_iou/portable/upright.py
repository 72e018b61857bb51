"""`box_iou`."""

import math
from typing import NamedTuple

from regionops.core.namespace import Array, Namespace
from regionops.ops.box_iou.portable.pairs import as_pairs, sum_pairs
from regionops.ops.box_iou.shapes import (
    ASPECT_WEIGHT,
    EPSILON,
    BackwardInputs,
    Grads,
    Inputs,
    Outputs,
    UprightBackwardOptions,
    UprightOptions,
)

_Options = UprightOptions | UprightBackwardOptions


class _Axis(NamedTuple):
    """The lengths of a pair of boxes along one axis."""

    own: Array
    other: Array
    overlap: Array
    hull: Array
    distance: Array  # from the other's centre to the own one's


def forward(options: UprightOptions, xp: Namespace, x: Inputs[Array]) -> Outputs[Array]:
    first, second = as_pairs(options, xp, x.boxes1, x.boxes2)
    output = _overlap(options, xp, first, second)
    if xp.derivative_order(x.boxes1, False) or xp.derivative_order(x.boxes2, False):
        is_finite = xp.isfinite(output)
        finite = _overlap(options, xp, *(_unit_box_unless(xp, is_finite, boxes) for boxes in (first, second)))
        output = xp.where(is_finite, finite, xp.detach(output))
    return Outputs(output)


def backward(options: UprightBackwardOptions, xp: Namespace, x: BackwardInputs[Array]) -> Grads[Array]:
    pair = as_pairs(options, xp, x.boxes1, x.boxes2)
    is_finite = xp.isfinite(_overlap(options, xp, *pair))
    own, other = [_unit_box_unless(xp, is_finite, boxes) for boxes in (pair[::-1] if options.of_boxes2 else pair)]
    axes = across, down = _axes(options, xp, own, other)
    intersection, union = _intersection_and_union(xp, across, down)
    iou, mode = intersection / union, options.mode

    # The derivatives by the intersection and the own area, and then for each axis by its lengths.
    by_hull: list[Array] = [0, 0]
    by_distance = by_own = by_hull
    if mode == "iof":
        area = across.other * down.other if options.of_boxes2 else across.own * down.own
        by_intersection, by_area = 1 / area, 0 if options.of_boxes2 else -intersection / area / area
    else:
        by_area = -iou / union
        if mode == "giou":
            hull = across.hull * down.hull
            by_area, by_hull = by_area + 1 / hull, [-union / hull / axis.hull for axis in axes]
        by_intersection = 1 / union - by_area
    if mode in ("diou", "ciou"):
        distance, diagonal = _squared_distance_and_diagonal(across, down)
        by_hull = [2 * distance / diagonal / diagonal * axis.hull for axis in axes]
        by_distance = [-2 * axis.distance / diagonal for axis in axes]
    if mode == "ciou":
        difference, alpha = _aspect_difference_and_alpha(xp, across, down, iou)
        factor = -2 * ASPECT_WEIGHT * alpha * difference / (across.own * across.own + down.own * down.own)
        by_own = [factor * down.own, -factor * across.own]

    starts, ends = [], []
    for index, (axis, crossing) in enumerate((axes, axes[::-1])):
        overlap = xp.where(axis.overlap > 0, by_intersection * crossing.overlap, 0)
        hull = by_hull[index]
        length = by_area * crossing.own + by_own[index]
        inner_start = _step(xp, own[..., index] - other[..., index])
        inner_end = _step(xp, other[..., index + 2] - own[..., index + 2])
        starts.append(by_distance[index] / 2 - (length + overlap * inner_start + hull * (1 - inner_start)))
        ends.append(by_distance[index] / 2 + (length + overlap * inner_end + hull * (1 - inner_end)))
    grad_output = xp.where(is_finite, x.grad_output, 0)
    return sum_pairs(options, xp, [grad_output * column for column in (*starts, *ends)])


def _overlap(options: _Options, xp: Namespace, first: Array, second: Array) -> Array:
    across, down = _axes(options, xp, first, second)
    intersection, union = _intersection_and_union(xp, across, down)
    if options.mode == "iof":
        return xp.where(xp.isnan(union), math.nan, xp.divide(intersection, across.own * down.own))
    iou = xp.divide(intersection, union)
    if options.mode == "iou":
        return iou
    if options.mode == "giou":
        hull = across.hull * down.hull
        return iou - (hull - union) / hull
    distance, diagonal = _squared_distance_and_diagonal(across, down)
    if options.mode == "diou":
        return iou - distance / diagonal
    difference, alpha = _aspect_difference_and_alpha(xp, across, down, iou)
    return iou - distance / diagonal - alpha * (ASPECT_WEIGHT * (difference * difference))


def _axes(options: _Options, xp: Namespace, own: Array, other: Array) -> tuple[_Axis, _Axis]:
    def length(start: Array, end: Array) -> Array:
        return end - start + 1 if options.pixel_offset else end - start

    def axis(index: int) -> _Axis:
        start, end, other_start, other_end = (boxes[..., index + side] for boxes in (own, other) for side in (0, 2))
        overlap = length(xp.maximum(start, other_start), xp.minimum(end, other_end))
        overlap = xp.where(overlap > 0, overlap, 0)  # boxes that only touch get no gradient from it
        hull = xp.clip(length(xp.minimum(start, other_start), xp.maximum(end, other_end)), 0)
        distance = (start + end) / 2 - (other_start + other_end) / 2
        return _Axis(length(start, end), length(other_start, other_end), overlap, hull, distance)

    return axis(0), axis(1)


def _intersection_and_union(xp: Namespace, across: _Axis, down: _Axis) -> tuple[Array, Array]:
    """The union is NaN if an area is not finite."""
    intersection = across.overlap * down.overlap
    own, other = (
        xp.where(xp.isfinite(area), area, math.nan) for area in (across.own * down.own, across.other * down.other)
    )
    return intersection, own + other - intersection


def _squared_distance_and_diagonal(across: _Axis, down: _Axis) -> tuple[Array, Array]:
    distance = across.distance * across.distance + down.distance * down.distance
    return distance, across.hull * across.hull + down.hull * down.hull + EPSILON


def _aspect_difference_and_alpha(xp: Namespace, across: _Axis, down: _Axis, iou: Array) -> tuple[Array, Array]:
    def angle(width: Array, height: Array) -> Array:
        """`atan(width / height)`, in a form that has a derivative where the height is 0."""
        is_flipped = height < 0
        turn = xp.atan2(xp.where(is_flipped, -width, width), xp.where(is_flipped, -height, height))
        return xp.where(xp.equal(width, 0) & xp.equal(height, 0), math.nan, turn)

    difference = angle(across.own, down.own) - angle(across.other, down.other)
    v = ASPECT_WEIGHT * (difference * difference)
    # `abs` keeps a compiler from adding the two constants first, which would round the small one away.
    return difference, xp.detach(v / (xp.abs(1 - iou) + v + EPSILON))


def _step(xp: Namespace, value: Array) -> Array:
    """1 above zero, 0 below, and a half at it."""
    return (xp.astype(value > 0, xp.dtype(value)) + xp.astype(value >= 0, xp.dtype(value))) / 2


def _unit_box_unless(xp: Namespace, is_finite: Array, boxes: Array) -> Array:
    """A box for each pair. Those of a pair without a result are replaced, since 0 times their derivative is NaN."""
    unit = xp.astype(xp.arange(4, boxes) > 1.5, xp.dtype(boxes))
    return xp.where(xp.expand_dims(is_finite, len(is_finite.shape)), boxes, unit)
