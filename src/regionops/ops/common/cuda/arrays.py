"""Maps, boxes and results as kernel arguments."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.common import pooling
from regionops.runtime.cuda.language import clip, jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Constant, Recipe, Scalar
from regionops.runtime.spec import ITEM_SIZES, ceil_divide

PADDING = tl.constexpr(pooling.PADDING)
BROKEN = tl.constexpr(pooling.BROKEN)
FARTHEST = tl.constexpr(pooling.FARTHEST)
INFINITY = tl.constexpr(math.inf)

# Elements in the widest load of the narrowest type.
_WIDEST_VECTOR = 8
_COPY_BLOCK = 64
_THREADS = tl.constexpr(128)  # of most programs


class Maps(NamedTuple):
    """Any `(N, C, H, W)` array. In pooled results and their gradients, a box takes the place of an image."""

    data: Any
    images: Any
    channels: Any
    height: Any
    width: Any
    image_stride: Any
    channel_stride: Any
    row_stride: Any
    column_stride: Any
    channels_last: Any


class Boxes(NamedTuple):
    data: Any
    total: Any
    box_stride: Any
    column_stride: Any
    scale: Any


def channels_first(buffer: Buffer, layout: str) -> Buffer:
    return buffer if layout == "NCHW" else buffer.permute(0, 3, 1, 2)


def is_channels_last(buffer: Buffer) -> bool:
    return buffer.strides[1] == 1 and buffer.strides[3] != 1


def _is_ready_to_gather(buffer: Buffer) -> bool:
    """Whether a channels-last copy would be read no faster."""
    return is_channels_last(buffer) or buffer.shape[1] < _WIDEST_VECTOR


def as_maps(buffer: Buffer) -> Maps:
    """Kernels learn which axis is dense and how many channels can be loaded at once, but no size."""
    images, channels, height, width = buffer.shape
    image_stride, channel_stride, row_stride, column_stride = buffer.strides
    image_span = sum(size * stride for size, stride in zip(buffer.shape[1:], buffer.strides[1:], strict=True))
    offset_type = "int32" if image_span < 2**31 else "int64"
    vector = 1
    if is_channels_last(buffer):
        vector = math.gcd(_WIDEST_VECTOR, image_stride, row_stride, column_stride)
    return Maps(
        buffer,
        images,
        Scalar(channels, "int32", math.gcd(_WIDEST_VECTOR, channels)),
        height,
        width,
        Scalar(image_stride, "int64", vector),
        Constant(1) if is_channels_last(buffer) else Scalar(channel_stride, offset_type),
        Scalar(row_stride, offset_type, vector),
        Constant(1) if column_stride == 1 else Scalar(column_stride, offset_type, vector),
        Constant(is_channels_last(buffer)),
    )


def as_pooled(buffer: Buffer) -> Maps:
    """Kernels are compiled for an output size. If its bins are dense, their strides become part of each instruction."""
    maps, (_, channels, rows, columns) = as_maps(buffer), buffer.shape
    if buffer.strides[1:] != (rows * columns, columns, 1) or channels * rows * columns >= 2**31:
        return maps
    return maps._replace(channel_stride=Constant(rows * columns), row_stride=Constant(columns))


def as_boxes(buffer: Buffer, scale: float) -> Boxes:
    box_stride, column_stride = (Scalar(stride, "int64") for stride in buffer.strides)
    return Boxes(buffer, buffer.shape[0], box_stride, column_stride, Scalar(scale, buffer.dtype))


def for_gathering(recipe: Recipe, pyramid: Sequence[Buffer], pooled: Buffer, launch_cost: int = 0) -> list[Buffer]:
    """Each level's maps, or channels-last copies if that pays.

    On an H100 a copy costs about as much for each cell as it saves for each bin, and in a half type half as much.
    `launch_cost` comes on top, as a number of elements that could be copied in that time.
    """
    count, channels, bin_rows, bin_columns = pooled.shape
    cells = sum(maps.shape[0] * maps.shape[2] * maps.shape[3] for maps in pyramid if not _is_ready_to_gather(maps))
    worth = 2 if ITEM_SIZES[pooled.dtype] == 2 else 1
    pays = channels * (count * bin_rows * bin_columns * worth - cells) > launch_cost
    if all(map(_is_ready_to_gather, pyramid)) or not recipe.either("channels_last_copy", pays, channels):
        return list(pyramid)
    return [maps if _is_ready_to_gather(maps) else _channels_last_copy(recipe, maps) for maps in pyramid]


def _channels_last_copy(recipe: Recipe, maps: Buffer) -> Buffer:
    copy = recipe.allocate(maps.shape, maps.dtype, channels_last=True)
    launch_copy(recipe, as_maps(maps), as_maps(copy))
    return copy


def launch_copy(recipe: Recipe, source: Maps, target: Maps) -> None:
    images, channels, height, width = source.data.shape
    programs = images * ceil_divide(height * width, _COPY_BLOCK) * ceil_divide(channels, _COPY_BLOCK)
    recipe.launch(copy_maps, programs)(source, target, BLOCK=_COPY_BLOCK)


@jit
def copy_maps(source: Maps, target: Maps, BLOCK: tl.constexpr) -> None:
    """One program copies a run of cells for a block of channels."""
    pdl_wait()
    channel_blocks = tl.cdiv(source.channels, BLOCK)
    cell_blocks = (source.height * source.width - 1) // BLOCK + 1  # `tl.cdiv` would overflow near the limit
    program = tl.program_id(0)
    channel = program % channel_blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    cell = program // channel_blocks % cell_blocks * BLOCK + tl.arange(0, BLOCK)[:, None]
    image, row, column = program // channel_blocks // cell_blocks, cell // source.width, cell % source.width
    mask = (row < source.height) & (channel < source.channels)
    values = tl.load(element(source, image, channel, row, column), mask)
    tl.store(element(target, image, channel, row, column), values, mask)


@jit
def element(maps: Maps, image: tl.tensor, channel: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Pointers to a tile whose first axis runs over cells and whose last runs over adjacent channels."""
    return element_in(maps, maps.channels_last, image, channel, row, column)


