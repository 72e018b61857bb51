"""Boxes, or a value for each box, of any strides as a kernel argument. No kernel is compiled for their alignment."""

from dataclasses import replace
from typing import Any, NamedTuple

import triton.language as tl

from regionops.runtime.cuda.language import jit
from regionops.runtime.cuda.recipe import Buffer, Scalar


class StridedRows(NamedTuple):
    """A `(B,)`, `(B, n)` or `(B, n, columns)` array."""

    ptr: Any
    image_stride: Any
    row_stride: Any
    column_stride: Any


def as_rows(buffer: Buffer) -> StridedRows:
    strides = (*buffer.strides, 0, 0)[:3]
    return StridedRows(replace(buffer, aligned=False), *(Scalar(stride, "int64") for stride in strides))


@jit
def row_ptrs(rows: StridedRows, image: tl.tensor, indices: tl.tensor) -> tl.tensor:
    return rows.ptr + image * rows.image_stride + indices * rows.row_stride
