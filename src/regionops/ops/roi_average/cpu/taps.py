"""Turning boxes into *taps*: for each bin and axis, the cells that have a weight, with that weight."""

from typing import Any, NamedTuple

import numpy as np

from regionops.ops.regions.cpu import ROW_OVERHEAD, Regions, image_of, scaled_ends
from regionops.ops.regions.cpu.in_place import Reading, Taps
from regionops.ops.roi_average.options import NEARBY_SAMPLES, Averaging, Rule
from regionops.runtime.cpu.interrupts import checkpoint
from regionops.runtime.cpu.jit import helper, inlined, kernel
from regionops.runtime.cpu.memory import HostArray

Real = Any
"""A float32 or float64. Geometry stays in the boxes' type, so literals are converted before they meet it."""


class Axis(NamedTuple):
    start: Real
    bin_size: Real
    samples: Real
    length: Real
    stretches: bool
    """False if the box was raised to its smallest extent, which then does not follow its ends."""


def find_taps(
    options: Averaging, scale: float, boxes: HostArray, map_shape: tuple[int, ...], with_slopes: bool = False
) -> tuple[Regions, Reading]:
    rule, bins = options.rule(), (options.pooled_height, options.pooled_width)
    geometry = boxes, boxes.dtype.type(scale), rule, bins, map_shape
    regions = Regions.empty(len(boxes))
    capacity = _count_taps(*geometry, regions.images)
    taps = Taps(
        np.empty(len(boxes) * sum(bins) + 1, np.int64),
        np.empty(capacity, np.int32),
        np.empty(capacity, boxes.dtype),
        np.empty((capacity if with_slopes else 0, 2), boxes.dtype),
    )
    reads, copies = _fill_taps(*geometry, regions, taps)
    return regions, Reading(
        regions.images, taps, (1, 1), reads, min(copies, map_shape[0] * map_shape[2] * map_shape[3])
    )


@kernel
def _count_taps(
    boxes: HostArray, scale: Real, rule: Rule, bins: tuple[int, int], shape: tuple[int, ...], images: HostArray
) -> int:
    """Find each box's image, and a bound on the number of taps."""
    total = 0
    for box in range(len(boxes)):
        images[box] = image_of(boxes, box, shape[0])
        for axis in range(2 if images[box] >= 0 else 0):
            along = _axis(boxes, box, axis, scale, rule, bins[axis], shape[2 + axis])
            for bin in range(bins[axis]):
                first, stop = _band(rule, along, along.start + boxes.dtype.type(bin) * along.bin_size)
                total += min(stop - first, 2 * rule.samples) if rule.samples else stop - first
    return total


@kernel
def _fill_taps(
    boxes: HostArray,
    scale: Real,
    rule: Rule,
    bins: tuple[int, int],
    shape: tuple[int, ...],
    regions: Regions,
    taps: Taps,
) -> tuple[float, float]:
    """Returns the cells that all bins read, and the cost of copying each box's."""
    real = boxes.dtype.type
    with_slopes = len(taps.slopes) > 0
    tap = slot = 0
    reads = copies = 0.0
    for box in range(len(boxes)):
        checkpoint()
        read = copied = 1.0
        for axis in range(2):
            along = _axis(boxes, box, axis, scale, rule, bins[axis], shape[2 + axis])
            lowest, highest = shape[2 + axis], 0
            for bin in range(bins[axis]):
                taps.starts[slot] = tap
                slot += 1
                if regions.images[box] < 0:
                    continue
                bin_start = along.start + real(bin) * along.bin_size
                following, stop = _band(rule, along, bin_start)
                while following < stop:
                    cell, following = following, following + 1
                    if rule.precise:
                        weight, by_shift, by_size = _integrated(along, bin_start, real(cell))
                    else:
                        weight, by_shift, by_size, following = _sampled(rule, along, bin_start, real(cell))
                    if weight == 0 and not (with_slopes and (by_shift != 0 or by_size != 0)):
                        continue
                    taps.cells[tap], taps.weights[tap] = cell, weight
                    if with_slopes:
                        by_end = (bin * by_shift + by_size) / bins[axis] if along.stretches else 0.0
                        taps.slopes[tap, 0], taps.slopes[tap, 1] = scale * (by_shift - by_end), scale * by_end
                    tap += 1
                    lowest, highest = min(lowest, cell), max(highest, cell + 1)
            regions.reach[box, axis, 0], regions.reach[box, axis, 1] = min(lowest, highest), highest
            read *= tap - taps.starts[slot - bins[axis]]
            copied *= max(highest - lowest, 0) + axis * ROW_OVERHEAD
        reads, copies = reads + read, copies + copied
    taps.starts[slot] = tap
    return reads, copies


