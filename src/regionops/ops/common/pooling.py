"""The arguments that every pooling operator takes, checked and brought into one form."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from regionops.frameworks import framework_of
from regionops.frameworks.base import Framework
from regionops.frameworks.contract import Array
from regionops.frameworks.demands import shaped
from regionops.ops.checks import (
    MAX_COUNT,
    MAX_MAP_SIDE,
    adopt,
    check_device,
    check_layout,
    differs,
    height_and_width,
    known,
    layout_name,
    map_sizes,
    number,
    real,
)
from regionops.runtime.spec import FLOAT_TYPES, Spec, arithmetic_type

Boxes = Array | Sequence[Array]
OutputSize = int | Sequence[int]

PADDING = -1
"""The image index of a box that only fills a row: zeros out, no gradient."""
BROKEN = -2
"""What kernels make of the image index of a box that is not finite or names no image: NaN out, no gradient."""

FARTHEST = 2.0**120
"""Scaled coordinates are clipped to this, so that the distance between two of them is finite."""

MAX_OUTPUT_SIDE = 4096
MAX_IMAGES = 2**24  # float32 holds no larger image index

_FEW_BOXES = 128  # are checked sooner by Python than by NumPy
_FEW_IMAGES = 128


class Pooling(Protocol):
    """The options that all pooling operators have."""

    @property
    def pooled_height(self) -> int: ...
    @property
    def pooled_width(self) -> int: ...
    @property
    def spatial_scale(self) -> float: ...
    @property
    def layout(self) -> str: ...


def pooling_options(operator: str, output_size: Any, spatial_scale: Any, layout: Any) -> tuple[int, int, float, str]:
    """The fields of `Pooling`, as plain Python values."""
    height, width = height_and_width(operator, "output_size", output_size)
    layout = layout_name(operator, layout)
    return height, width, number(operator, "spatial_scale", spatial_scale), layout


def grid(operator: str, argument: str, value: Any) -> tuple[int, int]:
    """A number of bins, parts or positions on each axis."""
    return check_grid(operator, argument, height_and_width(operator, argument, value))


def check_grid(operator: str, argument: str, sides: tuple[int, int]) -> tuple[int, int]:
    if min(sides) < 1 or max(sides) > MAX_OUTPUT_SIDE:
        raise ValueError(f"{operator}: {argument} must be between 1 and {MAX_OUTPUT_SIDE}, got {sides}")
    return sides


def map_and_boxes(operator: str, input: Array, boxes: Boxes) -> tuple[Framework, Array]:
    """The map's framework, and the boxes as one `(K, 5)` array in the type of the geometry."""
    framework = framework_of(operator, "input", input)
    dtype = arithmetic_type(framework.namespace.dtype(input))
    if isinstance(boxes, (list, tuple)):
        return framework, _join(operator, framework, input, boxes, dtype)
    boxes = convert_boxes(operator, framework, boxes, dtype)
    values = framework.peek(boxes)
    if values is not None and values.shape[1:] == (5,) and len(shape := input.shape) == 4 and shape[0] is not None:
        _check_image_indices(operator, values[:, 0], shape[0])
    return framework, boxes


def convert_boxes(operator: str, framework: Framework, value: object, dtype: str) -> Array:
    boxes = adopt(operator, "boxes", value, framework)
    if boxes is None:
        raise TypeError(
            f"{operator}: boxes must be a {framework.name} array like input, or a list with one for each image, "
            f"got {type(value).__module__}.{type(value).__name__}"
        )
    return real(operator, "boxes", boxes, framework, dtype)


