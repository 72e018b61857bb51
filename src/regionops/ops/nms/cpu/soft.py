"""Soft NMS. Each pick makes one vectorised pass, which decays the scores and finds the best of them."""

import math
from typing import Any

import numpy as np

from regionops.ops.common.cpu.iou import Box, iou, read_box
from regionops.ops.nms.cpu.sort import key_of
from regionops.ops.nms.shapes import SoftOptions, most_kept
from regionops.runtime.cpu.arithmetic import exp, from_bits
from regionops.runtime.cpu.casts import rounded
from regionops.runtime.cpu.jit import Constant, inlined, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.simd import Pointer, address

_FIELDS = len(Box._fields)
_PAIRS_PER_CALL = 2**27  # a fraction of a second, so that Ctrl-C gets through


def soft_nms(
    options: SoftOptions,
    thread_count: int,
    boxes: HostArray,
    scores: HostArray,
    indices: HostArray,
    decayed: HostArray,
    count: HostArray,
) -> None:
    waiting, limit = len(boxes), most_kept(options, len(boxes))
    offset = boxes.dtype.type(options.pixel_offset)
    table = np.empty((_FIELDS, waiting), boxes.dtype)
    keys, origins = np.empty(waiting, f"i{scores.itemsize}"), np.arange(waiting, dtype=np.int32)
    gone = keys.dtype.type(np.iinfo(keys.dtype).max)
    floor = rounded(-math.inf if options.score_threshold is None else options.score_threshold, scores.dtype)
    _lay_out(boxes, scores, offset, floor, gone, table, keys)

    is_gaussian = options.method == "gaussian"
    parameter = rounded(options.sigma if is_gaussian else options.iou_threshold, boxes.dtype)
    rule = Constant(int(is_gaussian)), parameter, offset, floor, gone
    picks = 0
    while waiting and picks < limit:
        stop = min(limit, picks + _PAIRS_PER_CALL // waiting)
        picks, waiting = _pick(table, keys, origins, waiting, *rule, picks, stop, indices, decayed)
    indices[picks:], decayed[picks:], count[...] = -1, 0, picks


@kernel
def _lay_out(
    boxes: HostArray, scores: HostArray, offset: Any, floor: Any, gone: Any, table: HostArray, keys: HostArray
) -> None:
    for index in range(len(boxes)):
        box = read_box(boxes, index, offset)
        for field in range(_FIELDS):
            table[field, index] = box[field]
        keys[index] = gone if scores[index] < floor else key_of(scores[index], gone - 1)


@kernel
def _pick(
    table: HostArray,
    all_keys: HostArray,
    origins: HostArray,
    length: int,
    is_gaussian: Constant,
    parameter: Any,
    offset: Any,
    floor: Any,
    gone: Any,
    picks: int,
    stop: int,
    indices: HostArray,
    decayed: HostArray,
) -> tuple[int, int]:
    """Go on to `stop` picks. Returns their number, and how many of the first `length` boxes are not yet cleared away.

    Scores are held as their keys. A box that is picked or dropped has the key `gone`.
    """
    columns, pitch, keys = address(table), table.shape[1], address(all_keys)
    as_key, as_score, one = all_keys.dtype.type, decayed.dtype.type, table.dtype.type(1)
    best = gone
    for index in range(length):
        best = min(best, keys[index])
    while best != gone and picks < stop:
        pick = np.int32(length)
        for index in range(length):
            pick = min(pick, np.int32(index if keys[index] == best else length))
        indices[picks], decayed[picks] = origins[pick], _score_of(best, as_key(-best))
        picks += 1
        keys[pick] = gone

        box, best, left = _read(columns, pitch, pick), gone, np.int32(0)
        for index in range(length):
            overlap = iou(box, _read(columns, pitch, index), offset)
            if is_gaussian.value:
                weight = exp(-(overlap * overlap) / parameter) if overlap == overlap else one
            else:
                weight = one - overlap if overlap >= parameter else one
            key = keys[index]
            score = _score_of(key, as_key(-key)) * as_score(weight)
            key = gone if (key == gone) | (score < floor) else as_key(key_of(score, gone - 1))
            keys[index] = key
            best, left = min(best, key), np.int32(left + (key != gone))
        if 8 * left < 7 * length:
            length = _clear_away(table, keys, origins, length, gone)
    return picks, length if best != gone else 0


@inlined
def _score_of(key: Any, negated: Any) -> Any:
    return -from_bits(key) if key > 0 else from_bits(negated)


@inlined
def _read(columns: Pointer, pitch: int, index: Any) -> Box:
    x1, y1, x2 = columns[index], columns[pitch + index], columns[2 * pitch + index]
    return Box(x1, y1, x2, columns[3 * pitch + index], columns[4 * pitch + index])


@inlined
def _clear_away(table: HostArray, keys: Pointer, origins: HostArray, length: int, gone: Any) -> int:
    """Close the gaps. The order stays, since it breaks ties."""
    left = 0
    for index in range(length):
        if keys[index] != gone:
            keys[left], origins[left] = keys[index], origins[index]
            for field in range(_FIELDS):
                table[field, left] = table[field, index]
            left += 1
    return left
