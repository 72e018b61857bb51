"""NMS in stock operations, on shapes that do not depend on the data."""

import math
from typing import Any, NamedTuple

from regionops.core.namespace import Array, Namespace
from regionops.core.sizes import known
from regionops.ops.common.arguments import is_absent
from regionops.ops.common.portable import rotated
from regionops.ops.common.rotated import angle_unit
from regionops.ops.nms import shapes
from regionops.ops.nms.shapes import (
    BatchedInputs,
    GreedyOptions,
    Inputs,
    Outputs,
    PaddedInputs,
    RotatedOptions,
    SoftOptions,
    SoftOutputs,
)

_PAIRS_PER_STEP = 2**23
_ROTATED_PAIRS_PER_STEP = 2**20  # each has some fifty intermediate values
_MAX_BOXES_PER_STEP = 128


class _BoxColumns(NamedTuple):
    x1: Array
    y1: Array
    x2: Array
    y2: Array
    area: Array


def nms(options: GreedyOptions, xp: Namespace, x: Inputs[Array] | BatchedInputs[Array]) -> Outputs[Array]:
    classes = x.idxs[None] if isinstance(x, BatchedInputs) else None
    order = candidate_order(options, xp, x.scores[None], None)
    indices, counts = suppress(options, xp, x.boxes[None], classes, order, xp.shape(x.scores)[0])
    return Outputs(indices[0], counts[0])


batched_nms = nms


def padded_nms(options: GreedyOptions, xp: Namespace, x: PaddedInputs[Array]) -> Outputs[Array]:
    classes, box_counts = (None if is_absent(array.shape) else array for array in (x.idxs, x.counts))
    order = candidate_order(options, xp, x.scores, box_counts)
    return suppress(options, xp, x.boxes, classes, order, options.max_output)


def candidate_order(options: GreedyOptions, xp: Namespace, scores: Array, box_counts: Array) -> Array:
    """Each image's order, with -1 for the boxes that are beyond its count or fail the `score_threshold`."""
    order = argsort_scores(xp, scores)
    if box_counts is not None:
        order = xp.where(order < xp.astype(box_counts, "int64")[:, None], order, -1)
    if options.score_threshold is not None:
        passes = xp.take_along(scores > options.score_threshold, xp.clip(order, 0))
        order = xp.where(passes, order, -1)
    return order


def argsort_scores(xp: Namespace, scores: Array) -> Array:
    """Each image's order. The frameworks' sorts disagree about NaN and -0, and so see neither."""
    is_nan = xp.isnan(scores)
    order = xp.argsort(xp.where(is_nan | xp.equal(scores, 0), 0, -scores))
    nans_last = _true_first(xp, ~xp.take_along(is_nan, order))
    return xp.astype(xp.take_along(order, nans_last), "int64")


