"""A stable top-k of scores, by radix sort.

NumPy's stable sort takes ten times as long, and its vectorised one is slow on some processors with AVX-512. What is
sorted here are int64 *items*, with a score's key in the upper half and its index in the lower one.
"""

from typing import Any

import numpy as np

from regionops.runtime.cpu.arithmetic import to_bits
from regionops.runtime.cpu.jit import inlined, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.simd import Pointer, address, advance

_NAN_KEY = 2**31 - 1
_LEADING_BITS = 12  # the sign, the exponent and three more
_HISTOGRAM_SIZE = 2**_LEADING_BITS
_MAX_INSERTION_SORT = 32  # items


def topk_indices(scores: HostArray, k: int) -> HostArray:
    """The int32 indices of each row's `k` best scores, best first."""
    is_float64 = scores.itemsize == 8
    order = np.empty(scores.shape if is_float64 else (len(scores), k), np.int32)
    _sort(scores, np.empty(2 * scores.shape[1] + _HISTOGRAM_SIZE, np.int64), order)
    if not is_float64:
        return order
    # The scores are now in order as far as float32 tells them apart, and a merge sort is fast on nearly sorted data.
    refined = np.argsort(-np.take_along_axis(scores, order, 1), kind="stable")
    return np.take_along_axis(order, refined[:, :k], 1)


@inlined
def key_of(score: Any, nan_key: Any) -> Any:
    """An integer that rises as the score falls, and is the same for 0 and -0."""
    magnitude = to_bits(abs(score))
    key = magnitude if to_bits(score) < 0 else -magnitude
    return key if score == score else nan_key


@kernel
def _sort(scores: HostArray, scratch: HostArray, order: HostArray) -> None:
    """One job sorts whole rows of the `(B, n)` scores into the `(B, k)` order. `scratch` is a vector."""
    total, k = scores.shape[1], order.shape[1]
    items, spare, histogram = address(scratch), advance(address(scratch), total), advance(address(scratch), 2 * total)
    for row in range(len(scores)):
        for index in range(total):
            items[index] = (np.int64(key_of(np.float32(scores[row, index]), _NAN_KEY)) << 32) | index
        # Scores often come from a top-k, and so in order.
        if not _is_sorted(items, total):
            count = _preselect(items, total, k, histogram) if total > 2 * k + _HISTOGRAM_SIZE // 4 else total
            if count > _MAX_INSERTION_SORT:
                _radix_sort(items, count, histogram, spare)
            else:
                _insertion_sort(items, count)
        for rank in range(k):
            order[row, rank] = items[rank]  # int32 keeps the lower half


@inlined
def _is_sorted(items: Pointer, total: int) -> bool:
    index = 1
    while index < total and items[index - 1] < items[index]:
        index += 1
    return index >= total


@inlined
def _preselect(items: Pointer, total: int, k: int, histogram: Pointer) -> int:
    """Drop the items whose leading bits show that they are not among the `k` best, and return how many are left."""
    shift, middle = 64 - _LEADING_BITS, _HISTOGRAM_SIZE // 2
    for digit in range(_HISTOGRAM_SIZE):
        histogram[digit] = 0
    for index in range(total):
        histogram[(items[index] >> shift) + middle] += 1
    last_digit = -1
    while k > 0:
        last_digit += 1
        k -= histogram[last_digit]
    count = 0
    for index in range(total):
        item = items[count] = items[index]
        count += (item >> shift) + middle <= last_digit
    return count


@inlined
def _radix_sort(items: Pointer, count: int, histogram: Pointer, spare: Pointer) -> None:
    """Sort by one byte of the key at a time, from the lowest. Four passes leave the result in `items`."""
    for entry in range(4 * 256):
        histogram[entry] = 0
    for index in range(count):
        item = items[index]
        for byte in range(4):
            histogram[256 * byte + _digit(item, byte)] += 1
    for byte in range(4):
        starts, start = advance(histogram, 256 * byte), 0
        for digit in range(256):
            start, starts[digit] = start + starts[digit], start
        for index in range(count):
            item = items[index]
            target = starts[_digit(item, byte)]
            spare[target], starts[_digit(item, byte)] = item, target + 1
        items, spare = spare, items


@inlined
def _digit(item: int, byte: int) -> int:
    return (((item >> 32) + 2**31) >> (8 * byte)) & 255


@inlined
def _insertion_sort(items: Pointer, count: int) -> None:
    for index in range(count):
        item, target = items[index], index
        while target and items[target - 1] > item:
            items[target] = items[target - 1]
            target -= 1
        items[target] = item
