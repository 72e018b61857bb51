"""Arrays of any strides as kernel arguments.

Each value is read about once, so kernels are compiled for neither a stride nor an alignment.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import triton.language as tl

from regionops.runtime.cuda.language import jit
from regionops.runtime.cuda.recipe import Buffer, Scalar


class Rows(NamedTuple):
    """Any `(B, n)` or `(B, n, 4)` array."""

    data: Any
    image_stride: Any
    box_stride: Any
    column_stride: Any


class Grid(NamedTuple):
    """A `(B, H, W, A)` array, in which each image's entries are numbered in row-major order."""

    data: Any
    width: Any
    depth: Any
    image_stride: Any
    row_stride: Any
    column_stride: Any
    depth_stride: Any


def as_grid(buffer: Buffer) -> Grid:
    """`(B, n)` counts as `(B, 1, 1, n)`."""
    missing = 4 - len(buffer.shape)
    _, width, depth = (1,) * missing + buffer.shape[1:]
    strides = buffer.strides[0], *(0,) * missing, *buffer.strides[1:]
    return Grid(replace(buffer, aligned=False), width, depth, *(Scalar(stride, "int64") for stride in strides))


def as_rows(buffer: Buffer) -> Rows:
    strides = (*buffer.strides, 0, 0)[:3]
    return Rows(replace(buffer, aligned=False), *(Scalar(stride, "int64") for stride in strides))


@jit
def entries(rows: Rows, image: tl.tensor, indices: tl.tensor) -> tl.tensor:
    return rows.data + image * rows.image_stride + indices * rows.box_stride


@jit
def locate(grid: Grid, indices: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    cells = indices // grid.depth
    return cells // grid.width, cells % grid.width, indices % grid.depth


@jit
def load_entries(
    grid: Grid, image: tl.tensor, y: tl.tensor, x: tl.tensor, layer: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """In the type of their arithmetic."""
    offsets = y * grid.row_stride + x * grid.column_stride + layer * grid.depth_stride + grid.image_stride * image
    values = tl.load(grid.data + offsets, mask, 0.0)
    return values if values.dtype == tl.float64 else values.to(tl.float32)
