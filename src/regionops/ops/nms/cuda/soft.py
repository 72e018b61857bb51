"""Soft NMS, in *rounds* that each make many picks.

Each pick depends on all before it, but only the best few boxes can be picked next. So the boxes are dealt out to 64
*partitions*, and a round has two phases:

1. Each partition's boxes are decayed by the last round's picks, in order. It then offers its best boxes as
   *candidates*, and gives a *bound* that none of its others can beat.
2. One program runs soft NMS on all candidates, in registers, for as long as the best of them beats every bound.

So picks and products come in the same order as on the CPU, and give the same bits. Scores are held as their sort keys,
and a box that is picked or dropped gets the largest key, `removed`. Decay raises a negative score, so among those
no bound is below 0, and a round makes only one pick.

The number of rounds depends on the data, so one launch runs them all. Its programs take *tasks* by an atomic ticket:
each round's partitions, and then its picks. A task waits only for earlier ones, which are running or done, so nothing
depends on how many programs the GPU runs at once.
"""

import math
from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.common.cuda.iou import Box, box_area, intersection_area, load_box
from regionops.ops.common.cuda.rows import StridedRows, as_rows, row_ptrs
from regionops.ops.nms.cuda.sort import key_of, key_type, max_key, score_of
from regionops.ops.nms.shapes import Inputs, SoftOptions, SoftOutputs, max_kept
from regionops.runtime.cuda.exponential import exp
from regionops.runtime.cuda.language import divide_sparse, jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Constant, Recipe, Scalar
from regionops.runtime.spec import ceil_divide

_PARTITIONS = 64
# Of each partition. H200, 12,000 clustered boxes: 1950 µs, against 2090 with twice the candidates and warps.
_CANDIDATES = 4
_BLOCK = 256
_WARPS = 4
_FINISHED = tl.constexpr(2**30)  # more tasks than any call has


class DecayRule(NamedTuple):
    parameter: Any  # sigma if Gaussian, and otherwise the IoU threshold
    min_score: Any
    is_gaussian: Any
    pixel_offset: Any


class SoftState(NamedTuple):
    keys_ptr: Any  # (length,)
    candidates_ptr: Any  # (partitions, candidates): their indices, or `length`
    bound_keys_ptr: Any  # (partitions,)
    bound_indices_ptr: Any  # (partitions,): lower indices beat a bound at the same key
    tasks_ptr: Any  # (2,): the next ticket, and how many tasks are done
    last_picks_ptr: Any  # (2,): the number of the last round's first pick, and of the one after its last
    indices_ptr: Any  # (length,): the picks, padded with -1
    scores_ptr: Any  # (length,): their decayed scores, padded with 0
    count_ptr: Any  # ()
    length: Any
    partitions: Any
    candidates: Any


def soft_nms(options: SoftOptions, recipe: Recipe, x: Inputs[Buffer], out: SoftOutputs[Buffer]) -> None:
    length, is_gaussian = x.boxes.shape[0], options.method == "gaussian"
    decay = DecayRule(
        Scalar(options.sigma if is_gaussian else options.iou_threshold, x.boxes.dtype),
        Scalar(-math.inf if options.score_threshold is None else options.score_threshold, x.scores.dtype),
        Constant(is_gaussian),
        Constant(options.pixel_offset),
    )
    state = SoftState(
        recipe.allocate((length,), key_type(x.scores)),
        recipe.allocate((_PARTITIONS, _CANDIDATES), "int32"),
        recipe.allocate((_PARTITIONS,), key_type(x.scores)),
        recipe.allocate((_PARTITIONS,), "int32"),
        recipe.allocate((2,), "int32"),
        recipe.allocate((2,), "int32"),
        *out,
        length,
        Constant(_PARTITIONS),
        Constant(_CANDIDATES),
    )
    recipe.launch(soft_nms_start_kernel, ceil_divide(max(length, 1), _BLOCK))(
        as_rows(x.scores.as_batch()), decay, state, BLOCK=_BLOCK
    )
    recipe.launch(soft_nms_rounds_kernel, _PARTITIONS, num_warps=_WARPS)(
        as_rows(x.boxes.as_batch()), decay, state, max_kept(options, length), BLOCK=_BLOCK
    )


