"""Hard NMS: `sort` the scores, gather the `sorted_boxes`, and run `greedy` on them. No step waits for the host."""

from regionops.ops.common.arguments import is_absent
from regionops.ops.nms.cuda.greedy import suppress
from regionops.ops.nms.cuda.sort import topk_indices
from regionops.ops.nms.cuda.sorted_boxes import CandidateFilter
from regionops.ops.nms.shapes import BatchedInputs, GreedyOptions, Inputs, Outputs, PaddedInputs
from regionops.runtime.cuda.recipe import Buffer, Recipe


def nms(options: GreedyOptions, recipe: Recipe, x: Inputs[Buffer], out: Outputs[Buffer]) -> None:
    out = Outputs(out.indices.as_batch(), out.counts)
    _sort_and_suppress(options, recipe, x.boxes.as_batch(), x.scores.as_batch(), None, None, out)


def batched_nms(options: GreedyOptions, recipe: Recipe, x: BatchedInputs[Buffer], out: Outputs[Buffer]) -> None:
    out = Outputs(out.indices.as_batch(), out.counts)
    _sort_and_suppress(options, recipe, x.boxes.as_batch(), x.scores.as_batch(), x.idxs.as_batch(), None, out)


def padded_nms(options: GreedyOptions, recipe: Recipe, x: PaddedInputs[Buffer], out: Outputs[Buffer]) -> None:
    classes = None if is_absent(x.idxs.shape) else x.idxs
    box_counts = None if is_absent(x.counts.shape) else x.counts
    _sort_and_suppress(options, recipe, x.boxes, x.scores, classes, box_counts, out)


def _sort_and_suppress(
    options: GreedyOptions,
    recipe: Recipe,
    boxes: Buffer,
    scores: Buffer,
    classes: Buffer | None,
    box_counts: Buffer | None,
    out: Outputs[Buffer],
) -> None:
    threshold = options.score_threshold
    candidates = CandidateFilter(box_counts) if threshold is None else CandidateFilter(box_counts, scores, threshold)
    order = topk_indices(recipe, scores, scores.shape[1])
    suppress(recipe, options, boxes, classes, order, candidates, out.indices, out.counts)
