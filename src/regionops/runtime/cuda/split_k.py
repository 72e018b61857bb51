"""Split-K: sharing long sums among several programs, where an output has too few tiles to fill the GPU.

Each split writes its partial sums to its own copy of the output, and a last kernel adds the copies in order. The splits
depend on shapes alone, so the result is deterministic.
"""

import math
from dataclasses import replace

import triton.language as tl

from regionops.runtime.cuda.language import jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Recipe, Scalar
from regionops.runtime.spec import arithmetic_type, ceil_divide

_BLOCK = 512


def allocate_partials(recipe: Recipe, output: Buffer, num_splits: int) -> Buffer:
    """A copy of a dense output for each split, one after the other along its first axis."""
    partials = recipe.allocate((num_splits * output.shape[0], *output.shape[1:]), arithmetic_type(output.dtype))
    return replace(partials, strides=(math.prod(output.shape[1:]), *output.strides[1:]))


def reduce_partials(recipe: Recipe, partials: Buffer, output: Buffer) -> None:
    size, num_splits = math.prod(output.shape), partials.shape[0] // output.shape[0]
    # Alignment would depend on the size, and so decide which kernel is compiled.
    partials, output = replace(partials, aligned=False), replace(output, aligned=False)
    launch = recipe.launch(reduce_partials_kernel, ceil_divide(size, _BLOCK))
    launch(partials, num_splits, Scalar(size, "int64"), output, BLOCK=_BLOCK)


@jit
def reduce_partials_kernel(
    partials_ptr: tl.tensor, num_splits: tl.tensor, size: tl.tensor, output_ptr: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Sum `(num_splits, size)` partials in a fixed order into the `(size,)` output. A program owns `BLOCK` elements."""
    pdl_wait()
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), partials_ptr.dtype.element_ty)
    for split in tl.range(num_splits, loop_unroll_factor=4):
        total += tl.load(partials_ptr + split * size + index, index < size)
    tl.store(output_ptr + index, total, index < size)
