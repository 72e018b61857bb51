"""Turning boxes into *taps*: for each bin and axis, the cells that have a weight, with that weight."""

from typing import NamedTuple

import numpy as np

from regionops.ops.common.cpu.jobs import ROW_OVERHEAD, Regions, image_of, scaled_ends
from regionops.ops.common.cpu.taps import USUAL_TAPS, Reading, Real, Taps, merge_sample, rising_samples, room_for_a_bin
from regionops.ops.roi_align.shapes import AnyOptions, Rule
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import helper, inlined, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.simd import Pointer, address, advance, keep_rolled


class Axis(NamedTuple):
    start: Real
    bin_size: Real
    length: int
    stretches: bool
    """False if the box was raised to its smallest extent, which then does not follow its ends."""


class Band(NamedTuple):
    """Room for one bin's taps along one axis."""

    cells: Pointer
    weights: Pointer
    slopes: Pointer
    """Each weight's derivatives by the bin's position and by its size."""
    with_slopes: bool


def find_taps(
    options: AnyOptions, scale: float, boxes: HostArray, map_shape: tuple[int, ...], with_slopes: bool = False
) -> tuple[Regions, Reading, HostArray]:
    """The last result is, if asked for, `(taps, 2)`: each weight's derivative by the box's two ends on its axis."""
    rule, bins, real = options.rule(), (options.pooled_height, options.pooled_width), boxes.dtype.type
    regions, slots, room = Regions.empty(len(boxes)), len(boxes) * sum(bins), room_for_a_bin(map_shape)
    starts, capacity = np.empty(slots + 1, np.int64), USUAL_TAPS * slots
    while True:
        taps = Taps(starts, np.empty(capacity + room, np.int32), np.empty(capacity + room, real))
        slopes = np.empty((capacity + room if with_slopes else 0, 2), real)
        needed, reads, copies = _fill_taps(boxes, real(scale), rule, bins, map_shape, regions, taps, slopes, capacity)
        if needed <= capacity:
            copies = min(copies, map_shape[0] * map_shape[2] * map_shape[3])
            return regions, Reading(regions.images, taps, (1, 1), reads, copies), slopes
        capacity = needed


@kernel
def _fill_taps(
    boxes: HostArray,
    scale: Real,
    rule: Rule,
    bins: tuple[int, int],
    shape: tuple[int, ...],
    regions: Regions,
    taps: Taps,
    slopes: HostArray,
    capacity: int,
) -> tuple[int, float, float]:
    """Returns the number of taps, of which those beyond `capacity` are only counted, the cells that all bins read,
    and the cost of copying each box's.
    """
    tap = slot = 0
    reads = copies = 0.0
    for box in range(len(boxes)):
        poll_interrupt()
        regions.images[box] = image_of(boxes, box, shape[0])
        read = copied = 1.0
        for axis in range(2):
            along = _axis(boxes, box, axis, scale, rule, bins[axis], shape[2 + axis])
            lowest, highest, before = along.length, 0, tap
            for bin in range(bins[axis]):
                taps.starts[slot] = tap
                slot += 1
                if regions.images[box] < 0:
                    continue
                band, start = _band_at(taps, slopes, min(tap, capacity)), along.start + np.float32(bin) * along.bin_size
                count = _integrate(along, start, band) if rule.precise else _sample(along, start, rule.samples, band)
                if band.with_slopes:
                    _refer_to_ends(band.slopes, count, bin, bins[axis], along.stretches, scale)
                if count:
                    lowest, highest = min(lowest, band.cells[0]), max(highest, band.cells[count - 1] + 1)
                tap += count
            regions.reach[box, axis, 0], regions.reach[box, axis, 1] = min(lowest, highest), highest
            read *= tap - before
            copied *= max(highest - lowest, 0) + axis * ROW_OVERHEAD
        if read == 0:
            tap = _drop_taps(taps, slot - bins[0] - bins[1], slot)
        reads, copies = reads + read, copies + copied
    taps.starts[slot] = tap
    return tap, reads, copies


