"""Reading boxes and maps in stock tensor operations.

Portable code works on all bins of all boxes at once, as `(K, height, width, C)`, and loops over the cells of a
bin. Its memory is therefore a few times that of the result.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from regionops.core.namespace import Array, Namespace, State
from regionops.core.sizes import known
from regionops.ops.common.maps import MAX_COUNT, map_sizes
from regionops.ops.common.pooling import FARTHEST, MAX_OUTPUT_SIDE, PADDING


class Regions(NamedTuple):
    """Each array is `(K, 1)`. Boxes that are not live have harmless stand-ins for their image and ends."""

    live: Array
    broken: Array
    image: Array
    ends: tuple[tuple[Array, Array], ...]
    """In cells, for the rows and then for the columns."""
    sizes: tuple[Any, Any, Any, Any]
    """The maps' `(N, C, H, W)`."""
    index_type: str
    lengths: tuple[Any, Any]
    """The rows and the columns of each box's map, ready for arithmetic with `ends`."""
    first_cell: Array
    """Where each box's map starts in `as_cells`."""
    pitch: Any
    """The columns again, ready for arithmetic with `first_cell`."""


def read_boxes(xp: Namespace, boxes: Array, scale: float, map_shape: Sequence[Any], layout: str) -> Regions:
    return _read_level(xp, boxes, scale, map_sizes(map_shape, layout), _index_type([map_shape]))


def read_pyramid_boxes(
    xp: Namespace, boxes: Array, levels: Sequence[tuple[float, float]], shapes: Sequence[Sequence[Any]], layout: str
) -> Regions:
    """Each level is its scale, and the least area of its boxes. `sizes` are the finest level's."""
    index_type, pyramid = _index_type(shapes), [map_sizes(shape, layout) for shape in shapes]
    regions = _read_level(xp, boxes, levels[0][0], pyramid[0], index_type)
    start: Any = 0
    for (scale, least_area), (finer, sizes) in zip(levels[1:], pairwise(pyramid), strict=True):
        start = start + finer[0] * finer[2] * finer[3]
        area = (boxes[:, 3:4] - boxes[:, 1:2]) * (boxes[:, 4:5] - boxes[:, 2:3])
        coarser = _read_level(xp, boxes, scale, sizes, index_type)
        coarser = coarser._replace(first_cell=coarser.first_cell + xp.number(start, coarser.image))
        regions = _choose(xp, area >= xp.number(least_area, area), coarser, regions)
    return regions


def _choose(xp: Namespace, condition: Array, chosen: Regions, otherwise: Regions) -> Regions:
    real, whole = (xp.full((1, 1), 0, xp.dtype(like), like) for like in (chosen.ends[0][0], chosen.image))

    def pick(one: Any, other: Any, zero: Array = real) -> Array:
        return xp.where(condition, zero + one, zero + other)

    (top, bottom), (left, right) = (map(pick, *pair) for pair in zip(chosen.ends, otherwise.ends, strict=True))
    rows, columns = map(pick, chosen.lengths, otherwise.lengths)
    return otherwise._replace(
        ends=((top, bottom), (left, right)),
        lengths=(rows, columns),
        first_cell=pick(chosen.first_cell, otherwise.first_cell, whole),
        pitch=pick(chosen.pitch, otherwise.pitch, whole),
    )


def _index_type(shapes: Sequence[Sequence[Any]]) -> str:
    is_small = all(known(*shape) for shape in shapes) and 2 * sum(map(math.prod, shapes)) < MAX_COUNT
    return "int32" if is_small else "int64"


def _read_level(
    xp: Namespace, boxes: Array, scale: float, sizes: tuple[Any, Any, Any, Any], index_type: str
) -> Regions:
    index = boxes[:, :1]
    live = (index >= 0) & (index < xp.number(sizes[0], boxes)) & xp.equal(index, xp.floor(index))
    for column in range(1, 5):
        live = live & xp.isfinite(boxes[:, column : column + 1])
    corners = xp.clip(xp.where(live, boxes[:, 1:], 0) * scale, -FARTHEST, FARTHEST)
    ends = (corners[:, 1:2], corners[:, 3:4]), (corners[:, 0:1], corners[:, 2:3])
    image = xp.astype(xp.where(live, index, 0), index_type)
    broken, lengths = ~live & ~xp.equal(index, PADDING), (xp.number(sizes[2], boxes), xp.number(sizes[3], boxes))
    first_cell, pitch = image * xp.number(sizes[2] * sizes[3], image), xp.number(sizes[3], image)
    return Regions(live, broken, image, ends, sizes, index_type, lengths, first_cell, pitch)


