"""The boxes that go into `proposal` and come out of it. Both functions are stock operations in every framework."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar, cast

import numpy as np

from regionops.frameworks import framework_of
from regionops.frameworks.contract import Array
from regionops.ops import checks
from regionops.ops.nms.kernels import check_box_count
from regionops.ops.regions.arguments import PADDING
from regionops.runtime.spec import arithmetic_type

Values = TypeVar("Values")

_MAX_CELL_ANCHORS = 2**16  # each is worked out in Python


def anchor_grid(
    map_size: int | Sequence[int] | Array,
    stride: float | Sequence[float],
    sizes: float | Sequence[float],
    aspect_ratios: float | Sequence[float] = (0.5, 1, 2),
    *,
    like: Array | None = None,
) -> Array:
    """The anchors of one feature map, as torchvision's `AnchorGenerator` makes them.

    Each cell has an anchor for each aspect ratio and, within that, for each size. They are centred on the cell's
    top left corner, and their half widths and half heights are rounded to whole pixels.

    Args:
        map_size: The map's `(height, width)`, or one int for both.
        stride: Pixels from one cell to the next, as one number or as `(down, across)`.
        sizes: The square roots of the anchors' areas, in pixels.
        aspect_ratios: Heights over widths.
        like: An array whose framework and device the result gets. Without it the result is NumPy's.

    Returns:
        `(H, W, A, 4)` boxes `(x1, y1, x2, y2)`: float64 if `like` is, and otherwise float32.

    Example:
        >>> anchor_grid((2, 3), 16, [32], [0.5, 1])[1, 2]
        array([[ 9.,  5., 55., 27.],
               [16.,  0., 48., 32.]], dtype=float32)
    """
    name = "anchor_grid"
    like = np.empty(0, np.float32) if like is None else like
    framework = framework_of(name, "like", like)
    xp = framework.namespace
    given: Any = map_size
    if ((len(given),) if isinstance(given, (list, tuple)) else getattr(given, "shape", ())) == (2,):
        # In a TensorFlow graph a side may be a tensor with no value yet.
        sides = given[0], given[1]
        height, width = (side if xp.is_size(side) else checks.integer(name, "map_size", side) for side in sides)
    else:
        height, width = checks.height_and_width(name, "map_size", map_size)
    strides = checks.positive_numbers(name, "stride", stride)
    if len(strides) > 2:
        raise ValueError(f"{name}: stride must be a number or (down, across), got {stride!r}")
    ratios = checks.positive_numbers(name, "aspect_ratios", aspect_ratios)
    sizes = checks.positive_numbers(name, "sizes", sizes)
    if (depth := len(ratios) * len(sizes)) > _MAX_CELL_ANCHORS:
        raise ValueError(f"{name}: there may be at most {_MAX_CELL_ANCHORS} anchors in a cell, got {depth}")
    reaches = [
        (round(size / math.sqrt(ratio) / 2), round(size * math.sqrt(ratio) / 2)) for ratio in ratios for size in sizes
    ]
    if checks.known(height, width):
        if min(height, width) < 0 or max(height, width) > checks.MAX_MAP_SIDE:
            raise ValueError(f"{name}: map_size must be between 0 and {checks.MAX_MAP_SIDE}, got {(height, width)}")
        check_box_count(name, height * width * len(reaches))

    rows: list[Sequence[Any]] = [(strides[-1], 0, strides[-1], 0), (0, strides[0], 0, strides[0])]
    rows += [(-across, -down, across, down) for across, down in reaches]
    table = xp.constant(rows, arithmetic_type(xp.dtype(like)), like)
    shifts = xp.arange(height, table)[:, None, None] * table[1] + xp.arange(width, table)[:, None] * table[0]
    return shifts[:, :, None] + table[2:]


def to_rois(boxes: Values, counts: Array | None = None) -> Values:
    """A padded batch of boxes in the form that the pooling operators take.

    Args:
        boxes: `(N, n, 4)`, as from `proposal`.
        counts: `(N,)` integers: how many of each image's boxes are real. The others get the image index -1, for
            which pooling gives zeros and no gradient.

    Returns:
        `(N * n, 5)` rows of `(image index, x1, y1, x2, y2)`: float64 if `boxes` is, and otherwise float32.

    Example:
        >>> import numpy as np
        >>> to_rois(np.ones((2, 2, 4), np.float32), np.array([2, 1]))[:, 0]
        array([ 0.,  0.,  1., -1.], dtype=float32)
    """
    name = "to_rois"
    framework = framework_of(name, "boxes", boxes)
    xp = framework.namespace
    if getattr(boxes, "ndim", 0) is None:
        raise ValueError(f"{name}: boxes must have a known rank; use tf.ensure_shape")
    checks.check_shape(name, "boxes", boxes, "N", "n", 4)
    dtype = arithmetic_type(xp.dtype(boxes))
    corners = checks.real(name, "boxes", framework.adopt(boxes), framework, dtype)
    corners = checks.with_shape(name, "boxes must have shape (N, n, 4)", corners, framework, "N", "n", 4)
    images, count, _ = xp.shape(corners)
    index = xp.arange(images, corners)[:, None]
    if counts is None:
        index = index + xp.full((1, count), 0, dtype, corners)
    else:
        counts = checks.whole(name, "counts", checks.array(name, "counts", counts, framework, "boxes"), framework)
        checks.check_shape(name, "counts", counts, corners.shape[0])
        checks.check_device(name, "counts", counts, framework, "boxes", corners)
        counts = checks.with_shape(name, "counts must have an entry for each image", counts, framework, images)
        index = xp.where(xp.arange(count, counts) < counts[:, None], index, PADDING)
    return cast(Values, xp.reshape(xp.concatenate([index[:, :, None], corners], 2), (images * count, 5)))
