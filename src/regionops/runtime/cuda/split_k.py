"""Cutting long sums into *slices*, where a result is too small to give every multiprocessor a part of it.

Each slice is summed into a copy of the result, and the copies are then added in order. The cuts depend on shapes
alone, so the bits repeat.
"""

import math
from dataclasses import replace

import triton.language as tl

from regionops.runtime.cuda.language import jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Recipe, Scalar
from regionops.runtime.spec import arithmetic_type, ceil_divide

_BLOCK = 512


def allocate_partials(recipe: Recipe, result: Buffer, slices: int) -> Buffer:
    """Copies of a dense result, one after the other along its first axis."""
    sums = recipe.allocate((slices * result.shape[0], *result.shape[1:]), arithmetic_type(result.dtype))
    return replace(sums, strides=(math.prod(result.shape[1:]), *result.strides[1:]))


def reduce_partials(recipe: Recipe, sums: Buffer, result: Buffer) -> None:
    size, slices = math.prod(result.shape), sums.shape[0] // result.shape[0]
    # Alignment would depend on the size, and so decide which kernel is compiled.
    arguments = replace(sums, aligned=False), slices, Scalar(size, "int64"), replace(result, aligned=False)
    recipe.launch(reduce_partials_kernel, ceil_divide(size, _BLOCK))(*arguments, BLOCK=_BLOCK)


@jit
def reduce_partials_kernel(
    sums: tl.tensor, slices: tl.tensor, size: tl.tensor, result: tl.tensor, BLOCK: tl.constexpr
) -> None:
    pdl_wait()
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), sums.dtype.element_ty)
    for slice in tl.range(slices, loop_unroll_factor=4):
        total += tl.load(sums + slice * size + place, place < size)
    tl.store(result + place, total, place < size)