def bin_size(xp: Namespace, extent: Array, bins: int) -> Array:
    """`extent / bins`, correctly rounded, since a floor or a ceiling follows.

    XLA multiplies by a constant's reciprocal instead, and divides approximately on a GPU. The remainder is found
    in parts so short that every product is exact, and corrects the quotient.
    """
    quotient = xp.abs(extent) / bins
    whole = xp.floor(quotient)
    coarse = xp.floor((quotient - whole) * MAX_OUTPUT_SIDE) / MAX_OUTPUT_SIDE
    remainder = ((xp.abs(extent) - whole * bins) - coarse * bins) - (quotient - whole - coarse) * bins
    corrected = xp.where(extent < 0, -(quotient + remainder / bins), quotient + remainder / bins)
    return xp.where((quotient > 0) & (quotient < 2**20), corrected, extent / bins)


def rounded(xp: Namespace, product: Array) -> Array:
    """The product as it stands. XLA would fuse it with the sum that follows, and so move a position by one bit."""
    return xp.clip(product, None, 64 * FARTHEST)


def round_half_away(xp: Namespace, value: Array) -> Array:
    whole = xp.floor(xp.abs(value))
    whole = xp.where(xp.abs(value) - whole >= 0.5, whole + 1, whole)
    return xp.where(value < 0, -whole, whole)


def down(by_row: Array) -> Array:
    """`(K, height)`, ready to meet `(K, height, width, C)`."""
    return by_row[:, :, None, None]


def across(by_column: Array) -> Array:
    """`(K, width)`, ready to meet `(K, height, width, C)`."""
    return by_column[:, None, :, None]


def cell_numbers(xp: Namespace, regions: Regions, rows: Array, columns: Array) -> Array:
    """Where each bin's cell is in `as_cells`, as `(K, height, width)`."""
    rows, columns = xp.astype(rows, regions.index_type), xp.astype(columns, regions.index_type)
    starts = regions.first_cell + rows * regions.pitch
    return xp.where(regions.live[:, :, None], starts[:, :, None] + columns[:, None, :], 0)


def zero_row(xp: Namespace, cells: Array, like: Array) -> Array:
    """The number of the last row. Reading that is far cheaper than masking what was read."""
    return xp.number(xp.shape(cells)[0] - 1, like)


def channels_last(xp: Namespace, array: Array, layout: str, dtype: str) -> Array:
    return xp.astype(xp.transpose(array, (0, 2, 3, 1)) if layout == "NCHW" else array, dtype)


def in_layout(xp: Namespace, array: Array, layout: str, dtype: str) -> Array:
    """The reverse of `channels_last`."""
    return xp.astype(xp.transpose(array, (0, 3, 1, 2)) if layout == "NCHW" else array, dtype)


def as_cells(xp: Namespace, pyramid: Sequence[Array], layout: str, dtype: str) -> Array:
    """Each level's maps as `(N * H * W, C)`, and then a row of zeros, which gives an empty batch's boxes a cell."""
    parts = []
    for maps in pyramid:
        images, channels, height, width = map_sizes(xp.shape(maps), layout)
        parts.append(xp.reshape(channels_last(xp, maps, layout, dtype), (images * height * width, channels)))
    return xp.concatenate([*parts, xp.full((1, channels), 0, dtype, maps)], 0)


def for_each_cell(
    xp: Namespace, counts: Sequence[Any], body: Callable[[Any, Any, State], State], state: State
) -> State:
    """`state = body(row step, column step, state)` in row-major order, for `counts` rows and columns."""
    rows, columns = counts
    return xp.repeat(rows * columns, lambda step, state: body(step // columns, step % columns, state), state)
