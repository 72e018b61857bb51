"""Scores and deltas of any strides as kernel arguments.

Each value is read about once, so kernels are compiled for neither a stride nor an alignment.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import triton.language as tl

from regionops.runtime.cuda.language import jit
from regionops.runtime.cuda.recipe import Buffer, Scalar


class AnchorMap(NamedTuple):
    """A `(B, H, W, C)` array, such as an RPN's scores. Each image's values are numbered in row-major order."""

    ptr: Any
    width: Any
    channels: Any
    image_stride: Any
    y_stride: Any
    x_stride: Any
    channel_stride: Any


def as_anchor_map(buffer: Buffer) -> AnchorMap:
    """`(B, n)` counts as `(B, 1, 1, n)`."""
    missing = 4 - len(buffer.shape)
    _, width, channels = (1,) * missing + buffer.shape[1:]
    strides = buffer.strides[0], *(0,) * missing, *buffer.strides[1:]
    return AnchorMap(replace(buffer, aligned=False), width, channels, *(Scalar(stride, "int64") for stride in strides))


@jit
def unravel(values: AnchorMap, indices: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The `(y, x, channel)` of flat indices."""
    pixels = indices // values.channels
    return pixels // values.width, pixels % values.width, indices % values.channels


@jit
def load_values(
    values: AnchorMap, image: tl.tensor, y: tl.tensor, x: tl.tensor, channel: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Half-precision values are widened to float32."""
    offsets = y * values.y_stride + x * values.x_stride + channel * values.channel_stride + values.image_stride * image
    loaded = tl.load(values.ptr + offsets, mask, 0.0)
    return loaded if loaded.dtype == tl.float64 else loaded.to(tl.float32)
