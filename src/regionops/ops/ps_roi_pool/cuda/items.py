"""Where an item lies on the maps, and what its cells weigh. Weights are worked out where they are used."""

from dataclasses import replace
from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.common.cuda.arrays import (
    BROKEN,
    FARTHEST,
    Boxes,
    Maps,
    as_boxes,
    as_maps,
    channels_first,
    load_box,
    round_half_away,
)
from regionops.ops.ps_roi_pool import shapes
from regionops.ops.ps_roi_pool.shapes import AnyOptions, DeformOptions, Rule
from regionops.runtime.cuda.language import clip, divide, jit
from regionops.runtime.cuda.recipe import Buffer, Constant, Scalar

CELLS = tl.constexpr(shapes.CELLS)
MXNET_CELLS = tl.constexpr(shapes.MXNET_CELLS)
ALIGNED = tl.constexpr(shapes.ALIGNED)
DEFORMED = tl.constexpr(shapes.DEFORMED)
SMALLEST_MXNET_EXTENT = tl.constexpr(shapes.SMALLEST_MXNET_EXTENT)


class Offsets(NamedTuple):
    """`(K, 2 * classes, part rows, part columns)`. Unlike `Maps`, no kernel is compiled for its strides."""

    data: Any
    part_rows: Any
    part_columns: Any
    box_stride: Any
    channel_stride: Any
    row_stride: Any
    column_stride: Any
    trans_std: Any


class Items(NamedTuple):
    """All that places the items, beside the rule. Triton 3.6 loses constants that lie in a tuple within a tuple."""

    boxes: Boxes
    offsets: Any
    scale: Any
    images: Any
    height: Any
    width: Any
    classes: Any
    class_channels: Any
    """Output channels in each class."""


class Axis(NamedTuple):
    """Items along the rows or along the columns."""

    start: Any
    size: Any
    """Of a bin, or for the deformed rule of the step from one sample to the next."""
    samples: Any
    """Their number, or that of the whole cells."""
    share: Any
    """What one of those weighs."""
    length: Any
    """Of the map."""
    extent: Any
    """Of the whole box."""
    first: Any
    stop: Any
    """With `first`, a band of cells outside which all weights are zero."""


def count_classes(options: AnyOptions, offset: Buffer | None) -> int:
    return 1 if offset is None else channels_first(offset, shapes.layout).shape[1] // 2


def as_items(options: AnyOptions, boxes: Buffer, offset: Buffer | None, maps: Buffer) -> Items:
    rule, classes = shapes.rule(), count_classes(options, offset)
    images, channels, height, width = maps.shape
    class_channels = channels // (rule.group_rows * rule.group_columns * classes)
    return Items(
        as_boxes(boxes, 1.0),  # MXNet rounds before it scales
        as_offsets(options, offset) if isinstance(options, DeformOptions) and offset else Constant(0),
        Scalar(shapes.spatial_scale, boxes.dtype),
        images,
        height,
        width,
        Constant(1) if offset is None else classes,
        Scalar(class_channels, "int32", 1 if class_channels % 8 else 8),
    )


def as_offsets(options: DeformOptions, offset: Buffer) -> Offsets:
    offset = channels_first(offset, shapes.layout)
    box_stride, channel_stride, row_stride, column_stride = (Scalar(stride, "int64") for stride in offset.strides)
    _, _, rows, columns = offset.shape
    trans_std = Scalar(shapes.trans_std, offset.dtype)
    return Offsets(offset, rows, columns, box_stride, channel_stride, row_stride, column_stride, trans_std)


def split_positions(rule: Rule, maps: Buffer) -> tuple[Maps, Constant | Scalar]:
    """The channels of position 0, one for each output channel, and the stride from one position to the next."""
    positions = rule.group_rows * rule.group_columns
    if positions == 1:
        return as_maps(maps), Constant(0)
    (images, channels, *sides), (image_stride, channel_stride, *strides) = maps.shape, maps.strides
    shape = images, channels // positions, *sides
    first = replace(maps, shape=shape, strides=(image_stride, channel_stride * positions, *strides))
    return as_maps(first), Scalar(channel_stride, "int64")


