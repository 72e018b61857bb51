"""NMS around ONNX's `NonMaxSuppression`.

That operator leaves ties and NaN scores open, so it gets boxes that are already in order, and their ranks as scores.
"""

import math
from typing import Any

from regionops.core.namespace import Array, Graph
from regionops.ops.common.arguments import is_absent, is_integer
from regionops.ops.nms.portable import candidates, padded, survivors
from regionops.ops.nms.shapes import MAX_BOXES, NmsOptions


def nms(options: NmsOptions, graph: Graph, boxes: Array, scores: Array, classes: Array = None) -> tuple[Array, Array]:
    classes = None if classes is None else classes[None]
    order = candidates(options, graph, scores[None], None)
    indices, counts = suppress(options, graph, boxes[None], classes, order, graph.shape(scores)[0])
    return indices[0], counts[0]


batched_nms = nms


def padded_nms(
    options: NmsOptions, graph: Graph, boxes: Array, scores: Array, classes: Array, counts: Array
) -> tuple[Array, Array]:
    classes, counts = (None if is_absent(array.shape) else array for array in (classes, counts))
    order = candidates(options, graph, scores, counts)
    return suppress(options, graph, boxes, classes, order, options.max_output)


def suppress(
    options: NmsOptions, graph: Graph, boxes: Array, classes: Array, order: Array, width: Any
) -> tuple[Array, Array]:
    """As `portable.suppress`."""
    if options.iou_threshold < 0:
        raise graph.refusal(f"iou_threshold must not be negative, got {options.iou_threshold}")
    limit = MAX_BOXES if options.max_output is None else options.max_output

    def in_order(array: Array) -> Array:
        """With one box more, so that no axis is empty."""
        return graph.take_along(padded(graph, array, 0), graph.clip(order, 0))

    order = padded(graph, order, -1)
    images, count = graph.shape(order)
    ranks = graph.astype(graph.where(order < 0, 0, count - graph.arange(count, order)), "float32")
    boxes, scores = in_order(boxes), ranks[:, None]
    if classes is not None:
        boxes, classes = _without_nan_classes(graph, boxes, in_order(classes))
        scores = _by_class(graph, ranks, classes)
    settings = (limit, "int64"), (min(options.iou_threshold, 1.0), "float32"), (0.5, "float32")
    inputs = [_comparable(graph, boxes, options.pixel_offset), scores]
    inputs += [graph.full((1,), value, dtype, boxes) for value, dtype in settings]
    kept = graph.node("NonMaxSuppression", inputs, (None, 3), "int64")

    # Its rows are (image, class, place).
    kept = graph.node("Gather", [kept, 2 * graph.arange(2, order)], (None, 2), "int64", axis=1)
    kept_ranks = graph.node("GatherND", [ranks, kept], (None,), "float32")
    blank = graph.full((images, count), 0, "float32", boxes)
    alive = graph.node("ScatterND", [blank, kept, kept_ranks], (images, count), "float32") > 0
    return survivors(graph, order, alive, limit, width)


def _comparable(graph: Graph, boxes: Array, pixel_offset: int) -> Array:
    """ONNX turns reversed boxes round. Those, and boxes that are not finite, become points, which overlap nothing."""
    starts, ends = boxes[..., :2], boxes[..., 2:] + pixel_offset
    sides = ends - starts
    width, height = sides[..., :1], sides[..., 1:]
    overlaps = (width > 0) & (height > 0) & graph.isfinite(width * height)
    return graph.where(overlaps, graph.concatenate([starts, ends], 2), 0)


def _without_nan_classes(graph: Graph, boxes: Array, classes: Array) -> tuple[Array, Array]:
    """ONNX cannot sort NaN. A box of that class meets no other, and neither does a box whose corners are NaN."""
    if is_integer(graph.dtype(classes)):
        return boxes, graph.astype(classes, "int64")
    is_nan = graph.isnan(classes)
    return graph.where(is_nan[..., None], math.nan, boxes), graph.where(is_nan, 0, classes)


def _by_class(graph: Graph, ranks: Array, classes: Array) -> Array:
    """`(images, classes, boxes)`: zero where a box is of another class. Moving classes apart would round the boxes."""
    images, count = graph.shape(ranks)
    dtype = graph.dtype(classes)
    names = graph.node("Unique", [classes], (None,), dtype)
    names = graph.node("Unsqueeze", [names, graph.full((1,), 1, "int64", ranks)], (None, 1), dtype)
    belongs = graph.node("Equal", [classes[:, None], names], (images, None, count), "bool")
    zero = graph.full((), 0, "float32", ranks)
    return graph.node("Where", [belongs, ranks[:, None], zero], (images, None, count), "float32")
