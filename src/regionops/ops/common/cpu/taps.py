"""*Taps*, which all averaging comes down to, and the steps that turn bilinear samples into them."""

from typing import Any, NamedTuple

import numpy as np

from regionops.runtime.cpu.jit import inlined
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.simd import Pointer

Real = Any
"""A float32 or float64. Geometry stays in the boxes' type, so literals are converted before they meet it."""

USUAL_TAPS = 6
"""For a bin and axis. If there are more, the table is made twice."""


class Taps(NamedTuple):
    """For each bin and axis, the cells that have a weight, in rising order, with that weight."""

    starts: HostArray
    """Where each bin's taps start, and lastly their total. Each box has its row bins, then its column bins."""
    cells: HostArray
    weights: HostArray


class Reading(NamedTuple):
    """What a call reads of one map."""

    images: HostArray
    """`(K,)`: each box's image, or `PADDING` or `BROKEN`."""
    taps: Taps
    grid: tuple[int, int]
    """The rows and columns of positions, each of which has channels of its own."""
    reads: float
    """The cells that the bins of one channel of the result read."""
    copies: float
    """The cells that the slabs of its forward pass would hold."""


def room_for_a_bin(map_shape: tuple[int, ...]) -> int:
    """The most taps that a bin can have on one axis, and two more that may be written but do not count."""
    return max(map_shape[2], map_shape[3]) + 2


@inlined
def rising_samples(start: Real, size: Real, fixed: int, length: int) -> tuple[Real, Real, Real, int]:
    """A bin's number of samples, and how to visit those on the map in rising order: first number, step and steps."""
    zero, half, one = np.float32(0), np.float32(0.5), np.float32(1)
    samples = np.float32(fixed) if fixed else np.ceil(size)
    number, step, steps = zero * size, one, fixed
    if not fixed:
        # Adaptive samples lie over half a cell apart, so few are on the map however many the box has.
        steps = int(min(max(samples, zero), np.float32(2 * length + 5)))
        if start < -1:
            number = max(np.floor((-one - start) * (samples / size) - half), zero)
    elif size < 0:
        number, step = samples - one, -one
    return samples, number, step, steps


@inlined
def merge_sample(
    position: Real, share: Real, length: int, cells: Pointer, weights: Pointer, count: int
) -> tuple[int, Real]:
    """Add a sample, which lies no lower than the one before, to `count` taps.

    Returns the first of its two taps, and its fraction. If that is zero, the second tap has no weight.
    """
    position = min(max(position, np.float32(0)), np.float32(length - 1))
    below = np.floor(position)
    cell, fraction = int(below), position - below
    tap = count - min(max(cells[count - 1] + 1 - cell, 0), 2) if count else 0
    # Zeroing the two places after the last costs less than a branch on whether they are needed.
    weights[count] = weights[count + 1] = 0
    cells[tap], cells[tap + 1] = cell, cell + 1
    weights[tap] += (np.float32(1) - fraction) * share
    weights[tap + 1] += fraction * share
    return tap, fraction
