"""Hard NMS: sort each image's boxes by score, drop those that are not candidates, and run `greedy` on the rest."""

import numpy as np

from regionops.ops.common.arguments import is_absent
from regionops.ops.nms.cpu.greedy import suppress
from regionops.ops.nms.cpu.partitions import parallel_for_images, suppress_by_class
from regionops.ops.nms.cpu.sort import topk_indices
from regionops.ops.nms.shapes import BatchedInputs, GreedyOptions, Inputs, Outputs, PaddedInputs, max_kept
from regionops.runtime.cpu.casts import rounded
from regionops.runtime.cpu.memory import HostArray

# From this many boxes on, partition an image by class. With 80 classes on one thread, 24,000 boxes took as long either
# way, and 120,000 a quarter less time in partitions.
_MIN_BOXES_TO_PARTITION = 20_000
_SORTED_PER_KEPT = 8  # boxes, at the first attempt to reach a small `max_output`


def nms(options: GreedyOptions, threads: int, x: Inputs[HostArray], out: Outputs[HostArray]) -> None:
    _sort_and_suppress(options, x.boxes[None], x.scores[None], None, None, out.indices[None], out.counts[None])


def batched_nms(options: GreedyOptions, threads: int, x: BatchedInputs[HostArray], out: Outputs[HostArray]) -> None:
    num_boxes, scores = len(x.boxes), x.scores[None]
    if num_boxes < _MIN_BOXES_TO_PARTITION or max_kept(options, num_boxes) < num_boxes:
        _sort_and_suppress(options, x.boxes[None], scores, x.idxs[None], None, out.indices[None], out.counts[None])
        return
    _, num_candidates = _filter_scores(options, scores)
    suppress_by_class(options, threads, x.boxes, x.idxs, topk_indices(scores, num_candidates)[0], out)


def padded_nms(options: GreedyOptions, threads: int, x: PaddedInputs[HostArray], out: Outputs[HostArray]) -> None:
    def run(images: slice) -> None:
        boxes, scores = x.boxes[images], x.scores[images]
        classes = None if is_absent(x.idxs.shape) else x.idxs[images]
        box_counts = None if is_absent(x.counts.shape) else x.counts[images]
        _sort_and_suppress(options, boxes, scores, classes, box_counts, out.indices[images], out.counts[images])

    parallel_for_images(run, len(x.scores), x.scores.shape[1], threads)


def _sort_and_suppress(
    options: GreedyOptions,
    boxes: HostArray,  # (B, n, 4), or (B, n, 5) if they are rotated
    scores: HostArray,  # (B, n)
    classes: HostArray | None,  # (B, n)
    box_counts: HostArray | None,  # (B,): only the first so many boxes of each image are candidates
    indices: HostArray,  # (B, width)
    counts: HostArray,  # (B,)
) -> None:
    passes, num_candidates = _filter_scores(options, scores)
    # A small `max_output` is usually reached among the best few boxes, and then the others need no sorting.
    limit = max_kept(options, num_candidates)
    if 4 * _SORTED_PER_KEPT * limit < num_candidates:
        order = _candidate_order(scores, _SORTED_PER_KEPT * limit, passes, box_counts)
        suppress(options, boxes, classes, order, indices, counts)
        if counts.min() == limit:
            return
    order = _candidate_order(scores, num_candidates, passes, box_counts)
    suppress(options, boxes, classes, order, indices, counts)


def _filter_scores(options: GreedyOptions, scores: HostArray) -> tuple[HostArray | None, int]:
    """Which boxes pass the `score_threshold` if there is one, and the most that do in any image."""
    if options.score_threshold is None:
        return None, scores.shape[1]
    passes = scores > rounded(options.score_threshold, scores.dtype)
    return passes, int(np.count_nonzero(passes, 1).max())


def _candidate_order(scores: HostArray, k: int, passes: HostArray | None, box_counts: HostArray | None) -> HostArray:
    """The indices of each image's `k` best boxes, with -1 for those that are not candidates."""
    order = topk_indices(scores, k)
    if passes is not None:
        order[~np.take_along_axis(passes, order, 1)] = -1
    if box_counts is not None:
        order[order >= box_counts[:, None]] = -1
    return order
