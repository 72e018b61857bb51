"""Ordering boxes by score, with a radix sort.

NumPy's stable sort takes ten times as long, and its vectorised one is slow on some processors with AVX-512.
"""

from typing import Any

import numpy as np

from regionops.runtime.cpu.arithmetic import to_bits
from regionops.runtime.cpu.jit import inlined, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.simd import Pointer, address, advance

_NAN_KEY = 2**31 - 1
_LEADING_BITS = 12  # the sign, the exponent and three more
_TALLIES = 2**_LEADING_BITS
_FEW = 32  # are sorted by insertion


def rank(scores: HostArray, limit: int) -> HostArray:
    """The int32 indices of each row's `limit` best scores, best first."""
    is_wide = scores.itemsize == 8
    order = np.empty(scores.shape if is_wide else (len(scores), limit), np.int32)
    _sort(scores, np.empty(2 * scores.shape[1] + _TALLIES, np.int64), order)
    if not is_wide:
        return order
    # That order is the one in float32. What is left to do is little, and a merge sort finds that out.
    refined = np.argsort(-np.take_along_axis(scores, order, 1), kind="stable")
    return np.take_along_axis(order, refined[:, :limit], 1)


@inlined
def key_of(score: Any, nan_key: Any) -> Any:
    """An integer that rises as the score falls, and is the same for 0 and -0."""
    magnitude = to_bits(abs(score))
    key = magnitude if to_bits(score) < 0 else -magnitude
    return key if score == score else nan_key


@kernel
def _sort(scores: HostArray, scratch: HostArray, order: HostArray) -> None:
    """An *item* has a key in its upper half and an index in its lower one."""
    total, limit = scores.shape[1], order.shape[1]
    items, spare, tallies = address(scratch), advance(address(scratch), total), advance(address(scratch), 2 * total)
    for row in range(len(scores)):
        for index in range(total):
            items[index] = np.int64(key_of(np.float32(scores[row, index]), _NAN_KEY)) << 32 | index
        # Scores often come from a top-k, and so in order.
        if not _is_sorted(items, total):
            count = _keep_best(items, total, limit, tallies) if total > 2 * limit + _TALLIES // 4 else total
            if count > _FEW:
                _radix_sort(items, count, tallies, spare)
            else:
                _insertion_sort(items, count)
        for place in range(limit):
            order[row, place] = items[place]


@inlined
def _is_sorted(items: Pointer, total: int) -> bool:
    index = 1
    while index < total and items[index - 1] < items[index]:
        index += 1
    return index >= total


@inlined
def _keep_best(items: Pointer, total: int, limit: int, tallies: Pointer) -> int:
    """Drop the items that their first bits show to be beyond the limit, and return how many are left."""
    shift, middle = 64 - _LEADING_BITS, _TALLIES // 2
    for lead in range(_TALLIES):
        tallies[lead] = 0
    for index in range(total):
        tallies[(items[index] >> shift) + middle] += 1
    last = -1
    while limit > 0:
        last += 1
        limit -= tallies[last]
    count = 0
    for index in range(total):
        item = items[count] = items[index]
        count += (item >> shift) + middle <= last
    return count


@inlined
def _radix_sort(items: Pointer, count: int, tallies: Pointer, spare: Pointer) -> None:
    """A byte of the key at a time, from the lowest."""
    for slot in range(4 * 256):
        tallies[slot] = 0
    for index in range(count):
        item = items[index]
        for position in range(4):
            tallies[256 * position + _byte(item, position)] += 1
    for position in range(4):
        starts, start = advance(tallies, 256 * position), 0
        for byte in range(256):
            start, starts[byte] = start + starts[byte], start
        for index in range(count):
            item = items[index]
            place = starts[_byte(item, position)]
            spare[place], starts[_byte(item, position)] = item, place + 1
        items, spare = spare, items


@inlined
def _byte(item: int, position: int) -> int:
    return ((item >> 32) + 2**31) >> 8 * position & 255


@inlined
def _insertion_sort(items: Pointer, count: int) -> None:
    for index in range(count):
        item, place = items[index], index
        while place and items[place - 1] > item:
            items[place] = items[place - 1]
            place -= 1
        items[place] = item