@helper
def _axis(boxes: HostArray, box: int, axis: int, scale: Real, rule: Rule, bins: int, length: int) -> Axis:
    real = boxes.dtype.type
    start, end = scaled_ends(boxes, box, axis, scale)
    start, end = start - real(rule.offset), end - real(rule.offset)
    smallest = real(rule.smallest_extent)
    bin_size = max(end - start, smallest) / real(bins)
    samples = real(rule.samples) if rule.samples else np.ceil(bin_size)
    return Axis(start, bin_size, samples, real(length), end - start >= smallest)


@inlined
def _sample(along: Axis, bin_start: Real, number: Real) -> Real:
    return bin_start + (number + np.float32(0.5)) * along.bin_size / along.samples


@helper
def _band(rule: Rule, along: Axis, bin_start: Real) -> tuple[int, int]:
    """The first cell that may have weight in a bin, and the one after the last."""
    if rule.precise:
        low, high = bin_start, bin_start + along.bin_size
    else:
        first = _sample(along, bin_start, np.float32(0))
        last = _sample(along, bin_start, along.samples - np.float32(1))
        # In a bin of over 2^64 cells the last position overflows, and the band would take in all later bins.
        low, high = min(first, last), min(max(first, last), bin_start + abs(along.bin_size))
    if along.samples <= 0 or high < -1 or low > along.length:
        return 0, 0
    last_cell = along.length - 1
    return int(min(max(low, 0), last_cell)), int(min(max(high, 0) + 1, last_cell)) + 1


@inlined
def _sampled(rule: Rule, along: Axis, bin_start: Real, cell: Real) -> tuple[Real, Real, Real, int]:
    """A cell's weight in a bin, its derivatives by the bin's position and size, and the next cell that may have one."""
    zero, half, one = np.float32(0), np.float32(0.5), np.float32(1)
    number = weight = by_shift = by_size = cell * zero
    following = along.length if rule.samples else cell + one
    if not rule.samples:
        before = (cell - one - bin_start) * (along.samples / along.bin_size) - half
        number = min(np.floor(before), along.samples - one) if before > 0 else zero
    for _ in range(rule.samples or NEARBY_SAMPLES):
        if number >= along.samples:
            break
        position = _sample(along, bin_start, number)
        inside = min(max(position, zero), along.length - one)
        below = np.floor(inside)
        if below >= cell:
            following = min(following, max(below, cell + one))
        if -1 <= position <= along.length and below <= cell <= below + one:
            weight += one - (inside - below) if cell == below else inside - below
            if 0 <= position < along.length - one:
                slope = -one if cell == below else one
                by_shift += slope
                by_size += slope * (number + half) / along.samples
        number += one
    return weight / along.samples, by_shift / along.samples, by_size / along.samples, int(following)


@inlined
def _integrated(along: Axis, bin_start: Real, cell: Real) -> tuple[Real, Real, Real]:
    """The mean over a bin of a cell's tent, and its derivatives by the bin's position and by the bin's size.

    It is summed from the bin's overlaps with the tent's two sides. The difference of two antiderivatives would
    lose all its digits in a small bin.
    """
    zero, half, one = np.float32(0), np.float32(0.5), np.float32(1)
    size, start = along.bin_size, bin_start - cell
    rising = max(min(min(size, one), min(-start, start + one + size)), zero)
    falling = max(min(min(size, one), min(one - start, start + size)), zero)
    rising_from, falling_from = max(start, -one), max(start, zero)
    rising_share, falling_share = rising / size, falling / size
    weight = rising_share * (one + rising_from + half * rising)
    weight += falling_share * (one - falling_from - half * falling)
    by_size = rising_share * (rising_from - start + half * rising)
    by_size -= falling_share * (falling_from - start + half * falling)
    return weight, rising_share - falling_share, by_size / size
