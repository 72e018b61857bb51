"""Which pixels an item reads along one axis, and their weights. No table holds these: each kernel computes them."""

import triton.language as tl

from regionops.ops.ps_roi_pool.cuda.items import (
    ALIGNED,
    MXNET_WHOLE_PIXELS,
    WHOLE_PIXELS,
    ItemAxis,
    is_on_map,
    sample_position,
)
from regionops.ops.ps_roi_pool.shapes import Rule
from regionops.runtime.cuda.language import clip, jit


@jit
def count_patches(rule: Rule, axis: ItemAxis, SIDE: tl.constexpr) -> tl.tensor:
    """How many patches of `SIDE` pixels cover all that any item reads. One is enough for both pixels of a sample."""
    patches = tl.cdiv(tl.max(axis.stop - axis.first), SIDE)
    if rule.kind == ALIGNED and rule.samples > 0:
        patches = tl.minimum(patches, rule.samples)
    return patches


@jit
def next_patch(rule: Rule, axis: ItemAxis, patch: tl.tensor, previous: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    """Where a patch starts, counted from `axis.first`: after the previous patch, but no earlier than its sample.

    Deformable samples are denser. Looking for gaps between them costs registers, and a fifth of the time.
    """
    start = tl.zeros_like(previous) + patch * SIDE
    if rule.kind == ALIGNED and rule.samples > 0:
        sample = tl.where(axis.size < 0, rule.samples - 1 - patch, patch)
        position = sample_position(rule, axis.start, axis.size, axis.samples, sample)
        pixel = tl.where(position > 0, tl.minimum(position, axis.length - 1), 0).to(tl.int32)
        start = tl.maximum(previous + SIDE, pixel - axis.first)
    return start


@jit
def max_samples(rule: Rule, axis: ItemAxis, PIXELS: tl.constexpr) -> tl.tensor:
    """How many of an item's samples can give weight to a run of `PIXELS` pixels."""
    if rule.kind == ALIGNED and rule.samples == 0:
        # Adaptive samples lie over half a pixel apart. Two more allow for rounding.
        count = tl.max(tl.where(axis.inv_count > 0, tl.minimum(axis.samples, 2 * PIXELS + 5), 0).to(tl.int32))
    else:
        count = rule.samples
    return count


@jit
def axis_weights(rule: Rule, axis: ItemAxis, origin: tl.tensor, distances: tl.tuple, steps: tl.tensor) -> tl.tensor:
    """For the pixels at each of some distances after `origin`: their weights, and the derivatives of those by a shift.

    `steps` comes from `max_samples`. On a whole coordinate, only an aligned sample adds to the derivatives.
    """
    zeros: tl.tuple = ()
    for i in tl.static_range(len(distances)):
        zeros += (tl.zeros((axis.start + distances[i]).shape, axis.inv_count.dtype),)
    weights, derivatives = zeros, zeros
    if rule.kind == WHOLE_PIXELS or rule.kind == MXNET_WHOLE_PIXELS:
        weights = ()
        for i in tl.static_range(len(distances)):
            inside = (axis.start - origin <= distances[i]) & (distances[i] < axis.start + axis.samples - origin)
            weights += (tl.where(inside, axis.inv_count, 0),)
    else:
        sample = tl.zeros_like(axis.start)
        if rule.samples == 0:  # Adaptive samples can be many, so start just before `origin - 1`.
            before = (origin - 1 - axis.start) * (axis.samples / axis.size) - 0.5
            sample = tl.where(before > 0, tl.minimum(tl.floor(before), axis.samples - 1), 0)
        for _ in range(steps):
            position = sample_position(rule, axis.start, axis.size, axis.samples, sample)
            valid = is_on_map(rule, position, axis.length) & (sample < axis.samples)
            is_unclamped = (position >= 0) & (position < axis.length - 1)
            position = tl.where(valid, clip(position, 0, axis.length - 1), 0)
            weight = tl.where(valid, axis.inv_count, 0)
            below = tl.floor(position)
            fraction, lower = position - below, below.to(tl.int32) - origin
            weights = _add_pair(weights, distances, lower, (1 - fraction) * weight, fraction * weight)
            derivative = tl.where(is_unclamped if rule.kind == ALIGNED else fraction > 0, weight, 0)
            derivatives = _add_pair(derivatives, distances, lower, -derivative, derivative)
            sample += 1
    return weights, derivatives


@jit
def _add_pair(totals: tl.tuple, distances: tl.tuple, lower: tl.tensor, near: tl.tensor, far: tl.tensor) -> tl.tuple:
    """Add `near` to the pixel at distance `lower`, and `far` to the next."""
    sums: tl.tuple = ()
    for i in tl.static_range(len(distances)):
        added = tl.where(distances[i] == lower, near, tl.where(distances[i] == lower + 1, far, 0))
        sums += (totals[i] + added,)
    return sums
