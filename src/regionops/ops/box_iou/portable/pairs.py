"""Lining boxes up as pairs, and summing the pairs' gradients."""

from collections.abc import Sequence

from regionops.core.namespace import Array, Namespace
from regionops.ops.box_iou.shapes import AnyOptions, BackwardOptions, Grads


def as_pairs(options: AnyOptions, xp: Namespace, boxes1: Array, boxes2: Array) -> tuple[Array, Array]:
    """Views whose columns broadcast to the shape of the result."""
    if options.aligned:
        return boxes1, boxes2
    rank = len(boxes1.shape)
    return xp.expand_dims(boxes1, rank - 1), xp.expand_dims(boxes2, rank - 2)


def sum_pairs(options: BackwardOptions, xp: Namespace, columns: Sequence[Array]) -> Grads[Array]:
    """From each column's gradient for each pair."""
    if not options.aligned:
        columns = [xp.sum(column, -2 if options.of_boxes2 else -1) for column in columns]
    return Grads(xp.concatenate([xp.expand_dims(column, len(column.shape)) for column in columns], -1))