@jit
def element_in(
    maps: tl.tuple, CHANNELS_LAST: tl.constexpr, image: tl.tensor, channel: tl.tensor, row: tl.tensor, column: tl.tensor
) -> tl.tensor:
    """`element`, for anything with the data and strides of `Maps`. No constant survives being returned in a tuple."""
    cell = row * maps.row_stride + column * maps.column_stride
    if CHANNELS_LAST or isinstance(maps.channel_stride, tl.tensor):
        places = maps.data + image * maps.image_stride + channel * maps.channel_stride + cell
    else:
        # From `as_pooled`. Threads are dealt out over cells and then channels, so the high bits of a block's channels
        # are known when a thread is compiled. Added last, they cost no register. Any `own` gives the same addresses.
        own: tl.constexpr = (channel.numel - 1) & -max(_THREADS // cell.numel, 1)
        places = maps.data + image * maps.image_stride + (cell + (channel & ~own) * maps.channel_stride)
        places += (channel & own) * maps.channel_stride
    # Triton deals out threads along the axis it believes densest, then the next, and its versions break ties
    # differently. Claiming pairs along the first axis settles that. No load gets wider, for lack of alignment.
    run: tl.constexpr = places.shape[len(places.shape) - 1] if CHANNELS_LAST else 1
    return tl.max_contiguous(places, [2, run] if len(places.shape) == 2 else [2, 1, run])


@jit
def load_box(boxes: Boxes, box: tl.tensor, images: tl.tensor) -> tl.tensor:
    """A box's image (or `PADDING` or `BROKEN`), and its top, left, bottom and right in cells (or zeros)."""
    row = boxes.data + box * boxes.box_stride
    index = tl.load(row)
    left, top = tl.load(row + boxes.column_stride), tl.load(row + 2 * boxes.column_stride)
    right, bottom = tl.load(row + 3 * boxes.column_stride), tl.load(row + 4 * boxes.column_stride)
    live = (index >= 0) & (index < images) & (index == tl.floor(index))
    live &= (tl.abs(left) < INFINITY) & (tl.abs(top) < INFINITY)
    live &= (tl.abs(right) < INFINITY) & (tl.abs(bottom) < INFINITY)
    image = tl.where(live, index, tl.where(index == PADDING, PADDING, BROKEN)).to(tl.int32)
    top, left = _in_cells(top, boxes.scale, live), _in_cells(left, boxes.scale, live)
    return image, top, left, _in_cells(bottom, boxes.scale, live), _in_cells(right, boxes.scale, live)


@jit
def _in_cells(coordinate: tl.tensor, scale: tl.tensor, live: tl.tensor) -> tl.tensor:
    return clip(tl.where(live, coordinate, 0) * scale, -FARTHEST, FARTHEST)


@jit
def round_half_away(value: tl.tensor) -> tl.tensor:
    whole = tl.floor(tl.abs(value))
    whole = tl.where(tl.abs(value) - whole >= 0.5, whole + 1, whole)
    return tl.where(value < 0, -whole, whole)
