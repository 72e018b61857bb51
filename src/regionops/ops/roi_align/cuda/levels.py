"""A feature pyramid as kernel arguments: the finest level as `Maps`, and a tuple of the `coarser` levels.

A single map is a pyramid with no coarser level, for which all choices here vanish when the kernel is compiled.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.common.cuda.arrays import Maps, as_maps
from regionops.ops.common.cuda.boxes import Boxes, load_box
from regionops.ops.roi_align.shapes import AnyOptions
from regionops.runtime.cuda.language import jit
from regionops.runtime.cuda.recipe import Buffer, Constant, Scalar
from regionops.runtime.spec import arithmetic_type


class LevelMaps(NamedTuple):
    """The fields of `Maps` that differ between levels."""

    data: Any
    height: Any
    width: Any
    image_stride: Any
    channel_stride: Any
    row_stride: Any
    column_stride: Any


class CoarserLevel(NamedTuple):
    maps: LevelMaps
    scale: Any
    min_area: Any  # A box is pooled from the last level whose `min_area` it has.


def as_finest(levels: Sequence[Buffer]) -> Maps:
    """The finest level decides what a kernel is compiled for, so it keeps only the constants that all levels share."""
    finest, *others = map(as_maps, levels)
    if not all(isinstance(maps.channel_stride, Constant) for maps in others):
        finest = finest._replace(channel_stride=_variable(finest.channel_stride), channels_last=Constant(False))
    if not all(isinstance(maps.column_stride, Constant) for maps in others):
        finest = finest._replace(column_stride=_variable(finest.column_stride))
    return finest


def as_coarser(options: AnyOptions, levels: Sequence[Buffer]) -> tuple[CoarserLevel, ...]:
    dtype, coarser = arithmetic_type(levels[0].dtype), []
    for maps, (scale, min_area) in zip(map(as_maps, levels[1:]), options.levels()[1:], strict=True):
        level_maps = LevelMaps(*(_variable(getattr(maps, field)) for field in LevelMaps._fields))
        coarser.append(CoarserLevel(level_maps, Scalar(scale, dtype), Scalar(min_area, dtype)))
    return tuple(coarser)


def _variable(argument: Any) -> Any:
    return Scalar(argument.value, "int32") if isinstance(argument, Constant) else argument


@jit
def load_box_and_level(boxes: Boxes, box: tl.tensor, images: tl.tensor, coarser: tl.tuple) -> tl.tensor:
    """A box's level, followed by what `load_box` gives at that level's scale."""
    level, scale = tl.zeros((), tl.int32), boxes.scale
    if len(coarser) > 0:
        x1_ptr, step = boxes.data + box * boxes.box_stride + boxes.column_stride, boxes.column_stride
        width = tl.load(x1_ptr + 2 * step) - tl.load(x1_ptr)
        area = width * (tl.load(x1_ptr + 3 * step) - tl.load(x1_ptr + step))
        for i in tl.static_range(len(coarser)):
            level = tl.where(area >= coarser[i].min_area, i + 1, level)
            scale = tl.where(area >= coarser[i].min_area, coarser[i].scale, scale)
    scaled = Boxes(boxes.data, boxes.num_boxes, boxes.box_stride, boxes.column_stride, scale)
    image, top, left, bottom, right = load_box(scaled, box, images)
    return level, image, top, left, bottom, right


@jit
def level_size(level: tl.tensor, height: tl.tensor, width: tl.tensor, coarser: tl.tuple) -> tl.tensor:
    """A level's height and width, given the finest one's."""
    for i in tl.static_range(len(coarser)):
        height = tl.where(level == i + 1, coarser[i].maps.height, height)
        width = tl.where(level == i + 1, coarser[i].maps.width, width)
    return height, width


@jit
def select_level(level: tl.tensor, finest: Maps, coarser: tl.tuple) -> LevelMaps:
    data, image_stride, row_stride = finest.data, finest.image_stride, finest.row_stride
    channel_stride, column_stride = finest.channel_stride, finest.column_stride
    for i in tl.static_range(len(coarser)):
        is_selected, maps = level == i + 1, coarser[i].maps
        data = tl.where(is_selected, maps.data, data)
        image_stride = tl.where(is_selected, maps.image_stride, image_stride)
        row_stride = tl.where(is_selected, maps.row_stride, row_stride)
        if isinstance(finest.channel_stride, tl.tensor):
            channel_stride = tl.where(is_selected, maps.channel_stride, channel_stride)
        if isinstance(finest.column_stride, tl.tensor):
            column_stride = tl.where(is_selected, maps.column_stride, column_stride)
    height, width = level_size(level, finest.height, finest.width, coarser)
    return LevelMaps(data, height, width, image_stride, channel_stride, row_stride, column_stride)


@jit
def find_image(flat_image: tl.tensor, finest: Maps, coarser: tl.tuple) -> tuple[tl.tensor, LevelMaps]:
    """From `level * N + image`, the image and its level's maps. An invalid box's negative index stays as it is."""
    level = tl.maximum(flat_image, 0) // tl.maximum(finest.images, 1) if len(coarser) > 0 else 0
    return flat_image - level * finest.images, select_level(level, finest, coarser)
