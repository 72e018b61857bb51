"""NMS in stock operations, on shapes that do not depend on the data."""

import math
from typing import Any, NamedTuple

from regionops.core.namespace import Array, Namespace
from regionops.core.sizes import known
from regionops.ops.common.arguments import is_absent
from regionops.ops.nms.shapes import MAX_BOXES, NmsOptions, SoftOptions

_PAIRS_PER_STEP = 2**23
_MOST_BOXES_PER_STEP = 128


class Box(NamedTuple):
    x1: Array
    y1: Array
    x2: Array
    y2: Array
    area: Array


def nms(options: NmsOptions, xp: Namespace, boxes: Array, scores: Array, classes: Array = None) -> tuple[Array, Array]:
    classes = None if classes is None else classes[None]
    indices, counts = _select(options, xp, boxes[None], scores[None], classes, None, xp.shape(scores)[0])
    return indices[0], counts[0]


batched_nms = nms


def padded_nms(
    options: NmsOptions, xp: Namespace, boxes: Array, scores: Array, classes: Array, counts: Array
) -> tuple[Array, Array]:
    classes, counts = (None if is_absent(array.shape) else array for array in (classes, counts))
    return _select(options, xp, boxes, scores, classes, counts, options.max_output)


def _select(
    options: NmsOptions, xp: Namespace, boxes: Array, scores: Array, classes: Array, counts: Array, width: Any
) -> tuple[Array, Array]:
    return suppress(options, xp, boxes, classes, candidates(options, xp, scores, counts), width)


def candidates(options: NmsOptions, xp: Namespace, scores: Array, counts: Array) -> Array:
    """Each row's order, with -1 for the boxes that take no part."""
    order = rank(xp, scores)
    if counts is not None:
        order = xp.where(order < xp.astype(counts, "int64")[:, None], order, -1)
    if options.score_threshold is not None:
        passes = xp.take_along(scores > options.score_threshold, xp.clip(order, 0))
        order = xp.where(passes, order, -1)
    return order


def rank(xp: Namespace, scores: Array) -> Array:
    """Each row's order. The frameworks' sorts disagree about NaN and -0, and so see neither."""
    is_nan = xp.isnan(scores)
    order = xp.argsort(xp.where(is_nan | xp.equal(scores, 0), 0, -scores))
    return xp.astype(xp.take_along(order, _set_first(xp, ~xp.take_along(is_nan, order))), "int64")


