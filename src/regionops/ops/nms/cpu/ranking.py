"""Ordering boxes by score.

NumPy sorts integers with vector instructions, but neither stably nor with their indices. So a score's key and its
index are packed into one int64, and no two of those are equal.
"""

from typing import Any

import numpy as np

from regionops.runtime.cpu.arithmetic import to_bits
from regionops.runtime.cpu.jit import inlined, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.simd import address

_NAN_KEY = 2**31 - 1


def rank(scores: HostArray, limit: int) -> HostArray:
    """The int32 indices of each row's `limit` best scores, best first."""
    keys = np.empty(scores.shape, np.int64)
    _pack(np.ascontiguousarray(scores), keys)
    if scores.dtype == np.float64:
        # The keys hold the scores as float32. What is left to do is little, and a merge sort finds that out.
        keys.sort()
        order = keys.astype(np.int32)
        refined = np.argsort(-np.take_along_axis(scores, order, 1), kind="stable")
        return np.take_along_axis(order, refined[:, :limit], 1)
    if 2 * limit < keys.shape[1]:
        keys.partition(limit)
        keys = keys[:, :limit]
    keys.sort()
    return keys[:, :limit].astype(np.int32)


@inlined
def key_of(score: Any, nan_key: Any) -> Any:
    """An integer that rises as the score falls, and is the same for 0 and -0."""
    magnitude = to_bits(abs(score))
    key = magnitude if to_bits(score) < 0 else -magnitude
    return key if score == score else nan_key


@kernel
def _pack(scores: HostArray, keys: HostArray) -> None:
    for row in range(len(scores)):
        source, target = address(scores[row]), address(keys[row])
        for index in range(scores.shape[1]):
            target[index] = np.int64(key_of(np.float32(source[index]), _NAN_KEY)) << 32 | index
