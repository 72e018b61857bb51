"""A call's arrays with a single leading axis, and how its pairs are divided among programs."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.box_iou.shapes import BackwardInputs, BackwardOptions
from regionops.ops.common.cuda.rows import StridedRows, as_rows
from regionops.runtime.cuda.copies import contiguous
from regionops.runtime.cuda.language import jit
from regionops.runtime.cuda.recipe import Buffer, Recipe
from regionops.runtime.cuda.split_k import allocate_partials, reduce_partials
from regionops.runtime.spec import Spec, ceil_divide

WARP = tl.constexpr(32)

_TARGET_PROGRAMS = 4096  # of one warp, which about fill an H100
_MAX_SPLITS = 256


class Reduction(NamedTuple):
    """How the backward pass adds up pairs. A program is one warp, and each thread has one own box."""

    grad_output: StridedRows  # (B, own, others)
    target_ptr: Any  # (num_splits, B, own, columns)
    num_images: Any
    num_own: Any
    num_others: Any
    split_size: Any  # of the others: a multiple of `WARP`


def as_batch(recipe: Recipe, array: Buffer, rank: int = 3) -> Buffer:
    """With one leading axis, in that rank. Only an array with several may be copied."""
    if len(array.shape) <= rank:
        return array if len(array.shape) == rank else array.as_batch()
    shape = math.prod(array.shape[: 1 - rank]), *array.shape[1 - rank :]
    return replace(contiguous(recipe, array), shape=shape, strides=Spec(shape, array.dtype).strides())


class BackwardPlan:
    """Few own boxes cannot fill the GPU. The others are then cut into ranges, each with its own sums (split-K)."""

    def __init__(self, recipe: Recipe, options: BackwardOptions, x: BackwardInputs[Buffer], grad_boxes: Buffer) -> None:
        self.own, self.others = as_batch(recipe, x.boxes1), as_batch(recipe, x.boxes2)
        grad_output = as_batch(recipe, x.grad_output, 2 if options.aligned else 3)
        if options.of_boxes2:
            self.own, self.others = self.others, self.own
            grad_output = grad_output if options.aligned else grad_output.permute(0, 2, 1)
        (images, own, _), others = self.own.shape, self.others.shape[1]
        blocks, words = images * ceil_divide(own, WARP.value), max(ceil_divide(others, WARP.value), 1)
        num_splits = 1 if options.aligned else min(ceil_divide(_TARGET_PROGRAMS, blocks), words, _MAX_SPLITS)

        self._recipe, self._grad_boxes = recipe, replace(as_batch(recipe, grad_boxes), aligned=False)
        self._is_split = not options.aligned and recipe.either("split_k", num_splits > 1)
        num_splits = num_splits if self._is_split else 1
        target = allocate_partials(recipe, self._grad_boxes, num_splits) if self._is_split else self._grad_boxes
        split_size = ceil_divide(words, num_splits) * WARP.value
        sizes = images, own, others, split_size
        self.reduction = Reduction(as_rows(grad_output), replace(target, aligned=False), *sizes)
        self.programs = num_splits * blocks

    def finish(self) -> None:
        if self._is_split:
            reduce_partials(self._recipe, self.reduction.target_ptr, self._grad_boxes)


@jit
def program_boxes(reduction: Reduction) -> tl.tuple:
    """This program's image, its own boxes, and the first of the others and the one after the last."""
    blocks = tl.cdiv(reduction.num_own, WARP)
    image, split = tl.program_id(0) // blocks % reduction.num_images, tl.program_id(0) // blocks // reduction.num_images
    first = split * reduction.split_size
    own = tl.program_id(0) % blocks * WARP + tl.arange(0, WARP)
    return image.to(tl.int64), own, first, tl.minimum(first + reduction.split_size, reduction.num_others)


@jit
def store_sums(reduction: Reduction, own: tl.tensor, columns: tl.tuple) -> None:
    row = (tl.program_id(0) // tl.cdiv(reduction.num_own, WARP)).to(tl.int64) * reduction.num_own + own
    for column in tl.static_range(len(columns)):
        tl.store(reduction.target_ptr + row * len(columns) + column, columns[column], own < reduction.num_own)
