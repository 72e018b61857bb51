"""NMS with Triton: sort, line the boxes up, and suppress. No step waits for the host."""

from regionops.ops.common.arguments import is_absent
from regionops.ops.nms.cuda.greedy import suppress
from regionops.ops.nms.cuda.soft import soft_nms
from regionops.ops.nms.cuda.sort import rank
from regionops.ops.nms.cuda.sorted_boxes import Admission
from regionops.ops.nms.shapes import NmsOptions
from regionops.runtime.cuda.recipe import Buffer, Recipe

__all__ = ["batched_nms", "nms", "padded_nms", "soft_nms"]


def nms(options: NmsOptions, recipe: Recipe, boxes: Buffer, scores: Buffer, indices: Buffer, count: Buffer) -> None:
    _select(options, recipe, boxes.as_batch(), scores.as_batch(), None, None, indices.as_batch(), count)


def batched_nms(
    options: NmsOptions, recipe: Recipe, boxes: Buffer, scores: Buffer, classes: Buffer, indices: Buffer, count: Buffer
) -> None:
    _select(options, recipe, boxes.as_batch(), scores.as_batch(), classes.as_batch(), None, indices.as_batch(), count)


def padded_nms(
    options: NmsOptions,
    recipe: Recipe,
    boxes: Buffer,
    scores: Buffer,
    classes: Buffer,
    given: Buffer,
    indices: Buffer,
    counts: Buffer,
) -> None:
    optional = [None if is_absent(array.shape) else array for array in (classes, given)]
    _select(options, recipe, boxes, scores, optional[0], optional[1], indices, counts)


def _select(
    options: NmsOptions,
    recipe: Recipe,
    boxes: Buffer,
    scores: Buffer,
    classes: Buffer | None,
    given: Buffer | None,
    indices: Buffer,
    counts: Buffer,
) -> None:
    bar = options.score_threshold
    admission = Admission(given) if bar is None else Admission(given, scores, bar)
    suppress(recipe, options, boxes, classes, rank(recipe, scores, scores.shape[1]), admission, indices, counts)
