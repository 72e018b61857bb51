"""NMS around ONNX's `NonMaxSuppression`.

That operator leaves ties and NaN scores open, so it gets boxes that are already in order, with scores that count down.
"""

import math
from typing import Any

from regionops.core.namespace import Array, Graph
from regionops.ops.common.arguments import is_absent, is_integer
from regionops.ops.nms.portable import candidate_order, kept_indices, pad_by_one
from regionops.ops.nms.shapes import MAX_BOXES, BatchedInputs, GreedyOptions, Inputs, Outputs, PaddedInputs


def nms(options: GreedyOptions, graph: Graph, x: Inputs[Array] | BatchedInputs[Array]) -> Outputs[Array]:
    classes = x.idxs[None] if isinstance(x, BatchedInputs) else None
    order = candidate_order(options, graph, x.scores[None], None)
    indices, counts = suppress(options, graph, x.boxes[None], classes, order, graph.shape(x.scores)[0])
    return Outputs(indices[0], counts[0])


batched_nms = nms


def padded_nms(options: GreedyOptions, graph: Graph, x: PaddedInputs[Array]) -> Outputs[Array]:
    classes, box_counts = (None if is_absent(array.shape) else array for array in (x.idxs, x.counts))
    order = candidate_order(options, graph, x.scores, box_counts)
    return suppress(options, graph, x.boxes, classes, order, options.max_output)


def suppress(
    options: GreedyOptions, graph: Graph, boxes: Array, classes: Array, order: Array, width: Any
) -> Outputs[Array]:
    """As `portable.suppress`."""
    if options.iou_threshold < 0:
        raise graph.refusal(f"iou_threshold must not be negative, got {options.iou_threshold}")
    limit = MAX_BOXES if options.max_output is None else options.max_output

    def by_rank(array: Array) -> Array:
        return graph.take_along(pad_by_one(graph, array, 0), graph.clip(order, 0))

    order = pad_by_one(graph, order, -1)
    images, count = graph.shape(order)
    # Candidates score 1 or more, and the others 0, which is below the operator's score threshold of 0.5.
    countdown = graph.astype(graph.where(order < 0, 0, count - graph.arange(count, order)), "float32")
    boxes, scores = by_rank(boxes), countdown[:, None]
    if classes is not None:
        boxes, classes = _without_nan_classes(graph, boxes, by_rank(classes))
        scores = _scores_by_class(graph, countdown, classes)
    settings = (limit, "int64"), (min(options.iou_threshold, 1.0), "float32"), (0.5, "float32")
    inputs = [_as_onnx_boxes(graph, boxes, options.pixel_offset), scores]
    inputs += [graph.full((1,), value, dtype, boxes) for value, dtype in settings]
    kept = graph.node("NonMaxSuppression", inputs, (None, 3), "int64")

    # Its rows are (image, class, rank). Drop the class, and scatter the kept boxes into a mask.
    kept = graph.node("Gather", [kept, 2 * graph.arange(2, order)], (None, 2), "int64", axis=1)
    kept_scores = graph.node("GatherND", [countdown, kept], (None,), "float32")
    zeros = graph.full((images, count), 0, "float32", boxes)
    alive = graph.node("ScatterND", [zeros, kept, kept_scores], (images, count), "float32") > 0
    return kept_indices(graph, order, alive, limit, width)


def _as_onnx_boxes(graph: Graph, boxes: Array, pixel_offset: int) -> Array:
    """ONNX flips reversed boxes. So those, and boxes that are not finite, become points, which overlap nothing."""
    starts, ends = boxes[..., :2], boxes[..., 2:] + pixel_offset
    sides = ends - starts
    width, height = sides[..., :1], sides[..., 1:]
    can_overlap = (width > 0) & (height > 0) & graph.isfinite(width * height)
    return graph.where(can_overlap, graph.concatenate([starts, ends], 2), 0)


def _without_nan_classes(graph: Graph, boxes: Array, classes: Array) -> tuple[Array, Array]:
    """ONNX cannot sort NaN. A box of that class suppresses no other, and neither does one whose corners are NaN."""
    if is_integer(graph.dtype(classes)):
        return boxes, graph.astype(classes, "int64")
    is_nan = graph.isnan(classes)
    return graph.where(is_nan[..., None], math.nan, boxes), graph.where(is_nan, 0, classes)


def _scores_by_class(graph: Graph, scores: Array, classes: Array) -> Array:
    """`(B, classes, n)`, with zero where a box is of another class. Offsetting boxes by class would round them."""
    images, count = graph.shape(scores)
    dtype = graph.dtype(classes)
    unique = graph.node("Unique", [classes], (None,), dtype)
    unique = graph.node("Unsqueeze", [unique, graph.full((1,), 1, "int64", scores)], (None, 1), dtype)
    belongs = graph.node("Equal", [classes[:, None], unique], (images, None, count), "bool")
    zero = graph.full((), 0, "float32", scores)
    return graph.node("Where", [belongs, scores[:, None], zero], (images, None, count), "float32")
