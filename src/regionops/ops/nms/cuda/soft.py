"""Soft NMS, as one program: each pick depends on all before it. A pass decays the scores and finds the best of them."""

import math

import triton.language as tl

from regionops.ops.common.cuda.iou import iou, load_box
from regionops.ops.nms.cuda.arrays import Rows, as_rows, entries
from regionops.ops.nms.cuda.sort import key_of, key_type, last_key, score_of
from regionops.ops.nms.shapes import SoftOptions, most_kept
from regionops.runtime.cuda.exponential import exp
from regionops.runtime.cuda.language import divide, jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Recipe, Scalar

_BLOCK = 1024
_WARPS = 32


def soft_nms(
    options: SoftOptions, recipe: Recipe, boxes: Buffer, scores: Buffer, indices: Buffer, decayed: Buffer, count: Buffer
) -> None:
    length, is_gaussian = boxes.shape[0], options.method == "gaussian"
    scratch = recipe.allocate((4, length), boxes.dtype), recipe.allocate((length,), key_type(scores))
    parameter = Scalar(options.sigma if is_gaussian else options.iou_threshold, boxes.dtype)
    floor = Scalar(-math.inf if options.score_threshold is None else options.score_threshold, scores.dtype)
    recipe.launch(pick_and_decay, 1, num_warps=_WARPS)(
        *(as_rows(boxes.as_batch()), as_rows(scores.as_batch()), length, most_kept(options, length), parameter, floor),
        *(*scratch, indices, decayed, count),
        IS_GAUSSIAN=is_gaussian,
        OFFSET=options.pixel_offset,
        BLOCK=_BLOCK,
    )


@jit
def pick_and_decay(
    boxes: Rows,
    scores: Rows,
    length: tl.tensor,
    limit: tl.tensor,
    parameter: tl.tensor,
    floor: tl.tensor,
    table: tl.tensor,
    keys: tl.tensor,
    indices: tl.tensor,
    decayed: tl.tensor,
    count: tl.tensor,
    IS_GAUSSIAN: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Scores are held as their keys. A box that is picked or dropped has the key `gone`."""
    pdl_wait()
    lanes = tl.arange(0, BLOCK)
    gone = last_key(tl.zeros((), keys.dtype.element_ty))
    bests, winners = tl.zeros((BLOCK,), gone.dtype) + gone, lanes
    for start in range(0, length, BLOCK):
        places = start + lanes
        exists = places < length
        for column in tl.static_range(4):
            corner = tl.load(entries(boxes, 0, places) + column * boxes.column_stride, exists)
            tl.store(table + column * length + places, corner, exists)
        score = tl.load(entries(scores, 0, places), exists, 0.0)
        key = tl.where(exists & ~(score < floor), key_of(score), gone)
        tl.store(keys + places, key, exists)
        tl.store(indices + places, -1, exists)
        tl.store(decayed + places, 0.0, exists)
        bests, winners = tl.minimum(key, bests), tl.where(key < bests, places, winners)

    best, picks = tl.min(bests, 0), tl.zeros((), tl.int32)
    while (best != gone) & (picks < limit):
        # Threads read what others stored in the last pass.
        tl.debug_barrier()
        pick = tl.min(tl.where(bests == best, winners, length), 0)
        tl.store(indices + picks, pick)
        tl.store(decayed + picks, score_of(best))
        picks += 1

        box = load_box(table + pick, length, pick < length)
        bests = tl.zeros_like(bests) + gone
        for start in range(0, length, BLOCK):
            places = start + lanes
            exists = places < length
            overlap = iou(box, load_box(table + places, length, exists), OFFSET)
            if IS_GAUSSIAN:
                weight = tl.where(overlap == overlap, exp(divide(-(overlap * overlap), parameter)), 1.0)
            else:
                weight = tl.where(overlap >= parameter, 1 - overlap, 1.0)
            key = tl.load(keys + places, exists, gone)
            score = score_of(key) * weight.to(decayed.dtype.element_ty)
            key = tl.where((key == gone) | (places == pick) | (score < floor), gone, key_of(score))
            tl.store(keys + places, key, exists)
            bests, winners = tl.minimum(key, bests), tl.where(key < bests, places, winners)
        best = tl.min(bests, 0)
    tl.store(count, picks)