@jit
def position_of(rule: Rule, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return row * rule.group_rows // rule.bin_rows * rule.group_columns + column * rule.group_columns // rule.bin_columns


@jit
def part_of(bin: tl.tensor, BINS: tl.constexpr, parts: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """In floating point, as in the originals, where bin 13 of 22 reads part 12 of 22."""
    return (divide(bin.to(dtype), BINS) * parts).to(tl.int32)


@jit
def offset_element(
    offsets: Offsets, box: tl.tensor, class_: tl.tensor, part_row: tl.tensor, part_column: tl.tensor
) -> tl.tensor:
    """Pointers to the x shifts. The y shifts are one channel further on."""
    plane = offsets.data + box * offsets.box_stride + 2 * class_ * offsets.channel_stride
    return plane + part_row * offsets.row_stride + part_column * offsets.column_stride


@jit
def place_items(
    rule: Rule, items: Items, box: tl.tensor, class_: tl.tensor, row: tl.tensor, column: tl.tensor
) -> tl.tensor:
    """The items' images (or `PADDING` or `BROKEN`) and their two axes. All indices must be in range."""
    image, top, left, bottom, right = load_box(items.boxes, box, items.images)
    shift_x, shift_y = 0.0, 0.0
    if rule.kind == DEFORMED:
        offsets = items.offsets
        part_row = part_of(row, rule.bin_rows, offsets.part_rows, top.dtype)
        part_column = part_of(column, rule.bin_columns, offsets.part_columns, top.dtype)
        places = offset_element(offsets, box, class_, part_row, part_column)
        shift_x = tl.load(places) * offsets.trans_std
        shift_y = tl.load(places + offsets.channel_stride) * offsets.trans_std
        image = tl.where((image >= 0) & ((shift_x != shift_x) | (shift_y != shift_y)), BROKEN, image)
    down = _place(rule, items, image >= 0, top, bottom, shift_y, row, rule.bin_rows, items.height)
    return image, down, _place(rule, items, image >= 0, left, right, shift_x, column, rule.bin_columns, items.width)


@jit
def _place(
    rule: Rule,
    items: Items,
    live: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    shift: tl.tensor,
    bin: tl.tensor,
    BINS: tl.constexpr,
    length: tl.tensor,
) -> Axis:
    origin, extent = _span(rule, low, high, items.scale)
    size = divide(extent, BINS)
    start = bin * size + origin
    if rule.kind == CELLS:
        first = clip(tl.floor(bin * size) + origin, 0, length - 1)
        stop = clip(tl.ceil((bin + 1) * size) + origin, 0, length - 1)
        start, samples = first, stop - first
    elif rule.kind == MXNET_CELLS:
        first, stop = clip(tl.floor(start), 0, length), clip(tl.ceil((bin + 1) * size + origin), 0, length)
        start, samples = first, stop - first
    else:
        samples = tl.ceil(size) if rule.samples == 0 else tl.full(size.shape, rule.samples, size.dtype)
        if rule.kind == DEFORMED:
            start, size = start + shift * extent, divide(size, rule.samples)
        one, other = _sample(rule, start, size, samples, 0), _sample(rule, start, size, samples, samples - 1)
        lowest, highest = tl.minimum(one, other), tl.maximum(one, other)
        if rule.kind == ALIGNED:
            # In a bin of over 2^64 cells the last position overflows, and the band would take in all later bins.
            highest = tl.minimum(highest, start + tl.abs(size))
        live &= (highest >= -1) & (lowest <= length)
        first, stop = tl.floor(clip(lowest, 0, length - 1)), tl.ceil(clip(highest, 0, length - 1)) + 1
    count = samples
    if rule.kind == DEFORMED:
        count = tl.zeros_like(start)
        for number in range(rule.samples):
            count += _accepts(rule, start + number * size, length).to(count.dtype)
    live &= count > 0
    first, stop = tl.where(live, first, 0).to(tl.int32), tl.where(live, stop, 0).to(tl.int32)
    return Axis(start, size, samples, tl.where(live, 1 / count, 0), length, extent, first, stop)


@jit
def _span(rule: Rule, low: tl.tensor, high: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Where a box starts, and its extent, in cells."""
    if rule.kind == MXNET_CELLS or rule.kind == DEFORMED:
        low, high = round_half_away(low), round_half_away(high) + 1
    low, high = clip(low * scale, -FARTHEST, FARTHEST), clip(high * scale, -FARTHEST, FARTHEST)
    if rule.kind == CELLS:
        low = round_half_away(low)
        extent = tl.maximum(round_half_away(high) - low, 1)
    else:
        if rule.kind != MXNET_CELLS:
            low, high = low - 0.5, high - 0.5
        extent = high - low
        if rule.kind != ALIGNED:
            extent = tl.maximum(extent, tl.full((), SMALLEST_MXNET_EXTENT, extent.dtype))
    return low, extent


@jit
def _sample(rule: Rule, start: tl.tensor, size: tl.tensor, samples: tl.tensor, number: tl.tensor) -> tl.tensor:
    if rule.kind == DEFORMED:
        distance = number * size
    elif rule.samples > 0 and rule.samples & (rule.samples - 1) == 0:
        distance = (number + 0.5) * size * (1 / rule.samples)  # as exact as dividing, and much cheaper
    else:
        distance = divide((number + 0.5) * size, samples)
    return start + distance


@jit
def _accepts(rule: Rule, position: tl.tensor, length: tl.tensor) -> tl.tensor:
    margin: tl.constexpr = 0.5 if rule.kind == DEFORMED else 1.0
    return (position >= -margin) & (position <= length - 1 + margin)


@jit
def count_patches(rule: Rule, axis: Axis, SPAN: tl.constexpr) -> tl.tensor:
    """How many runs of `SPAN` cells it takes to cover all that an item reads. One holds both cells of a sample."""
    patches = tl.cdiv(tl.max(axis.stop - axis.first), SPAN)
    if rule.kind == ALIGNED and rule.samples > 0:
        patches = tl.minimum(patches, rule.samples)
    return patches


@jit
def next_patch(rule: Rule, axis: Axis, number: tl.tensor, previous: tl.tensor, SPAN: tl.constexpr) -> tl.tensor:
    """Where a run starts, counted from the band's first cell: after the run before, but no earlier than its sample.

    Deformed samples are denser. Looking for gaps between them costs registers, and a fifth of the time.
    """
    start = tl.zeros_like(previous) + number * SPAN
    if rule.kind == ALIGNED and rule.samples > 0:
        rank = tl.where(axis.size < 0, rule.samples - 1 - number, number)
        position = _sample(rule, axis.start, axis.size, axis.samples, rank)
        cell = tl.where(position > 0, tl.minimum(position, axis.length - 1), 0).to(tl.int32)
        start = tl.maximum(previous + SPAN, cell - axis.first)
    return start


@jit
def count_steps(rule: Rule, axis: Axis, SPAN: tl.constexpr) -> tl.tensor:
    """How many of an item's samples can weigh on `SPAN` adjacent cells.

    Adaptive samples lie over half a cell apart. Two more allow for rounding.
    """
    if rule.kind == ALIGNED and rule.samples == 0:
        steps = tl.max(tl.where(axis.share > 0, tl.minimum(axis.samples, 2 * SPAN + 5), 0).to(tl.int32))
    else:
        steps = rule.samples
    return steps


@jit
def weigh(rule: Rule, axis: Axis, origin: tl.tensor, distances: tl.tuple, steps: tl.tensor) -> tl.tensor:
    """For the cells at each of some distances after `origin`: their weights, and the slopes of those by a shift.

    A slope is zero where a sample lies on a whole coordinate.
    """
    zeros: tl.tuple = ()
    for rank in tl.static_range(len(distances)):
        zeros += (tl.zeros((axis.start + distances[rank]).shape, axis.share.dtype),)
    weights, slopes = zeros, zeros
    if rule.kind == CELLS or rule.kind == MXNET_CELLS:
        weights = ()
        for rank in tl.static_range(len(distances)):
            inside = (axis.start - origin <= distances[rank]) & (distances[rank] < axis.start + axis.samples - origin)
            weights += (tl.where(inside, axis.share, 0),)
    else:
        number = tl.zeros_like(axis.start)
        if rule.samples == 0:
            before = (origin - 1 - axis.start) * (axis.samples / axis.size) - 0.5
            number = tl.where(before > 0, tl.minimum(tl.floor(before), axis.samples - 1), 0)
        for _ in range(steps):
            position = _sample(rule, axis.start, axis.size, axis.samples, number)
            counts = _accepts(rule, position, axis.length) & (number < axis.samples)
            position, share = tl.where(counts, clip(position, 0, axis.length - 1), 0), tl.where(counts, axis.share, 0)
            below = tl.floor(position)
            fraction, lower = position - below, below.to(tl.int32) - origin
            weights = _add_pair(weights, distances, lower, (1 - fraction) * share, fraction * share)
            slope = tl.where(fraction > 0, share, 0)
            slopes = _add_pair(slopes, distances, lower, -slope, slope)
            number += 1
    return weights, slopes


@jit
def _add_pair(totals: tl.tuple, distances: tl.tuple, lower: tl.tensor, near: tl.tensor, far: tl.tensor) -> tl.tuple:
    """Add `near` to the cell at distance `lower`, and `far` to the next."""
    sums: tl.tuple = ()
    for rank in tl.static_range(len(distances)):
        added = tl.where(distances[rank] == lower, near, tl.where(distances[rank] == lower + 1, far, 0))
        sums += (totals[rank] + added,)
    return sums