def _join(operator: str, framework: Framework, input: Array, per_image: Sequence[Array], dtype: str) -> Array:
    xp = framework.namespace
    rows = []
    for image, given in enumerate(per_image):
        corners = convert_boxes(operator, framework, given, dtype)
        if len(corners.shape) != 2 or differs(corners.shape[1], 4):
            raise ValueError(f"{operator}: boxes[{image}] must have shape (K, 4), got {tuple(corners.shape)}")
        check_device(operator, f"boxes[{image}]", corners, framework, "input", input)
        rows.append(xp.concatenate([xp.full((xp.shape(corners)[0], 1), image, dtype, corners), corners], 1))
    if len(input.shape) == 4 and differs(input.shape[0], len(rows)):
        raise ValueError(
            f"{operator}: a list of boxes must have one array for each of the {input.shape[0]} images, got {len(rows)}"
        )
    boxes = xp.concatenate(rows, 0) if rows else xp.full((0, 5), 0, dtype, input)
    if len(input.shape) == 4 and input.shape[0] is None:
        rule = f"input must have an image for each of the {len(rows)} arrays in the list of boxes"
        (boxes,) = framework.demand(operator, [shaped(rule, xp.shape(input), len(rows), "any", "any", "any")], [boxes])
    return boxes


def _check_image_indices(operator: str, indices: Any, images: int) -> None:
    if len(indices) <= _FEW_BOXES and _usual_indices(min(images, _FEW_IMAGES)).issuperset(indices.tolist()):
        return
    named = (indices >= PADDING) & (indices < images) & (indices == np.floor(indices))
    if not named.all():
        row = int(named.argmin())
        raise ValueError(
            f"{operator}: boxes[{row}, 0] must be the index of one of the {images} images, or -1 for padding, "
            f"got {indices[row]:g}"
        )


@functools.cache
def _usual_indices(images: int) -> frozenset[int]:
    return frozenset(range(PADDING, images))


def pooled_spec(operator: str, options: Pooling, input: Spec, boxes: Spec, argument: str = "input") -> Spec:
    """Check a pooling call, and describe its result. `argument` is what errors call the map."""
    _check_options(operator, options)
    if len(input.shape) != 4:
        raise ValueError(f"{operator}: {argument} must have shape ({', '.join(options.layout)}), got {input.shape}")
    if input.dtype not in FLOAT_TYPES:
        raise TypeError(f"{operator}: {argument} must be float32, float64, float16 or bfloat16, got {input.dtype}")
    if len(boxes.shape) != 2 or differs(boxes.shape[1], 5):
        hint = "; put the image index in column 0, or pass a list" if boxes.shape[1:] == (4,) else ""
        raise ValueError(f"{operator}: boxes must have shape (K, 5), got {boxes.shape}{hint}")
    if boxes.dtype != arithmetic_type(input.dtype):
        raise TypeError(
            f"{operator}: boxes must be {arithmetic_type(input.dtype)} for {input.dtype} input, got {boxes.dtype}"
        )
    images, channels, height, width = map_sizes(input.shape, options.layout)
    count, bins = boxes.shape[0], (options.pooled_height, options.pooled_width)
    if known(height, width) and height * width == 0 and differs(count, 0):
        raise ValueError(f"{operator}: {argument} must have at least one cell to pool from, got {input.shape}")
    for subject, sizes, limit in (
        (f"images in {argument}", (images,), MAX_IMAGES),
        (f"channels in {argument}", (channels,), MAX_COUNT),
        (f"rows in {argument}", (height,), MAX_MAP_SIDE),
        (f"columns in {argument}", (width,), MAX_MAP_SIDE),
        (f"cells in an image of {argument}", (height, width), MAX_COUNT),
        ("bins in all boxes together", (count, *bins), MAX_COUNT),
    ):
        if known(*sizes) and math.prod(sizes) > limit:
            raise ValueError(f"{operator}: there may be at most {limit} {subject}, got {math.prod(sizes)}")
    return Spec((count, channels, *bins) if options.layout == "NCHW" else (count, *bins, channels), input.dtype)


def _check_options(operator: str, options: Pooling) -> None:
    check_grid(operator, "output_size", (options.pooled_height, options.pooled_width))
    if not 0 < options.spatial_scale <= FARTHEST:
        raise ValueError(f"{operator}: spatial_scale must be positive and finite, got {options.spatial_scale}")
    check_layout(operator, options.layout)
