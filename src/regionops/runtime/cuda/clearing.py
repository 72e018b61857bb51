"""Zeroing scratch memory, for kernels that add to it with atomics."""

import math

import triton.language as tl

from regionops.runtime.cuda.language import jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Recipe, Scalar
from regionops.runtime.spec import ceil_divide

_BLOCK = 1024


def clear(recipe: Recipe, dense: Buffer) -> None:
    size = math.prod(dense.shape)
    recipe.launch(clear_kernel, ceil_divide(size, _BLOCK))(dense, Scalar(size, "int64"), BLOCK=_BLOCK)


@jit
def clear_kernel(data_ptr: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    """One program zeroes a block of elements."""
    pdl_wait()
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(data_ptr + index, 0, index < size)
