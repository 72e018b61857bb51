"""Where an *item* lies on the feature map: one bin of one box, for one class of output channels."""

from dataclasses import replace
from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.common.cuda.arrays import Maps, as_maps, channels_first
from regionops.ops.common.cuda.boxes import BROKEN, FARTHEST, Boxes, as_boxes, load_box, round_half_away
from regionops.ops.ps_roi_pool import shapes
from regionops.ops.ps_roi_pool.shapes import AnyOptions, OffsetOptions, Rule
from regionops.runtime.cuda.language import clip, divide, jit
from regionops.runtime.cuda.recipe import Buffer, Constant, Scalar

WHOLE_PIXELS = tl.constexpr(shapes.WHOLE_PIXELS)
MXNET_WHOLE_PIXELS = tl.constexpr(shapes.MXNET_WHOLE_PIXELS)
ALIGNED = tl.constexpr(shapes.ALIGNED)
DEFORMED = tl.constexpr(shapes.DEFORMED)
SMALLEST_MXNET_EXTENT = tl.constexpr(shapes.SMALLEST_MXNET_EXTENT)


class Offsets(NamedTuple):
    data: Any  # (K, 2 * classes, part_rows, part_columns). Unlike with `Maps`, no kernel is compiled for its strides
    part_rows: Any
    part_columns: Any
    box_stride: Any
    channel_stride: Any
    row_stride: Any
    column_stride: Any
    trans_std: Any


class ItemArgs(NamedTuple):
    """All that locates the items, except the rule: Triton 3.6 loses constants that lie in a tuple within a tuple."""

    boxes: Boxes
    offsets: Any  # `Offsets`, in deformable pooling
    scale: Any
    images: Any
    height: Any
    width: Any
    classes: Any
    class_channels: Any  # output channels in each class


class ItemAxis(NamedTuple):
    """The geometry of some items along y or along x."""

    start: Any
    size: Any  # of a bin, or in deformable pooling of the step from one sample to the next
    samples: Any  # their number, or that of the pixels under a rule that averages whole pixels
    inv_count: Any  # the weight of each of those
    length: Any  # of the feature map
    extent: Any  # of the whole box
    first: Any  # `range(first, stop)` is the support: the pixels outside it have no weight
    stop: Any


def count_classes(options: AnyOptions, offset: Buffer | None) -> int:
    return 1 if offset is None else channels_first(offset, options.layout).shape[1] // 2


def as_items(options: AnyOptions, boxes: Buffer, offset: Buffer | None, maps: Buffer) -> ItemArgs:
    rule, classes = options.rule(), count_classes(options, offset)
    images, channels, height, width = maps.shape
    class_channels = channels // (rule.group_rows * rule.group_columns * classes)
    return ItemArgs(
        as_boxes(boxes, 1.0),  # MXNet rounds before it scales
        as_offsets(options, offset) if isinstance(options, OffsetOptions) and offset else Constant(0),
        Scalar(options.spatial_scale, boxes.dtype),
        images,
        height,
        width,
        Constant(1) if offset is None else classes,
        Scalar(class_channels, "int32", 1 if class_channels % 8 else 8),
    )


def as_offsets(options: OffsetOptions, offset: Buffer) -> Offsets:
    offset = channels_first(offset, options.layout)
    box_stride, channel_stride, row_stride, column_stride = (Scalar(stride, "int64") for stride in offset.strides)
    _, _, rows, columns = offset.shape
    trans_std = Scalar(options.trans_std, offset.dtype)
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
    """Which of the position-sensitive score maps a bin reads."""
    return row * rule.group_rows // rule.bin_rows * rule.group_columns + column * rule.group_columns // rule.bin_columns