@jit
def soft_nms_start_kernel(scores: StridedRows, decay: DecayRule, state: SoftState, BLOCK: tl.constexpr) -> None:
    """One program turns a block of scores into keys, and pads the results."""
    pdl_wait()
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = index < state.length
    score = tl.load(row_ptrs(scores, 0, index), mask, 0.0)
    keys = key_of(score)
    tl.store(state.keys_ptr + index, tl.where(score < decay.min_score, max_key(keys), keys), mask)
    tl.store(state.indices_ptr + index, -1, mask)
    tl.store(state.scores_ptr + index, 0.0, mask)
    tl.store(state.tasks_ptr + index, 0, index < 2)
    tl.store(state.last_picks_ptr + index, 0, index < 2)


@jit
def soft_nms_rounds_kernel(
    boxes: StridedRows, decay: DecayRule, state: SoftState, limit: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Each program does one task after another, until there are `limit` picks or no box is left."""
    pdl_wait()
    ticket_ptr, done_ptr = state.tasks_ptr, state.tasks_ptr + 1
    done = tl.zeros((), tl.int32)
    while done < _FINISHED:
        ticket = tl.atomic_add(ticket_ptr, 1, sem="relaxed")
        task = ticket % (state.partitions + 1)
        is_picking = task == state.partitions
        done = tl.atomic_add(done_ptr, 0, sem="acquire")
        while done < tl.where(is_picking, ticket, ticket - task):
            done = tl.atomic_add(done_ptr, 0, sem="acquire")
        if done < _FINISHED:
            tasks_done = 1
            if is_picking:
                tasks_done = tl.where(_pick_candidates(boxes, decay, state, limit), _FINISHED, 1)
            else:
                _decay_partition(boxes, decay, state, task, BLOCK)
                _offer_candidates(state, task, BLOCK)
            tl.debug_barrier()  # all threads have stored before the task counts as done
            tl.atomic_add(done_ptr, tasks_done, sem="release")


@jit
def _decay_partition(
    boxes: StridedRows, decay: DecayRule, state: SoftState, partition: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """A partition has one in every `partitions` boxes, so that sorted scores are shared out evenly too."""
    first_pick, stop_pick = tl.load(state.last_picks_ptr), tl.load(state.last_picks_ptr + 1)
    for start in range(partition, state.length, state.partitions * BLOCK):
        index = start + state.partitions * tl.arange(0, BLOCK)
        mask = index < state.length
        own, keys = _load_boxes(boxes, state, index), _load_keys(state, index)
        # Each pick's box is loaded a step ahead, and its index two.
        next_pick = _load_pick(state, first_pick, stop_pick)
        next_box, later_pick = _load_boxes(boxes, state, next_pick), _load_pick(state, first_pick + 1, stop_pick)
        for number in range(first_pick, stop_pick):
            pick, box, next_pick = next_pick, next_box, later_pick
            next_box, later_pick = _load_boxes(boxes, state, next_pick), _load_pick(state, number + 2, stop_pick)
            keys = _decayed(decay, box, own, keys, index == pick)
        tl.store(state.keys_ptr + index, keys, mask)
    tl.debug_barrier()


@jit
def _offer_candidates(state: SoftState, partition: tl.tensor, BLOCK: tl.constexpr) -> None:
    key, index = -max_key(tl.zeros((), state.keys_ptr.dtype.element_ty)), tl.full((), -1, tl.int32)
    for slot in range(state.candidates):
        key, index = _next_best(state, partition, key, index, False, BLOCK)
        tl.store(state.candidates_ptr + partition * state.candidates + slot, index)
    key, index = _next_best(state, partition, key, index, True, BLOCK)
    tl.store(state.bound_keys_ptr + partition, key)
    tl.store(state.bound_indices_ptr + partition, index)


@jit
def _next_best(
    state: SoftState,
    partition: tl.tensor,
    after_key: tl.tensor,
    after_index: tl.tensor,
    AS_BOUND: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The key and index of a partition's best box after a given one. If there is none: `removed`, and `length`."""
    removed = max_key(after_key)
    best_keys, best_indices = tl.zeros((BLOCK,), removed.dtype) + removed, tl.zeros((BLOCK,), tl.int32) + state.length
    for start in range(partition, state.length, state.partitions * BLOCK):
        index = start + state.partitions * tl.arange(0, BLOCK)
        keys = _load_keys(state, index)
        keys = tl.where(_beats(after_key, after_index, keys, index), keys, removed)
        if AS_BOUND:  # decay raises a negative score, up to 0
            keys = tl.where((keys != removed) & (score_of(keys) < 0), 0, keys)
        best_keys, best_indices = tl.minimum(keys, best_keys), tl.where(keys < best_keys, index, best_indices)
    return _best(state, best_keys, best_indices)


@jit
def _pick_candidates(boxes: StridedRows, decay: DecayRule, state: SoftState, limit: tl.tensor) -> tl.tensor:
    """Returns whether this was the last round. The first pick is the best of all boxes, whatever the bounds."""
    partition = tl.arange(0, state.partitions)
    bounds = tl.load(state.bound_keys_ptr + partition), tl.load(state.bound_indices_ptr + partition)
    bound_key, bound_index = _best(state, *bounds)
    index = tl.load(state.candidates_ptr + tl.arange(0, state.partitions * state.candidates))
    own, keys = _load_boxes(boxes, state, index), _load_keys(state, index)

    first_pick = tl.load(state.last_picks_ptr + 1)
    picks, removed = first_pick, max_key(keys)
    key, pick = _best(state, keys, index)
    while (key != removed) & (picks < limit) & ((picks == first_pick) | _beats(key, pick, bound_key, bound_index)):
        tl.store(state.indices_ptr + picks, pick)
        tl.store(state.scores_ptr + picks, score_of(key))
        picks += 1
        keys = _decayed(decay, _load_boxes(boxes, state, pick), own, keys, index == pick)
        key, pick = _best(state, keys, index)
    tl.debug_barrier()  # all threads have read the last round's range
    tl.store(state.last_picks_ptr, first_pick)
    tl.store(state.last_picks_ptr + 1, picks)
    tl.store(state.count_ptr, picks)
    return (picks == limit) | (key == removed) & (bound_key == removed)


@jit
def _decayed(decay: DecayRule, picked: Box, boxes: Box, keys: tl.tensor, is_pick: tl.tensor) -> tl.tensor:
    """The boxes' keys after one pick."""
    intersection = intersection_area(picked, boxes, decay.pixel_offset)
    union = box_area(picked, decay.pixel_offset) + box_area(boxes, decay.pixel_offset) - intersection
    iou = divide_sparse(intersection, union)
    if decay.is_gaussian:
        weight = tl.where(iou == iou, exp(-divide_sparse(iou * iou, decay.parameter)), 1.0)
    else:
        weight = tl.where(iou >= decay.parameter, 1 - iou, 1.0)
    scores, removed = score_of(keys), max_key(keys)
    scores *= weight.to(scores.dtype)
    return tl.where((keys == removed) | is_pick | (scores < decay.min_score), removed, key_of(scores))


@jit
def _beats(key: tl.tensor, index: tl.tensor, other_key: tl.tensor, other_index: tl.tensor) -> tl.tensor:
    return (key < other_key) | (key == other_key) & (index < other_index)


@jit
def _best(state: SoftState, keys: tl.tensor, indices: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    key = tl.min(keys, 0)
    return key, tl.min(tl.where(keys == key, indices, state.length), 0)


@jit
def _load_boxes(boxes: StridedRows, state: SoftState, index: tl.tensor) -> Box:
    return load_box(row_ptrs(boxes, 0, index), boxes.column_stride, index < state.length)


@jit
def _load_keys(state: SoftState, index: tl.tensor) -> tl.tensor:
    keys = tl.load(state.keys_ptr + index, index < state.length, 0)
    return tl.where(index < state.length, keys, max_key(keys))


@jit
def _load_pick(state: SoftState, number: tl.tensor, stop: tl.tensor) -> tl.tensor:
    return tl.load(state.indices_ptr + number, number < stop, 0).to(tl.int32)
