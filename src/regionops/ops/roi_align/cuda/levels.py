"""A pyramid as kernel arguments: its finest `Maps`, and a tuple of the `coarser` levels.

A single map is a pyramid with no coarser level, for which all choices here vanish when the kernel is compiled.
Kernels number the images of all levels together, finest level first.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.common.cuda.arrays import Boxes, Maps, as_maps, load_box
from regionops.ops.roi_align.shapes import AnyOptions
from regionops.runtime.cuda.language import jit
from regionops.runtime.cuda.recipe import Buffer, Constant, Scalar
from regionops.runtime.spec import arithmetic_type


class Layer(NamedTuple):
    """The fields of `Maps` that differ between levels."""

    data: Any
    height: Any
    width: Any
    image_stride: Any
    channel_stride: Any
    row_stride: Any
    column_stride: Any


class Coarser(NamedTuple):
    layer: Layer
    scale: Any
    least_area: Any


def as_finest(pyramid: Sequence[Buffer]) -> Maps:
    """These say what is compiled in, so they keep only the constants that all levels share."""
    finest, *others = map(as_maps, pyramid)
    if not all(isinstance(maps.channel_stride, Constant) for maps in others):
        finest = finest._replace(channel_stride=_variable(finest.channel_stride), channels_last=Constant(False))
    if not all(isinstance(maps.column_stride, Constant) for maps in others):
        finest = finest._replace(column_stride=_variable(finest.column_stride))
    return finest


def as_coarser(options: AnyOptions, pyramid: Sequence[Buffer]) -> tuple[Coarser, ...]:
    dtype, coarser = arithmetic_type(pyramid[0].dtype), []
    for maps, level in zip(map(as_maps, pyramid[1:]), options.levels()[1:], strict=True):
        layer = Layer(*(_variable(getattr(maps, field)) for field in Layer._fields))
        coarser.append(Coarser(layer, Scalar(level.scale, dtype), Scalar(level.least_area, dtype)))
    return tuple(coarser)


def _variable(argument: Any) -> Any:
    return Scalar(argument.value, "int32") if isinstance(argument, Constant) else argument


@jit
def load_box_and_level(boxes: Boxes, box: tl.tensor, images: tl.tensor, coarser: tl.tuple) -> tl.tensor:
    """A box's level, and what `load_box` gives on that level."""
    level, scale = tl.zeros((), tl.int32), boxes.scale
    if len(coarser) > 0:
        corner, step = boxes.data + box * boxes.box_stride + boxes.column_stride, boxes.column_stride
        area = (tl.load(corner + 2 * step) - tl.load(corner)) * (tl.load(corner + 3 * step) - tl.load(corner + step))
        for number in tl.static_range(len(coarser)):
            level = tl.where(area >= coarser[number].least_area, number + 1, level)
            scale = tl.where(area >= coarser[number].least_area, coarser[number].scale, scale)
    scaled = Boxes(boxes.data, boxes.total, boxes.box_stride, boxes.column_stride, scale)
    image, top, left, bottom, right = load_box(scaled, box, images)
    return level, image, top, left, bottom, right


@jit
def sides_of(level: tl.tensor, height: tl.tensor, width: tl.tensor, coarser: tl.tuple) -> tl.tensor:
    """A level's height and width, given the finest one's."""
    for number in tl.static_range(len(coarser)):
        height = tl.where(level == number + 1, coarser[number].layer.height, height)
        width = tl.where(level == number + 1, coarser[number].layer.width, width)
    return height, width


@jit
def layer_of(level: tl.tensor, maps: Maps, coarser: tl.tuple) -> Layer:
    data, image_stride, row_stride = maps.data, maps.image_stride, maps.row_stride
    channel_stride, column_stride = maps.channel_stride, maps.column_stride
    for number in tl.static_range(len(coarser)):
        is_it, layer = level == number + 1, coarser[number].layer
        data = tl.where(is_it, layer.data, data)
        image_stride = tl.where(is_it, layer.image_stride, image_stride)
        row_stride = tl.where(is_it, layer.row_stride, row_stride)
        if isinstance(maps.channel_stride, tl.tensor):
            channel_stride = tl.where(is_it, layer.channel_stride, channel_stride)
        if isinstance(maps.column_stride, tl.tensor):
            column_stride = tl.where(is_it, layer.column_stride, column_stride)
    height, width = sides_of(level, maps.height, maps.width, coarser)
    return Layer(data, height, width, image_stride, channel_stride, row_stride, column_stride)


@jit
def find_image(number: tl.tensor, maps: Maps, coarser: tl.tuple) -> tuple[tl.tensor, Layer]:
    """From an image's number among all levels, its number on its own, and that level. A negative one stays as it is."""
    level = tl.maximum(number, 0) // tl.maximum(maps.images, 1) if len(coarser) > 0 else 0
    return number - level * maps.images, layer_of(level, maps, coarser)
