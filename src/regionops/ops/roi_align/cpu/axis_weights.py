"""Turning boxes into axis weights: by bilinear samples for RoI align, and by integration for precise RoI pooling.

For `grad_boxes`, each weight also gets two derivatives. They are first taken by the bin's position (`dshift`) and by
its size (`dsize`), and then converted to those by the box's start and end.
"""

from typing import NamedTuple

import numpy as np

from regionops.ops.common.cpu.axis_weights import USUAL_ENTRIES, AxisWeights, BinWeights, Plan, merge_sample
from regionops.ops.common.cpu.boxes import Real, Rois, image_of, scaled_ends
from regionops.ops.common.cpu.jobs import ROW_OVERHEAD
from regionops.ops.roi_align.shapes import AnyOptions, Rule
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import helper, inlined, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.simd import Pointer, address, advance, no_unroll


def find_weights(
    options: AnyOptions, scale: float, boxes: HostArray, map_shape: tuple[int, ...], with_derivatives: bool = False
) -> tuple[Rois, Plan, HostArray]:
    """The last result holds the weights' derivatives, or is empty."""
    rule, bins, real = options.rule(), (options.pooled_height, options.pooled_width), boxes.dtype.type
    rois, slots = Rois.empty(len(boxes)), len(boxes) * sum(bins)
    capacity = USUAL_ENTRIES * slots
    while True:
        weights = AxisWeights.empty(slots, capacity, map_shape, real)
        derivatives = np.empty((len(weights.values) if with_derivatives else 0, 2), real)
        arrays = rois, weights, derivatives
        needed, reads, copies = _fill_weights(boxes, real(scale), rule, bins, map_shape, *arrays, capacity)
        if needed <= capacity:
            copies = min(copies, map_shape[0] * map_shape[2] * map_shape[3])
            return rois, Plan(rois.images, weights, (1, 1), reads, copies), derivatives
        capacity = needed


@kernel
def _fill_weights(
    boxes: HostArray,  # (K, 5)
    scale: Real,
    rule: Rule,
    bins: tuple[int, int],
    shape: tuple[int, ...],  # (N, C, H, W)
    rois: Rois,
    weights: AxisWeights,
    derivatives: HostArray,  # (entries, 2), or empty
    capacity: int,  # entries beyond this are only counted, and overwrite each other in the spare room after it
) -> tuple[int, float, float]:
    """One call does all boxes. Returns the number of entries, `Plan.reads`, and the cost of packing box by box."""
    entry = slot = 0
    reads = copies = 0.0
    with_derivatives = len(derivatives) > 0
    for box in range(len(boxes)):
        poll_interrupt()
        rois.images[box] = image_of(boxes, box, shape[0])
        box_reads = box_copies = 1.0
        for axis in range(2):
            span = _span_of(boxes, box, axis, scale, rule, bins[axis], shape[2 + axis])
            lowest, highest, first_entry = span.length, 0, entry
            for bin in range(bins[axis]):
                weights.indptr[slot] = entry
                slot += 1
                if rois.images[box] < 0:
                    continue
                out = _entries_at(weights, derivatives, min(entry, capacity))
                start = span.start + np.float32(bin) * span.bin_size
                if rule.precise:
                    count = _integrate_bin(start, span.bin_size, span.length, out, with_derivatives)
                else:
                    count = sample_bin(start, span.bin_size, rule.samples, span.length, out, with_derivatives)
                if with_derivatives:
                    _chain_to_box_ends(out.derivatives, count, bin, bins[axis], span.follows_end, scale)
                if count:
                    lowest, highest = min(lowest, out.indices[0]), max(highest, out.indices[count - 1] + 1)
                entry += count
            rois.support[box, axis, 0], rois.support[box, axis, 1] = min(lowest, highest), highest
            box_reads *= entry - first_entry
            box_copies *= max(highest - lowest, 0) + axis * ROW_OVERHEAD
        if box_reads == 0:
            entry = _drop_entries(weights, slot - bins[0] - bins[1], slot)
        reads, copies = reads + box_reads, copies + box_copies
    weights.indptr[slot] = entry
    return entry, reads, copies


class _BoxSpan(NamedTuple):
    """A box along one axis, in pixels."""

    start: Real
    bin_size: Real
    length: int  # of the map
    follows_end: bool  # False if the extent was raised to the rule's minimum, and so does not depend on the box


@helper
def _span_of(boxes: HostArray, box: int, axis: int, scale: Real, rule: Rule, bins: int, length: int) -> _BoxSpan:
    real = boxes.dtype.type
    start, end = scaled_ends(boxes, box, axis, scale)
    start, end = start - real(rule.offset), end - real(rule.offset)
    smallest = real(rule.smallest_extent)
    return _BoxSpan(start, max(end - start, smallest) / real(bins), length, end - start >= smallest)


@inlined
def _entries_at(weights: AxisWeights, derivatives: HostArray, entry: int) -> BinWeights:
    indices, values = advance(address(weights.indices), entry), advance(address(weights.values), entry)
    return BinWeights(indices, values, advance(address(derivatives), 2 * entry))


