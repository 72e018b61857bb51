"""Soft NMS, in one program, since each pick depends on all before it.

After a pick, one pass decays the scores and finds the best of them. Scores are held as their sort keys, and a box that
is picked or dropped gets the largest key, `removed`.
"""

import math

import triton.language as tl

from regionops.ops.common.cuda.iou import iou, load_box
from regionops.ops.common.cuda.rows import StridedRows, as_rows, row_ptrs
from regionops.ops.nms.cuda.sort import key_of, key_type, max_key, score_of
from regionops.ops.nms.shapes import Inputs, SoftOptions, SoftOutputs, max_kept
from regionops.runtime.cuda.exponential import exp
from regionops.runtime.cuda.language import divide, jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Recipe, Scalar

_BLOCK = 1024
_WARPS = 32


def soft_nms(options: SoftOptions, recipe: Recipe, x: Inputs[Buffer], out: SoftOutputs[Buffer]) -> None:
    length, is_gaussian = x.boxes.shape[0], options.method == "gaussian"
    recipe.launch(soft_nms_kernel, 1, num_warps=_WARPS)(
        as_rows(x.boxes.as_batch()),
        as_rows(x.scores.as_batch()),
        length,
        max_kept(options, length),
        Scalar(options.sigma if is_gaussian else options.iou_threshold, x.boxes.dtype),
        Scalar(-math.inf if options.score_threshold is None else options.score_threshold, x.scores.dtype),
        recipe.allocate((4, length), x.boxes.dtype),
        recipe.allocate((length,), key_type(x.scores)),
        out.indices,
        out.scores,
        out.counts,
        IS_GAUSSIAN=is_gaussian,
        OFFSET=options.pixel_offset,
        BLOCK=_BLOCK,
    )


@jit
def soft_nms_kernel(
    boxes: StridedRows,  # (1, length, 4)
    scores: StridedRows,  # (1, length)
    length: tl.tensor,
    limit: tl.tensor,
    parameter: tl.tensor,  # sigma if Gaussian, and otherwise the IoU threshold
    min_score: tl.tensor,
    table_ptr: tl.tensor,  # (4, length): scratch, for the boxes
    keys_ptr: tl.tensor,  # (length,): scratch
    indices_ptr: tl.tensor,  # (length,): the picks, padded with -1
    decayed_ptr: tl.tensor,  # (length,): their scores, padded with 0
    count_ptr: tl.tensor,  # ()
    IS_GAUSSIAN: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The only program makes up to `limit` picks. Each lane owns every `BLOCK`th box, and tracks its best."""
    pdl_wait()
    lanes = tl.arange(0, BLOCK)
    removed = max_key(tl.zeros((), keys_ptr.dtype.element_ty))
    lane_best, lane_argmin = tl.zeros((BLOCK,), removed.dtype) + removed, lanes
    for start in range(0, length, BLOCK):
        index = start + lanes
        mask = index < length
        for column in tl.static_range(4):
            coordinate = tl.load(row_ptrs(boxes, 0, index) + column * boxes.column_stride, mask)
            tl.store(table_ptr + column * length + index, coordinate, mask)
        score = tl.load(row_ptrs(scores, 0, index), mask, 0.0)
        key = tl.where(mask & ~(score < min_score), key_of(score), removed)
        tl.store(keys_ptr + index, key, mask)
        tl.store(indices_ptr + index, -1, mask)
        tl.store(decayed_ptr + index, 0.0, mask)
        lane_best, lane_argmin = tl.minimum(key, lane_best), tl.where(key < lane_best, index, lane_argmin)

    best, picks = tl.min(lane_best, 0), tl.zeros((), tl.int32)
    while (best != removed) & (picks < limit):
        tl.debug_barrier()  # threads read what others stored in the last pass
        pick = tl.min(tl.where(lane_best == best, lane_argmin, length), 0)
        tl.store(indices_ptr + picks, pick)
        tl.store(decayed_ptr + picks, score_of(best))
        picks += 1

        box = load_box(table_ptr + pick, length, pick < length)
        lane_best = tl.zeros_like(lane_best) + removed
        for start in range(0, length, BLOCK):
            index = start + lanes
            mask = index < length
            overlap = iou(box, load_box(table_ptr + index, length, mask), OFFSET)
            if IS_GAUSSIAN:
                weight = tl.where(overlap == overlap, exp(divide(-(overlap * overlap), parameter)), 1.0)
            else:
                weight = tl.where(overlap >= parameter, 1 - overlap, 1.0)
            key = tl.load(keys_ptr + index, mask, removed)
            score = score_of(key) * weight.to(decayed_ptr.dtype.element_ty)
            key = tl.where((key == removed) | (index == pick) | (score < min_score), removed, key_of(score))
            tl.store(keys_ptr + index, key, mask)
            lane_best, lane_argmin = tl.minimum(key, lane_best), tl.where(key < lane_best, index, lane_argmin)
        best = tl.min(lane_best, 0)
    tl.store(count_ptr, picks)