def suppress(
    options: NmsOptions, xp: Namespace, boxes: Array, classes: Array, order: Array, width: Any
) -> tuple[Array, Array]:
    """Greedy NMS of the boxes that `order` lists, in which -1 stands for none: `width` indices a row, and counts.

    A step settles the next boxes that are still alive among themselves, and then strikes all that they suppress.
    """
    images, count = xp.shape(order)
    step = _MOST_BOXES_PER_STEP
    if known(images, count):
        step = max(1, min(step, _PAIRS_PER_STEP // max(images * count, 1)))
    limit = MAX_BOXES if options.max_output is None else options.max_output

    def in_order(array: Array) -> Array:
        """With one box more, so that no axis is empty."""
        return padded(xp, xp.take_along(array, xp.clip(order, 0)), 0)

    box = _corners(xp, in_order(boxes), options.pixel_offset)
    classes = None if classes is None else in_order(classes)
    order = padded(xp, order, -1)
    places = xp.arange(count + 1, order)[None]

    def beats(rows: Array, columns: Array = None) -> Array:
        """`(images, rows, columns)`. Without `columns`, all boxes."""

        def sides(array: Array) -> tuple[Array, Array]:
            others = array if columns is None else xp.take_along(array, columns)
            return xp.take_along(array, rows)[:, :, None], others[:, None]

        first, second = zip(*map(sides, box), strict=True)
        flags = _iou(xp, Box(*first), Box(*second), options.pixel_offset) > options.iou_threshold
        if classes is not None:
            own, others = sides(classes)
            flags = flags & xp.equal(own, others)
        return flags & (rows[:, :, None] < (places if columns is None else columns)[:, None])

    def unfinished(state: tuple[Array, Array]) -> Array:
        alive, waiting = state
        return xp.any(waiting, 1) & (_count(xp, alive & ~waiting) < limit)

    def advance(state: tuple[Array, Array]) -> tuple[Array, Array]:
        alive, waiting = state
        rows = xp.astype(_set_first(xp, waiting)[:, :step], "int64")
        entered = xp.take_along(waiting, rows)
        kept = _settle(xp, entered, beats(rows, rows))
        alive = alive & ~xp.any(kept[:, :, None] & beats(rows), 1)
        return alive, waiting & alive & entered[:, -1:] & (places > rows[:, -1:])

    alive, _ = xp.repeat_while(unfinished, advance, (order >= 0, order >= 0))
    return survivors(xp, order, alive, limit, width)


def survivors(xp: Namespace, order: Array, alive: Array, limit: int, width: Any) -> tuple[Array, Array]:
    """The first `limit` entries of each `padded` order that are alive: `width` indices a row, and counts."""
    counts = xp.clip(_count(xp, alive), None, limit)
    slots = xp.arange(width, order)
    # The extra box is never alive and so stays last. Its -1 is the padding.
    kept_first, last = xp.take_along(order, _set_first(xp, alive)), xp.number(xp.shape(order)[1] - 1, order)
    return xp.take_along(kept_first, xp.where(slots < counts[:, None], slots, last)), counts


def _settle(xp: Namespace, entered: Array, beats: Array) -> Array:
    """Which boxes are kept. Every round gets at least one more of them right for good."""

    def advance(state: tuple[Array, Array]) -> tuple[Array, Array]:
        kept = entered & ~xp.any(state[0][:, :, None] & beats, 1)
        return kept, kept ^ state[0]

    return xp.repeat_while(lambda state: state[1], advance, (entered, entered))[0]


def soft_nms(options: SoftOptions, xp: Namespace, boxes: Array, scores: Array) -> tuple[Array, Array, Array]:
    limit = MAX_BOXES if options.max_output is None else options.max_output
    box = _corners(xp, padded(xp, boxes[None], 0)[0], options.pixel_offset)
    count, scores = xp.shape(scores)[0], padded(xp, scores[None], 0)[0]
    none = xp.full((1,), 0, "int64", scores)
    places = xp.arange(count + 1, none)

    def without_low_scores(waiting: Array, current: Array) -> Array:
        return waiting if options.score_threshold is None else waiting & ~(current < options.score_threshold)

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        waiting, picks, current, indices, decayed = state
        numbers = xp.where(waiting & ~xp.isnan(current), current, -math.inf)
        is_best = waiting & xp.equal(current, xp.take(numbers, xp.argmax(numbers, 0)[None]))
        pick = xp.astype(xp.argmax(xp.astype(waiting, "int32") + xp.astype(is_best, "int32"), 0)[None], "int64")
        happens = unfinished(state)
        written = happens & xp.equal(places, picks)
        indices, decayed = xp.where(written, pick, indices), xp.where(written, xp.take(current, pick), decayed)

        iou = _iou(xp, Box(*(xp.take(column, pick) for column in box)), box, options.pixel_offset)
        if options.method == "gaussian":
            weights = xp.where(xp.isnan(iou), 1, xp.exp(-(iou * iou) / options.sigma))
        else:
            weights = xp.where(iou >= options.iou_threshold, 1 - iou, 1)
        current = current * xp.astype(weights, xp.dtype(current))
        waiting = without_low_scores(waiting & ~xp.equal(places, pick), current)
        return waiting, picks + xp.astype(happens, "int64"), current, indices, decayed

    def unfinished(state: tuple[Array, ...]) -> Array:
        return xp.any(state[0], 0) & (state[1] < limit)

    blank = xp.full((count + 1,), -1, "int64", scores), xp.full((count + 1,), 0, xp.dtype(scores), scores)
    waiting = without_low_scores(places < places[-1], scores)
    _, picks, _, indices, decayed = xp.repeat_while(unfinished, advance, (waiting, none, scores, *blank))
    return indices[:-1], decayed[:-1], picks[0]


def padded(xp: Namespace, array: Array, value: float) -> Array:
    """With one more entry on axis 1."""
    images, _, *rest = xp.shape(array)
    return xp.concatenate([array, xp.full((images, 1, *rest), value, xp.dtype(array), array)], 1)


def _corners(xp: Namespace, boxes: Array, offset: int) -> Box:
    x1, y1, x2, y2 = (boxes[..., column] for column in range(4))
    area = (x2 - x1 + offset) * (y2 - y1 + offset)
    return Box(x1, y1, x2, y2, xp.where(xp.isfinite(area), area, math.nan))


def _iou(xp: Namespace, one: Box, other: Box, offset: int) -> Array:
    width = xp.clip(xp.minimum(one.x2, other.x2) - xp.maximum(one.x1, other.x1) + offset, 0)
    height = xp.clip(xp.minimum(one.y2, other.y2) - xp.maximum(one.y1, other.y1) + offset, 0)
    shared = width * height
    return xp.divide(shared, one.area + other.area - shared)


def _set_first(xp: Namespace, flags: Array) -> Array:
    """The places of each row's set flags, and then the others."""
    return xp.argsort(xp.astype(~flags, "float32"))


def _count(xp: Namespace, flags: Array) -> Array:
    return xp.sum(xp.astype(flags, "int64"), 1)