def suppress(
    options: GreedyOptions, xp: Namespace, boxes: Array, classes: Array, order: Array, width: Any
) -> Outputs[Array]:
    """Greedy NMS of the boxes that `order` lists, in which -1 stands for none. The indices are `(B, width)`.

    A step takes the next boxes that are still alive, and runs NMS among them. Those it keeps then suppress all others.
    """
    images, count = xp.shape(order)
    step = _MAX_BOXES_PER_STEP
    if known(images, count):
        budget = _ROTATED_PAIRS_PER_STEP if isinstance(options, RotatedOptions) else _PAIRS_PER_STEP
        step = max(1, min(step, budget // max(images * count, 1)))
    limit = shapes.MAX_BOXES if options.max_output is None else options.max_output

    def by_rank(array: Array) -> Array:
        return pad_by_one(xp, xp.take_along(array, xp.clip(order, 0)), 0)

    box: tuple[Array, ...]
    if isinstance(options, RotatedOptions):
        box = rotated.read_boxes(xp, by_rank(boxes), angle_unit(options.degrees, options.clockwise))
    else:
        box = _split_columns(xp, by_rank(boxes), options.pixel_offset)
    classes = None if classes is None else by_rank(classes)
    order = pad_by_one(xp, order, -1)
    ranks = xp.arange(count + 1, order)[None]

    def overlap_mask(rows: Array, columns: Array = None) -> Array:
        """`(B, rows, columns)`: whether a row's box, if kept, suppresses a column's. By default, columns are all."""

        def pairs(array: Array) -> tuple[Array, Array]:
            others = array if columns is None else xp.take_along(array, columns)
            return xp.expand_dims(xp.take_along(array, rows), 2), xp.expand_dims(others, 1)

        first, second = zip(*map(pairs, box), strict=True)
        if isinstance(options, RotatedOptions):
            ious = rotated.iou(xp, rotated.RotatedBox(*first), rotated.RotatedBox(*second))
        else:
            ious = _iou(xp, _BoxColumns(*first), _BoxColumns(*second), options.pixel_offset)
        mask = ious > options.iou_threshold
        if classes is not None:
            mask = mask & xp.equal(*pairs(classes))
        return mask & (xp.expand_dims(rows, 2) < xp.expand_dims(ranks if columns is None else columns, 1))

    def unfinished(state: tuple[Array, Array]) -> Array:
        alive, pending = state
        return xp.any(pending, 1) & (_count(xp, alive & ~pending) < limit)

    def advance(state: tuple[Array, Array]) -> tuple[Array, Array]:
        alive, pending = state
        rows = xp.astype(_true_first(xp, pending)[:, :step], "int64")
        is_taken = xp.take_along(pending, rows)
        kept = _decide(xp, is_taken, overlap_mask(rows, rows))
        alive = alive & ~xp.any(xp.expand_dims(kept, 2) & overlap_mask(rows), 1)
        return alive, pending & alive & is_taken[:, -1:] & (ranks > rows[:, -1:])

    alive, _ = xp.repeat_while(unfinished, advance, (order >= 0, order >= 0))
    return kept_indices(xp, order, alive, limit, width)


def kept_indices(xp: Namespace, order: Array, alive: Array, limit: int, width: Any) -> Outputs[Array]:
    """The first `limit` entries of each order that are alive. The order has been through `pad_by_one`."""
    counts = xp.clip(_count(xp, alive), None, limit)
    slots = xp.arange(width, order)
    # The extra box is never alive and so stays last. Its -1 is the padding.
    kept_first, last = xp.take_along(order, _true_first(xp, alive)), xp.number(xp.shape(order)[1] - 1, order)
    return Outputs(xp.take_along(kept_first, xp.where(slots < counts[:, None], slots, last)), counts)


def _decide(xp: Namespace, is_taken: Array, overlap_mask: Array) -> Array:
    """Which boxes are kept, by iterating to a fixed point. Every iteration gets at least one more right for good."""

    def advance(state: tuple[Array, Array]) -> tuple[Array, Array]:
        previous, _ = state
        kept = is_taken & ~xp.any(xp.expand_dims(previous, 2) & overlap_mask, 1)
        return kept, kept ^ previous

    return xp.repeat_while(lambda state: state[1], advance, (is_taken, is_taken))[0]


def soft_nms(options: SoftOptions, xp: Namespace, x: Inputs[Array]) -> SoftOutputs[Array]:
    limit = shapes.MAX_BOXES if options.max_output is None else options.max_output
    box = _split_columns(xp, pad_by_one(xp, x.boxes[None], 0)[0], options.pixel_offset)
    count, scores = xp.shape(x.scores)[0], pad_by_one(xp, x.scores[None], 0)[0]
    no_picks = xp.full((1,), 0, "int64", scores)
    positions = xp.arange(count + 1, no_picks)

    def without_low_scores(pending: Array, current: Array) -> Array:
        if options.score_threshold is None:
            return pending
        # TFLite's converter turns a negated `<` into `>=`, which would drop NaN scores.
        return pending & ((current >= options.score_threshold) | xp.isnan(current))

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        pending, picks, current, indices, decayed = state
        comparable = xp.where(pending & ~xp.isnan(current), current, -math.inf)
        is_best = pending & xp.equal(current, xp.take(comparable, xp.argmax(comparable, 0)[None]))
        # If only NaN scores are left, none is best, and the first pending box is picked.
        pick = xp.astype(xp.argmax(xp.astype(pending, "int32") + xp.astype(is_best, "int32"), 0)[None], "int64")
        is_active = unfinished(state)
        is_written = is_active & xp.equal(positions, picks)
        indices, decayed = xp.where(is_written, pick, indices), xp.where(is_written, xp.take(current, pick), decayed)

        iou = _iou(xp, _BoxColumns(*(xp.take(column, pick) for column in box)), box, options.pixel_offset)
        if options.method == "gaussian":
            weights = xp.where(xp.isnan(iou), 1, xp.exp(-(iou * iou) / options.sigma))
        else:
            weights = xp.where(iou >= options.iou_threshold, 1 - iou, 1)
        current = current * xp.astype(weights, xp.dtype(current))
        pending = without_low_scores(pending & ~xp.equal(positions, pick), current)
        return pending, picks + xp.astype(is_active, "int64"), current, indices, decayed

    def unfinished(state: tuple[Array, ...]) -> Array:
        return xp.any(state[0], 0) & (state[1] < limit)

    indices, decayed = xp.full((count + 1,), -1, "int64", scores), xp.full((count + 1,), 0, xp.dtype(scores), scores)
    pending = without_low_scores(positions < positions[-1], scores)
    _, picks, _, indices, decayed = xp.repeat_while(unfinished, advance, (pending, no_picks, scores, indices, decayed))
    return SoftOutputs(indices[:-1], decayed[:-1], picks[0])


def pad_by_one(xp: Namespace, array: Array, value: float) -> Array:
    """Append one box to each image, so that axis 1 is never empty."""
    images, _, *rest = xp.shape(array)
    return xp.concatenate([array, xp.full((images, 1, *rest), value, xp.dtype(array), array)], 1)


def _split_columns(xp: Namespace, boxes: Array, offset: int) -> _BoxColumns:
    x1, y1, x2, y2 = (boxes[..., column] for column in range(4))
    area = (x2 - x1 + offset) * (y2 - y1 + offset)
    return _BoxColumns(x1, y1, x2, y2, xp.where(xp.isfinite(area), area, math.nan))


def _iou(xp: Namespace, box: _BoxColumns, other: _BoxColumns, offset: int) -> Array:
    width = xp.clip(xp.minimum(box.x2, other.x2) - xp.maximum(box.x1, other.x1) + offset, 0)
    height = xp.clip(xp.minimum(box.y2, other.y2) - xp.maximum(box.y1, other.y1) + offset, 0)
    intersection = width * height
    return xp.divide(intersection, box.area + other.area - intersection)


def _true_first(xp: Namespace, flags: Array) -> Array:
    """The indices of each row's true flags, and then those of the others."""
    return xp.argsort(xp.astype(~flags, "float32"))


def _count(xp: Namespace, flags: Array) -> Array:
    return xp.sum(xp.astype(flags, "int64"), 1)