@inlined
def _drop_entries(weights: AxisWeights, first_slot: int, stop_slot: int) -> int:
    """A box that misses the map on one axis keeps no entries on the other, since their pixels will not be packed."""
    for slot in range(first_slot, stop_slot):
        no_unroll()
        weights.indptr[slot] = weights.indptr[first_slot]
    return int(weights.indptr[first_slot])


@inlined
def _chain_to_box_ends(derivatives: Pointer, count: int, bin: int, bins: int, follows_end: bool, scale: Real) -> None:
    """The chain rule, for a bin of `size = (end - start) / bins` at `start + bin * size`."""
    for entry in range(count):
        no_unroll()
        dweight_dshift, dweight_dsize = derivatives[2 * entry], derivatives[2 * entry + 1]
        dweight_dend = (bin * dweight_dshift + dweight_dsize) / bins if follows_end else 0.0
        derivatives[2 * entry] = scale * (dweight_dshift - dweight_dend)
        derivatives[2 * entry + 1] = scale * dweight_dend


@inlined
def sample_bin(start: Real, size: Real, ratio: int, length: int, out: BinWeights, with_derivatives: bool) -> int:
    """Write the entries of a bin's bilinear samples, and return their number. A sampling `ratio` of 0 is adaptive."""
    samples, sample, step, steps = rising_samples(start, size, ratio, length)
    count, inv_count = 0, np.float32(1) / samples
    for _ in range(steps):
        no_unroll()
        centre = sample + np.float32(0.5)
        coordinate = start + centre * size / samples
        if -1 <= coordinate <= length and sample < samples:
            entry, fraction = merge_sample(coordinate, inv_count, length, out, count)
            # A sample that is clamped to the map's edge does not move with the bin.
            moves = with_derivatives and 0 <= coordinate < length - 1
            if with_derivatives:
                dweight_dshift = inv_count if moves else np.float32(0)
                _merge_derivatives(out.derivatives, entry, count, dweight_dshift, centre / samples)
            count = max(count, entry + 1 + (fraction > 0 or moves))
        sample += step
    return count


@inlined
def rising_samples(start: Real, size: Real, ratio: int, length: int) -> tuple[Real, Real, Real, int]:
    """A bin's number of samples, and how to visit those on the map in rising order: first index, step and steps."""
    zero, half, one = np.float32(0), np.float32(0.5), np.float32(1)
    samples = np.float32(ratio) if ratio else np.ceil(size)
    first, step, steps = zero * size, one, ratio
    if not ratio:
        # Adaptive samples lie over half a pixel apart, so few are on the map however many the box has.
        steps = int(min(max(samples, zero), np.float32(2 * length + 5)))
        if start < -1:
            first = max(np.floor((-one - start) * (samples / size) - half), zero)
    elif size < 0:
        first, step = samples - one, -one
    return samples, first, step, steps


@inlined
def _merge_derivatives(derivatives: Pointer, entry: int, count: int, dshift: Real, within_bin: Real) -> None:
    """A shift moves weight from a sample's first entry to its second. The size moves it `within_bin` times as fast."""
    spare, own = advance(derivatives, 2 * count), advance(derivatives, 2 * entry)
    spare[0] = spare[1] = spare[2] = spare[3] = 0
    own[0], own[1] = own[0] - dshift, own[1] - dshift * within_bin
    own[2], own[3] = own[2] + dshift, own[3] + dshift * within_bin


@inlined
def _integrate_bin(start: Real, size: Real, length: int, out: BinWeights, with_derivatives: bool) -> int:
    """Write the entries of a bin's integral, and return their number."""
    end, last = start + size, length - 1
    if size <= 0 or end < -1 or start > length:
        return 0
    count = 0
    first_pixel = int(min(max(start, 0), last))
    last_pixel = int(min(max(end, np.float32(0)) + 1, last))
    for pixel in range(first_pixel, last_pixel + 1):
        no_unroll()
        weight, dweight_dshift, dweight_dsize = _mean_of_tent(start - np.float32(pixel), size)
        if weight != 0 or (with_derivatives and (dweight_dshift != 0 or dweight_dsize != 0)):
            out.indices[count], out.values[count] = pixel, weight
            if with_derivatives:
                out.derivatives[2 * count], out.derivatives[2 * count + 1] = dweight_dshift, dweight_dsize
            count += 1
    return count


@inlined
def _mean_of_tent(start: Real, size: Real) -> tuple[Real, Real, Real]:
    """The mean of `max(0, 1 - |t|)` from `start` to `start + size`, and its derivatives by those two arguments.

    It is summed from the bin's overlaps with the tent's rising and falling sides. The difference of two antiderivatives
    would lose all its digits in a small bin.
    """
    zero, half, one = np.float32(0), np.float32(0.5), np.float32(1)
    rising = max(min(min(size, one), min(-start, start + one + size)), zero)
    falling = max(min(min(size, one), min(one - start, start + size)), zero)
    rising_from, falling_from = max(start, -one), max(start, zero)
    rising_fraction, falling_fraction = rising / size, falling / size
    weight = rising_fraction * (one + rising_from + half * rising)
    weight += falling_fraction * (one - falling_from - half * falling)
    moment = rising_fraction * (rising_from - start + half * rising)
    moment -= falling_fraction * (falling_from - start + half * falling)
    return weight, rising_fraction - falling_fraction, moment / size
