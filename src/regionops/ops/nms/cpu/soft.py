"""Soft NMS, on one thread, since each pick depends on all before it.

After a pick, one vectorised pass decays the scores and finds the best of them. Scores are held as their sort keys. A
box that is picked or dropped gets the largest key, `removed`, and the arrays are compacted once an eighth are such.
"""

import math
from typing import Any

import numpy as np

from regionops.ops.common.cpu.iou import BoxWithArea, iou, read_box
from regionops.ops.nms.cpu.sort import key_of
from regionops.ops.nms.shapes import Inputs, SoftOptions, SoftOutputs, max_kept
from regionops.runtime.cpu.arithmetic import exp, from_bits
from regionops.runtime.cpu.casts import rounded
from regionops.runtime.cpu.jit import Constant, inlined, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.simd import Pointer, address

_FIELDS = len(BoxWithArea._fields)
_PAIRS_PER_CALL = 2**27  # a fraction of a second, so that Ctrl-C gets through


def soft_nms(options: SoftOptions, threads: int, x: Inputs[HostArray], out: SoftOutputs[HostArray]) -> None:
    boxes, scores = x
    length, limit = len(boxes), max_kept(options, len(boxes))
    offset = boxes.dtype.type(options.pixel_offset)
    table = np.empty((_FIELDS, length), boxes.dtype)
    keys, box_indices = np.empty(length, f"i{scores.itemsize}"), np.arange(length, dtype=np.int32)
    removed = keys.dtype.type(np.iinfo(keys.dtype).max)
    min_score = rounded(-math.inf if options.score_threshold is None else options.score_threshold, scores.dtype)
    _fill_table(boxes, scores, offset, min_score, removed, table, keys)

    is_gaussian = options.method == "gaussian"
    parameter = rounded(options.sigma if is_gaussian else options.iou_threshold, boxes.dtype)
    decay = Constant(int(is_gaussian)), parameter, offset, min_score, removed
    picks = 0
    while length and picks < limit:
        stop = min(limit, picks + _PAIRS_PER_CALL // length)
        picks, length = _pick_and_decay(table, keys, box_indices, length, *decay, picks, stop, out.indices, out.scores)
    out.indices[picks:], out.scores[picks:], out.counts[...] = -1, 0, picks


@kernel
def _fill_table(
    boxes: HostArray, scores: HostArray, offset: Any, min_score: Any, removed: Any, table: HostArray, keys: HostArray
) -> None:
    """One job turns all `(n, 4)` boxes into the `(_FIELDS, n)` table, and the `(n,)` scores into keys."""
    for index in range(len(boxes)):
        box = read_box(boxes, index, offset)
        for field in range(_FIELDS):
            table[field, index] = box[field]
        keys[index] = removed if scores[index] < min_score else key_of(scores[index], removed - 1)


@kernel
def _pick_and_decay(
    table: HostArray,  # (_FIELDS, n), of which the first `length` columns are in use
    key_array: HostArray,  # (n,)
    box_indices: HostArray,  # (n,): each column's index in the input
    length: int,
    is_gaussian: Constant,
    parameter: Any,  # sigma if Gaussian, and otherwise the IoU threshold
    offset: Any,
    min_score: Any,
    removed: Any,
    picks: int,
    stop: int,
    indices: HostArray,  # (n,): the picks
    scores: HostArray,  # (n,): their decayed scores
) -> tuple[int, int]:
    """One job goes on from `picks` to `stop` picks. Returns their number and the new `length`, 0 if no box is left."""
    columns, stride, keys = address(table), table.shape[1], address(key_array)
    as_key, as_score, one = key_array.dtype.type, scores.dtype.type, table.dtype.type(1)
    best = removed
    for index in range(length):
        best = min(best, keys[index])
    while best != removed and picks < stop:
        pick = np.int32(length)
        for index in range(length):
            pick = min(pick, np.int32(index if keys[index] == best else length))
        indices[picks], scores[picks] = box_indices[pick], _score_of(best, as_key(-best))
        picks += 1
        keys[pick] = removed

        box = _read_column(columns, stride, pick)
        best, remaining = removed, np.int32(0)
        for index in range(length):
            overlap = iou(box, _read_column(columns, stride, index), offset)
            if is_gaussian.value:
                weight = exp(-(overlap * overlap) / parameter) if overlap == overlap else one
            else:
                weight = one - overlap if overlap >= parameter else one
            key = keys[index]
            score = _score_of(key, as_key(-key)) * as_score(weight)
            key = removed if (key == removed) | (score < min_score) else as_key(key_of(score, removed - 1))
            keys[index] = key
            best, remaining = min(best, key), np.int32(remaining + (key != removed))
        if 8 * remaining < 7 * length:
            length = _compact(table, keys, box_indices, length, removed)
    return picks, length if best != removed else 0


@inlined
def _score_of(key: Any, negated_key: Any) -> Any:
    return -from_bits(key) if key > 0 else from_bits(negated_key)


@inlined
def _read_column(columns: Pointer, stride: int, index: Any) -> BoxWithArea:
    x1, y1, x2, y2 = columns[index], columns[stride + index], columns[2 * stride + index], columns[3 * stride + index]
    return BoxWithArea(x1, y1, x2, y2, columns[4 * stride + index])


@inlined
def _compact(table: HostArray, keys: Pointer, box_indices: HostArray, length: int, removed: Any) -> int:
    """Close the gaps that removed boxes leave, and return the new length. The order stays, since it breaks ties."""
    remaining = 0
    for index in range(length):
        if keys[index] != removed:
            keys[remaining], box_indices[remaining] = keys[index], box_indices[index]
            for field in range(_FIELDS):
                table[field, remaining] = table[field, index]
            remaining += 1
    return remaining