@jit
def part_of(rule: Rule, bin: tl.tensor, BINS: tl.constexpr, parts: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Which offset a bin reads along one axis. MXNet's rule is in floating point: bin 13 of 22 reads 12 of 22."""
    return bin if rule.kind == ALIGNED else (divide(bin.to(dtype), BINS) * parts).to(tl.int32)


@jit
def offset_element(
    offsets: Offsets, box: tl.tensor, class_: tl.tensor, part_row: tl.tensor, part_column: tl.tensor
) -> tl.tensor:
    """Pointers to the x shifts. The y shifts are one channel further on."""
    plane_ptr = offsets.data + box * offsets.box_stride + 2 * class_ * offsets.channel_stride
    return plane_ptr + part_row * offsets.row_stride + part_column * offsets.column_stride


@jit
def locate_items(
    rule: Rule, items: ItemArgs, box: tl.tensor, class_: tl.tensor, row: tl.tensor, column: tl.tensor
) -> tl.tensor:
    """The items' images (or `PADDING` or `BROKEN`), and their y and x axes. All indices must be in range."""
    image, top, left, bottom, right = load_box(items.boxes, box, items.images)
    shift_x, shift_y = 0.0, 0.0
    if rule.has_offset:
        offsets = items.offsets
        part_row = part_of(rule, row, rule.bin_rows, offsets.part_rows, top.dtype)
        part_column = part_of(rule, column, rule.bin_columns, offsets.part_columns, top.dtype)
        ptrs = offset_element(offsets, box, class_, part_row, part_column)
        shift_x = tl.load(ptrs) * offsets.trans_std
        shift_y = tl.load(ptrs + offsets.channel_stride) * offsets.trans_std
        image = tl.where((image >= 0) & ((shift_x != shift_x) | (shift_y != shift_y)), BROKEN, image)
    y = _locate_axis(rule, items, image >= 0, top, bottom, shift_y, row, rule.bin_rows, items.height)
    x = _locate_axis(rule, items, image >= 0, left, right, shift_x, column, rule.bin_columns, items.width)
    return image, y, x


@jit
def _locate_axis(
    rule: Rule,
    items: ItemArgs,
    valid: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    shift: tl.tensor,
    bin: tl.tensor,
    BINS: tl.constexpr,
    length: tl.tensor,
) -> ItemAxis:
    origin, extent = _box_extent(rule, low, high, items.scale)
    size = divide(extent, BINS)
    start = bin * size + origin
    if rule.kind == WHOLE_PIXELS:
        first = clip(tl.floor(bin * size) + origin, 0, length - 1)
        stop = clip(tl.ceil((bin + 1) * size) + origin, 0, length - 1)
        start, samples = first, stop - first
    elif rule.kind == MXNET_WHOLE_PIXELS:
        first, stop = clip(tl.floor(start), 0, length), clip(tl.ceil((bin + 1) * size + origin), 0, length)
        start, samples = first, stop - first
    else:
        samples = tl.ceil(size) if rule.samples == 0 else tl.full(size.shape, rule.samples, size.dtype)
        if rule.has_offset:
            start += shift * extent
        if rule.kind == DEFORMED:
            size = divide(size, rule.samples)
        first_sample = sample_position(rule, start, size, samples, 0)
        last_sample = sample_position(rule, start, size, samples, samples - 1)
        lowest, highest = tl.minimum(first_sample, last_sample), tl.maximum(first_sample, last_sample)
        if rule.kind == ALIGNED:
            # In a bin of over 2^64 pixels the last sample overflows, and the support would take in all later bins.
            highest = tl.minimum(highest, start + tl.abs(size))
        valid &= (highest >= -1) & (lowest <= length)
        first, stop = tl.floor(clip(lowest, 0, length - 1)), tl.ceil(clip(highest, 0, length - 1)) + 1
        if rule.kind == ALIGNED and rule.has_offset:  # the pixel after a whole coordinate has a derivative
            stop = tl.floor(clip(highest + 1, 0, length - 1)) + 1
    count = samples
    if rule.kind == DEFORMED:  # Samples off the map are left out of the mean.
        count = tl.zeros_like(start)
        for sample in range(rule.samples):
            count += is_on_map(rule, start + sample * size, length).to(count.dtype)
    valid &= count > 0
    first, stop = tl.where(valid, first, 0).to(tl.int32), tl.where(valid, stop, 0).to(tl.int32)
    return ItemAxis(start, size, samples, tl.where(valid, 1 / count, 0), length, extent, first, stop)


@jit
def _box_extent(rule: Rule, low: tl.tensor, high: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Where a box starts, and its extent, in pixels."""
    if rule.kind == MXNET_WHOLE_PIXELS or rule.kind == DEFORMED:
        low, high = round_half_away(low), round_half_away(high) + 1
    low, high = clip(low * scale, -FARTHEST, FARTHEST), clip(high * scale, -FARTHEST, FARTHEST)
    if rule.kind == WHOLE_PIXELS:
        low = round_half_away(low)
        extent = tl.maximum(round_half_away(high) - low, 1)
    else:
        if rule.kind != MXNET_WHOLE_PIXELS:
            low, high = low - 0.5, high - 0.5
        extent = high - low
        if rule.kind != ALIGNED:
            extent = tl.maximum(extent, tl.full((), SMALLEST_MXNET_EXTENT, extent.dtype))
    return low, extent


@jit
def sample_position(rule: Rule, start: tl.tensor, size: tl.tensor, samples: tl.tensor, sample: tl.tensor) -> tl.tensor:
    if rule.kind == DEFORMED:
        distance = sample * size
    elif rule.samples > 0 and rule.samples & (rule.samples - 1) == 0:
        distance = (sample + 0.5) * size * (1 / rule.samples)  # as exact as dividing, and much cheaper
    else:
        distance = divide((sample + 0.5) * size, samples)
    return start + distance


@jit
def is_on_map(rule: Rule, position: tl.tensor, length: tl.tensor) -> tl.tensor:
    margin: tl.constexpr = 0.5 if rule.kind == DEFORMED else 1.0
    return (position >= -margin) & (position <= length - 1 + margin)
