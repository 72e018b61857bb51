"""What the pooling families' portable code shares: reading boxes and feature maps in stock tensor operations.

A tensor operation cannot give each bin a loop of its own. So the maps are flattened into a table with a row for each
pixel, and one loop serves all bins of all boxes: each step gathers one pixel for every bin, as `(K, height, width, C)`.
The memory that this needs is a few times that of the output. Axis 0 stands for the rows, and axis 1 for the columns.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from regionops.core.namespace import Array, Namespace, State
from regionops.core.sizes import known
from regionops.ops.common.maps import MAX_COUNT, map_sizes
from regionops.ops.common.pooling import FARTHEST, MAX_OUTPUT_SIDE, PADDING


class ScaledBoxes(NamedTuple):
    """Boxes in the coordinates of their maps. Each array is `(K, 1)`."""

    valid: Array  # finite, and of an image that exists. Other boxes get zeros for `image` and `ends`
    broken: Array  # neither valid nor padding, so the output is NaN
    image: Array
    ends: tuple[tuple[Array, Array], ...]  # `((y1, y2), (x1, x2))`, in pixels
    sizes: tuple[Any, Any, Any, Any]  # the maps' `(N, C, H, W)`; in a pyramid, the finest level's
    index_type: str
    lengths: tuple[Any, Any]  # `(H, W)` of each box's own map, ready for arithmetic with `ends`
    first_pixel: Array  # where that map starts in the `pixel_table`
    row_stride: Any  # its `W`, ready for arithmetic with `first_pixel`


def read_boxes(xp: Namespace, boxes: Array, scale: float, map_shape: Sequence[Any], layout: str) -> ScaledBoxes:
    return _read_level(xp, boxes, scale, map_sizes(map_shape, layout), index_type_for([map_shape]))


def read_pyramid_boxes(
    xp: Namespace, boxes: Array, levels: Sequence[tuple[float, float]], shapes: Sequence[Sequence[Any]], layout: str
) -> ScaledBoxes:
    """Each level is `(scale, min_area)`. A box gets the last level whose least area it has, or else the first."""
    index_type, pyramid = index_type_for(shapes), [map_sizes(shape, layout) for shape in shapes]
    rois = _read_level(xp, boxes, levels[0][0], pyramid[0], index_type)
    level_start: Any = 0
    for (scale, min_area), (finer, sizes) in zip(levels[1:], pairwise(pyramid), strict=True):
        level_start = level_start + finer[0] * finer[2] * finer[3]
        area = (boxes[:, 3:4] - boxes[:, 1:2]) * (boxes[:, 4:5] - boxes[:, 2:3])
        coarser = _read_level(xp, boxes, scale, sizes, index_type)
        coarser = coarser._replace(first_pixel=coarser.first_pixel + xp.number(level_start, coarser.image))
        rois = _where(xp, area >= xp.number(min_area, area), coarser, rois)
    return rois


def _where(xp: Namespace, condition: Array, chosen: ScaledBoxes, otherwise: ScaledBoxes) -> ScaledBoxes:
    """`xp.where` for the fields that depend on the level. Adding a zero turns a plain number into an array."""
    float_zero, int_zero = (xp.full((1, 1), 0, xp.dtype(like), like) for like in (chosen.ends[0][0], chosen.image))

    def pick(one: Any, other: Any, zero: Array = float_zero) -> Array:
        return xp.where(condition, zero + one, zero + other)

    top, bottom = map(pick, chosen.ends[0], otherwise.ends[0])
    left, right = map(pick, chosen.ends[1], otherwise.ends[1])
    height, width = map(pick, chosen.lengths, otherwise.lengths)
    return otherwise._replace(
        ends=((top, bottom), (left, right)),
        lengths=(height, width),
        first_pixel=pick(chosen.first_pixel, otherwise.first_pixel, int_zero),
        row_stride=pick(chosen.row_stride, otherwise.row_stride, int_zero),
    )


def index_type_for(shapes: Sequence[Sequence[Any]]) -> str:
    """The factor 2 is for `roi_align`, whose table may hold the maps twice."""
    is_small = all(known(*shape) for shape in shapes) and 2 * sum(map(math.prod, shapes)) < MAX_COUNT
    return "int32" if is_small else "int64"


def _read_level(
    xp: Namespace, boxes: Array, scale: float, sizes: tuple[Any, Any, Any, Any], index_type: str
) -> ScaledBoxes:
    images, _, height, width = sizes
    valid, broken, image = read_images(xp, boxes, 5, images, index_type)
    corners = xp.clip(xp.where(valid, boxes[:, 1:], 0) * scale, -FARTHEST, FARTHEST)
    ends = (corners[:, 1:2], corners[:, 3:4]), (corners[:, 0:1], corners[:, 2:3])
    lengths = xp.number(height, boxes), xp.number(width, boxes)
    first_pixel = image * xp.number(height * width, image)
    return ScaledBoxes(valid, broken, image, ends, sizes, index_type, lengths, first_pixel, xp.number(width, image))


def read_images(xp: Namespace, boxes: Array, columns: int, images: Any, index_type: str) -> tuple[Array, Array, Array]:
    """The `valid`, `broken` and `image` of `ScaledBoxes`."""
    index = boxes[:, :1]
    valid = (index >= 0) & (index < xp.number(images, boxes)) & xp.equal(index, xp.floor(index))
    for column in range(1, columns):
        valid = valid & xp.isfinite(boxes[:, column : column + 1])
    return valid, ~valid & ~xp.equal(index, PADDING), xp.astype(xp.where(valid, index, 0), index_type)


def bin_size(xp: Namespace, extent: Array, bins: int) -> Array:
    """`extent / bins`, correctly rounded, since a floor or a ceiling follows.

    XLA multiplies by a constant's reciprocal instead, and divides approximately on a GPU. So the quotient is corrected
    by its remainder, which is computed from parts of the quotient so short that every product is exact.
    """
    quotient = xp.abs(extent) / bins
    whole = xp.floor(quotient)
    coarse = xp.floor((quotient - whole) * MAX_OUTPUT_SIDE) / MAX_OUTPUT_SIDE
    remainder = ((xp.abs(extent) - whole * bins) - coarse * bins) - (quotient - whole - coarse) * bins
    corrected = xp.where(extent < 0, -(quotient + remainder / bins), quotient + remainder / bins)
    return xp.where((quotient > 0) & (quotient < 2**20), corrected, extent / bins)


def unfused(xp: Namespace, product: Array) -> Array:
    """Keep XLA from fusing a product with the sum that follows, which would move a coordinate by one bit."""
    return xp.clip(product, None, 64 * FARTHEST)


def round_half_away(xp: Namespace, value: Array) -> Array:
    whole = xp.floor(xp.abs(value))
    whole = xp.where(xp.abs(value) - whole >= 0.5, whole + 1, whole)
    return xp.where(value < 0, -whole, whole)


def per_row(array: Array) -> Array:
    """`(K, height)` or `(K, 1)`, to broadcast against `(K, height, width, C)`."""
    return array[:, :, None, None]


def per_column(array: Array) -> Array:
    """`(K, width)`, to broadcast against `(K, height, width, C)`."""
    return array[:, None, :, None]


def channels_last(xp: Namespace, array: Array, layout: str, dtype: str) -> Array:
    return xp.astype(xp.transpose(array, (0, 2, 3, 1)) if layout == "NCHW" else array, dtype)


def in_layout(xp: Namespace, array: Array, layout: str, dtype: str) -> Array:
    """The reverse of `channels_last`."""
    return xp.astype(xp.transpose(array, (0, 3, 1, 2)) if layout == "NCHW" else array, dtype)


def pixel_table(xp: Namespace, pyramid: Sequence[Array], layout: str, dtype: str) -> Array:
    """Each level's maps as `(N * H * W, C)`, and then a row of zeros, so that even an empty batch has a pixel."""
    parts = []
    for maps in pyramid:
        images, channels, height, width = map_sizes(xp.shape(maps), layout)
        parts.append(xp.reshape(channels_last(xp, maps, layout, dtype), (images * height * width, channels)))
    return xp.concatenate([*parts, xp.full((1, channels), 0, dtype, maps)], 0)


def pixel_indices(xp: Namespace, rois: ScaledBoxes, rows: Array, columns: Array) -> Array:
    """`(K, height, width)` indices into the `pixel_table`, from `(K, height)` rows and `(K, width)` columns."""
    rows, columns = xp.astype(rows, rois.index_type), xp.astype(columns, rois.index_type)
    row_starts = rois.first_pixel + rows * rois.row_stride
    return xp.where(rois.valid[:, :, None], row_starts[:, :, None] + columns[:, None, :], 0)


def zero_pixel_index(xp: Namespace, table: Array, like: Array) -> Array:
    """The index of a table's row of zeros. Gathering that row is far cheaper than masking what was gathered."""
    return xp.number(xp.shape(table)[0] - 1, like)


def for_each_pixel(
    xp: Namespace, steps: Sequence[Any], body: Callable[[Any, Any, State], State], state: State
) -> State:
    """`state = body(row_step, column_step, state)` in row-major order, for `steps` rows and columns."""
    rows, columns = steps
    return xp.repeat(rows * columns, lambda step, state: body(step // columns, step % columns, state), state)
