"""Reading boxes and maps in stock tensor operations.

Portable code works on all bins of all boxes at once, as `(K, height, width, C)`, and loops over the cells of a
bin. Its memory is therefore a few times that of the result.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from regionops.frameworks.base import Namespace, State
from regionops.frameworks.contract import Array
from regionops.ops.checks import MAX_COUNT, map_sizes
from regionops.ops.regions.arguments import FARTHEST, MAX_OUTPUT_SIDE, PADDING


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


def read_boxes(xp: Namespace, boxes: Array, scale: float, map_shape: Sequence[Any], layout: str) -> Regions:
    sizes = map_sizes(map_shape, layout)
    index = boxes[:, :1]
    live = (index >= 0) & (index < xp.number(sizes[0], boxes)) & xp.equal(index, xp.floor(index))
    for column in range(1, 5):
        live = live & xp.isfinite(boxes[:, column : column + 1])
    corners = xp.clip(xp.where(live, boxes[:, 1:], 0) * scale, -FARTHEST, FARTHEST)
    ends = (corners[:, 1:2], corners[:, 3:4]), (corners[:, 0:1], corners[:, 2:3])
    small = all(isinstance(size, int) for size in sizes) and 2 * math.prod(sizes) < MAX_COUNT
    index_type = "int32" if small else "int64"
    image = xp.astype(xp.where(live, index, 0), index_type)
    return Regions(live, ~live & ~xp.equal(index, PADDING), image, ends, sizes, index_type)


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
    _, _, height, width = regions.sizes
    rows, columns = xp.astype(rows, regions.index_type), xp.astype(columns, regions.index_type)
    starts = (regions.image * xp.number(height, rows) + rows) * xp.number(width, rows)
    return xp.where(regions.live[:, :, None], starts[:, :, None] + columns[:, None, :], 0)


def zero_row(xp: Namespace, cells: Array, like: Array) -> Array:
    """The number of the last row. Reading that is far cheaper than masking what was read."""
    return xp.number(xp.shape(cells)[0] - 1, like)


def channels_last(xp: Namespace, array: Array, layout: str, dtype: str) -> Array:
    return xp.astype(xp.transpose(array, (0, 2, 3, 1)) if layout == "NCHW" else array, dtype)


def in_layout(xp: Namespace, array: Array, layout: str, dtype: str) -> Array:
    """The reverse of `channels_last`."""
    return xp.astype(xp.transpose(array, (0, 3, 1, 2)) if layout == "NCHW" else array, dtype)


def as_cells(xp: Namespace, regions: Regions, input: Array, layout: str, dtype: str) -> Array:
    """The maps as `(N * H * W + 1, C)`. The last row is zeros, and gives the boxes of an empty batch a cell."""
    images, channels, height, width = regions.sizes
    cells = xp.reshape(channels_last(xp, input, layout, dtype), (images * height * width, channels))
    return xp.concatenate([cells, xp.full((1, channels), 0, dtype, input)], 0)


def for_each_cell(
    xp: Namespace, counts: Sequence[Any], body: Callable[[Any, Any, State], State], state: State
) -> State:
    """`state = body(row step, column step, state)` in row-major order, for `counts` rows and columns."""
    rows, columns = counts
    return xp.repeat(rows * columns, lambda step, state: body(step // columns, step % columns, state), state)
