"""NMS with Numba: sort, and suppress."""

import numpy as np

from regionops.ops.common.arguments import is_absent
from regionops.ops.nms.cpu.batches import share_images
from regionops.ops.nms.cpu.classes import FEWEST_TO_SHARE, suppress_by_class
from regionops.ops.nms.cpu.greedy import suppress
from regionops.ops.nms.cpu.soft import soft_nms
from regionops.ops.nms.cpu.sort import rank
from regionops.ops.nms.shapes import NmsOptions, most_kept
from regionops.runtime.cpu.casts import rounded
from regionops.runtime.cpu.memory import HostArray

__all__ = ["batched_nms", "nms", "padded_nms", "soft_nms"]

_VISITED_PER_KEPT = 8


def nms(
    options: NmsOptions, thread_count: int, boxes: HostArray, scores: HostArray, indices: HostArray, count: HostArray
) -> None:
    _select(options, boxes[None], scores[None], None, None, indices[None], count[None])


def batched_nms(
    options: NmsOptions,
    thread_count: int,
    boxes: HostArray,
    scores: HostArray,
    classes: HostArray,
    indices: HostArray,
    count: HostArray,
) -> None:
    if len(boxes) < FEWEST_TO_SHARE or most_kept(options, len(boxes)) < len(boxes):
        _select(options, boxes[None], scores[None], classes[None], None, indices[None], count[None])
        return
    _, entrants = _entrants(options, scores[None])
    suppress_by_class(options, thread_count, boxes, classes, rank(scores[None], entrants)[0], indices, count)


def padded_nms(
    options: NmsOptions,
    thread_count: int,
    boxes: HostArray,
    scores: HostArray,
    classes: HostArray,
    given: HostArray,
    indices: HostArray,
    counts: HostArray,
) -> None:
    def work(part: slice) -> None:
        optional = [None if is_absent(array.shape) else array[part] for array in (classes, given)]
        _select(options, boxes[part], scores[part], optional[0], optional[1], indices[part], counts[part])

    share_images(work, len(scores), scores.shape[1], thread_count)


def _select(
    options: NmsOptions,
    boxes: HostArray,
    scores: HostArray,
    classes: HostArray | None,
    given: HostArray | None,
    indices: HostArray,
    counts: HostArray,
) -> None:
    passes, entrants = _entrants(options, scores)
    # A small `max_output` is usually reached among the best few, and then the others need no sorting.
    limit = most_kept(options, entrants)
    if 4 * _VISITED_PER_KEPT * limit < entrants:
        suppress(options, boxes, classes, _order(scores, _VISITED_PER_KEPT * limit, passes, given), indices, counts)
        if counts.min() == limit:
            return
    suppress(options, boxes, classes, _order(scores, entrants, passes, given), indices, counts)


def _entrants(options: NmsOptions, scores: HostArray) -> tuple[HostArray | None, int]:
    """Which boxes pass the `score_threshold` if there is one, and the most that do in an image."""
    if options.score_threshold is None:
        return None, scores.shape[1]
    passes = scores > rounded(options.score_threshold, scores.dtype)
    return passes, int(np.count_nonzero(passes, 1).max())


def _order(scores: HostArray, best: int, passes: HostArray | None, given: HostArray | None) -> HostArray:
    """Each image's best boxes, with -1 for those that take no part."""
    order = rank(scores, best)
    if passes is not None:
        order[~np.take_along_axis(passes, order, 1)] = -1
    if given is not None:
        order[order >= given[:, None]] = -1
    return order