@helper
def _axis(boxes: HostArray, box: int, axis: int, scale: Real, rule: Rule, bins: int, length: int) -> Axis:
    real = boxes.dtype.type
    start, end = scaled_ends(boxes, box, axis, scale)
    start, end = start - real(rule.offset), end - real(rule.offset)
    smallest = real(rule.smallest_extent)
    return Axis(start, max(end - start, smallest) / real(bins), length, end - start >= smallest)


@inlined
def _band_at(taps: Taps, slopes: HostArray, tap: int) -> Band:
    cells, weights = advance(address(taps.cells), tap), advance(address(taps.weights), tap)
    return Band(cells, weights, advance(address(slopes), 2 * tap), len(slopes) > 0)


@inlined
def _drop_taps(taps: Taps, first_slot: int, slot: int) -> int:
    """A box that misses the map on one axis keeps no taps on the other, since no slab will hold their cells."""
    for later in range(first_slot, slot):
        keep_rolled()
        taps.starts[later] = taps.starts[first_slot]
    return int(taps.starts[first_slot])


@inlined
def _refer_to_ends(slopes: Pointer, count: int, bin: int, bins: int, stretches: bool, scale: Real) -> None:
    """Turn derivatives by a bin's position and size into those by the box's two ends."""
    for tap in range(count):
        keep_rolled()
        by_shift, by_size = slopes[2 * tap], slopes[2 * tap + 1]
        by_end = (bin * by_shift + by_size) / bins if stretches else 0.0
        slopes[2 * tap], slopes[2 * tap + 1] = scale * (by_shift - by_end), scale * by_end


@inlined
def _sample(along: Axis, start: Real, fixed: int, band: Band) -> int:
    """Fill in the taps of a bin's bilinear samples, and return their number."""
    samples, number, step, steps = rising_samples(start, along.bin_size, fixed, along.length)
    count, share = 0, np.float32(1) / samples
    for _ in range(steps):
        keep_rolled()
        centre = number + np.float32(0.5)
        position = start + centre * along.bin_size / samples
        if -1 <= position <= along.length and number < samples:
            tap, fraction = merge_sample(position, share, along.length, band.cells, band.weights, count)
            is_sloped = band.with_slopes and 0 <= position < along.length - 1
            if band.with_slopes:
                _merge_slope(band.slopes, tap, count, share if is_sloped else np.float32(0), centre / samples)
            count = max(count, tap + 1 + (fraction > 0 or is_sloped))
        number += step
    return count


@inlined
def _merge_slope(slopes: Pointer, tap: int, count: int, by_shift: Real, lever: Real) -> None:
    spare, own = advance(slopes, 2 * count), advance(slopes, 2 * tap)
    spare[0] = spare[1] = spare[2] = spare[3] = 0
    own[0], own[1] = own[0] - by_shift, own[1] - by_shift * lever
    own[2], own[3] = own[2] + by_shift, own[3] + by_shift * lever


@inlined
def _integrate(along: Axis, start: Real, band: Band) -> int:
    """Fill in the taps of a bin's integral, and return their number."""
    end, last = start + along.bin_size, along.length - 1
    if along.bin_size <= 0 or end < -1 or start > along.length:
        return 0
    count = 0
    for cell in range(int(min(max(start, 0), last)), int(min(max(end, np.float32(0)) + 1, last)) + 1):
        keep_rolled()
        weight, by_shift, by_size = _integrated(along, start, np.float32(cell))
        if weight != 0 or (band.with_slopes and (by_shift != 0 or by_size != 0)):
            band.cells[count], band.weights[count] = cell, weight
            if band.with_slopes:
                band.slopes[2 * count], band.slopes[2 * count + 1] = by_shift, by_size
            count += 1
    return count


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
