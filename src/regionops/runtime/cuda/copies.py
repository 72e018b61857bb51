"""Contiguous copies, for kernels that take no strides."""

import math

import triton.language as tl

from regionops.runtime.cuda.language import jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Recipe, Scalar
from regionops.runtime.spec import Spec, ceil_divide

_BLOCK = 512


def contiguous(recipe: Recipe, array: Buffer) -> Buffer:
    """The array itself if it lies in row-major order, and otherwise a copy that does."""
    size, wanted = math.prod(array.shape), Spec(array.shape, array.dtype).strides()
    if not size or all(length == 1 or a == b for length, a, b in zip(array.shape, array.strides, wanted, strict=True)):
        return array
    copy = recipe.allocate(array.shape, array.dtype)
    shape, strides = (tuple([Scalar(each, "int64") for each in sizes]) for sizes in (array.shape, array.strides))
    launch = recipe.launch(contiguous_kernel, ceil_divide(size, _BLOCK))
    launch(array, shape, strides, copy, Scalar(size, "int64"), BLOCK=_BLOCK)
    return copy


@jit
def contiguous_kernel(
    source_ptr: tl.tensor,
    shape: tl.tuple,
    strides: tl.tuple,
    target_ptr: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Copy a strided array of any rank into row-major order. One program writes `BLOCK` adjacent elements."""
    pdl_wait()
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    rest, offset = index, tl.zeros_like(index)
    for axis in tl.static_range(len(shape) - 1, 0, -1):
        offset += rest % shape[axis] * strides[axis]
        rest //= shape[axis]
    offset += rest * strides[0]
    tl.store(target_ptr + index, tl.load(source_ptr + offset, index < size), index < size)
