"""The arguments that every pooling operator takes, checked and brought into one form."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from regionops.core.check import Check, has_shape
from regionops.core.namespace import Array
from regionops.core.sizes import as_size, differs
from regionops.frameworks import framework_of
from regionops.frameworks.base import Framework
from regionops.ops.common.arguments import adopt, check_device, height_and_width, layout_name, number, real
from regionops.ops.common.maps import MAX_COUNT, check_map_limits, check_maps, in_layout, map_sizes
from regionops.ops.common.rotated import COLUMNS_HINT
from regionops.runtime.spec import Spec, arithmetic_type

Boxes = Array | Sequence[Array]
OutputSize = int | Sequence[int]

PADDING = -1
"""The image index of a box that only fills a row: zeros out, no gradient."""
BROKEN = -2
"""What kernels make of the image index of a box that is not finite or names no image: NaN out, no gradient."""

FARTHEST = 2.0**120
"""Scaled coordinates are clipped to this, so that the distance between two of them is finite."""

MAX_OUTPUT_SIDE = 4096
MAX_SAMPLING_RATIO = 1024
MAX_IMAGES = 2**24  # float32 holds no larger image index

OPTIONS_SCHEMA = "int pooled_height, int pooled_width, float spatial_scale, str layout"
"""The fields of `Pooling` in a schema."""

_FEW_BOXES = 128  # are checked sooner by Python than by NumPy
_FEW_IMAGES = 128


class BoxForm(NamedTuple):
    """A kind of box, without its image index."""

    columns: int
    hint: str  # for errors
    hint_with_index: str


UPRIGHT = BoxForm(4, "", "")
ROTATED = BoxForm(5, COLUMNS_HINT, ", with rows of (image index, cx, cy, w, h, angle)")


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


def map_and_boxes(operator: str, input: Array, boxes: Boxes, form: BoxForm = UPRIGHT) -> tuple[Framework, Array]:
    """The map's framework, and the boxes as one array with image indices, in the type of the geometry."""
    framework = framework_of(operator, "input", input)
    dtype = arithmetic_type(framework.namespace.dtype(input))
    if isinstance(boxes, (list, tuple)):
        return framework, _join(operator, framework, input, boxes, dtype, form)
    boxes = convert_boxes(operator, framework, boxes, dtype)
    values: Any = framework.peek(boxes)
    is_readable = values is not None and values.shape[1:] == (1 + form.columns,)
    if is_readable and len(shape := input.shape) == 4 and type(shape[0]) is int:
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


def _join(
    operator: str, framework: Framework, input: Array, per_image: Sequence[Array], dtype: str, form: BoxForm
) -> Array:
    xp = framework.namespace
    check, rows = framework.check(operator), []
    for image, given in enumerate(per_image):
        corners = convert_boxes(operator, framework, given, dtype)
        check.shape(f"boxes[{image}]", corners, "K", form.columns, hint=form.hint)
        check_device(operator, f"boxes[{image}]", corners, framework, "input", input)
        rows.append(xp.concatenate([xp.full((xp.shape(corners)[0], 1), image, dtype, corners), corners], 1))
    if len(input.shape) == 4:
        images = as_size(xp.shape(input)[0])
        if differs(images, len(rows)):
            check.fail(f"a list of boxes must have one array for each of the {images} images", len(rows))
        rule = f"input must have an image for each of the {len(rows)} arrays in the list of boxes"
        check.require(images == len(rows), rule, images)
    return check.guard(xp.concatenate(rows, 0) if rows else xp.full((0, 1 + form.columns), 0, dtype, input))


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


def pooled_spec(
    options: Pooling, check: Check, input: Spec, boxes: Spec, argument: str = "input", form: BoxForm = UPRIGHT
) -> Spec:
    """Check a pooling call, and describe its output. `argument` is what errors call the map."""
    bins = check_grid(check.operator, "output_size", (options.pooled_height, options.pooled_width))
    scale = options.spatial_scale
    check.require(0 < scale <= FARTHEST, "spatial_scale must be positive and finite", scale)
    check_maps(check, argument, input, options.layout)
    hint = form.hint_with_index
    if has_shape(boxes.shape, ("K", form.columns)) is True:
        advice = "put the image index in column 0, or pass a list"
        check.fail(f"boxes must have shape (K, {1 + form.columns}){hint}", f"{boxes.shape}; {advice}")
    check.shape("boxes", boxes, "K", 1 + form.columns, hint=hint)
    check.dtype("boxes", boxes, arithmetic_type(input.dtype), hint=f" for {input.dtype} input")

    count = boxes.shape[0]
    images, channels, height, width = map_sizes(input.shape, options.layout)
    check.require(
        (height * width > 0) | (count == 0), f"{argument} must have at least one pixel to pool from", input.shape
    )
    check.at_most(MAX_IMAGES, f"images in {argument}", images)
    check.at_most(MAX_COUNT, f"channels in {argument}", channels)
    check_map_limits(check, argument, height, width)
    check.at_most(MAX_COUNT, "bins in all boxes together", count, *bins)
    return Spec(in_layout(options.layout, count, channels, *bins), input.dtype)
