"""A stable top-k of scores, by merge sort.

An element's rank in a sorted run is the number of elements that come before it, so no thread waits for another. The
first kernel counts them within short runs. Each later one merges many runs, and counts by binary search in each.
Whatever ranks beyond `k` is dropped on the way.
"""

import math
from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.nms.cuda.arrays import AnchorMap, as_anchor_map, load_values, unravel
from regionops.ops.nms.shapes import BOX_STEP
from regionops.runtime.cuda.language import jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Recipe
from regionops.runtime.spec import ceil_divide

_FIRST_RUN = BOX_STEP  # so that no run is empty where a recipe has room for more scores than there are
_RUNS_PER_MERGE = 32
_SORT_BLOCK = 128  # with fewer than a program has threads, each thread would load many
_MERGE_BLOCK = 16
_MERGE_WARPS = 2

_MAX_INT32 = tl.constexpr(2**31 - 1)
_MAX_INT64 = tl.constexpr(2**63 - 1)


class SortedRuns(NamedTuple):
    keys_ptr: Any  # (B, num_runs, capacity)
    indices_ptr: Any  # (B, num_runs, capacity)
    num_runs: Any
    span: Any  # how many of the unsorted scores a run stands for
    capacity: Any  # how many of them it keeps


def topk_indices(recipe: Recipe, scores: Buffer, k: int, name: str = "sort") -> Buffer:
    """The `(B, k)` int32 flat indices of each image's best scores, best first.

    `k` is at most their number. Each sort in a recipe needs a `name` of its own, for its choice of kernels.
    """
    images, total = scores.shape[0], math.prod(scores.shape[1:])
    if not k:
        return recipe.allocate((images, 0), "int32")

    def allocate(span: int) -> SortedRuns:
        num_runs, capacity = ceil_divide(total, span), min(span, k)
        keys, indices = (recipe.allocate((images, num_runs * capacity), dtype) for dtype in (key_type(scores), "int32"))
        return SortedRuns(keys, indices, num_runs, span, capacity)

    runs = allocate(_FIRST_RUN)
    blocks = ceil_divide(total, _SORT_BLOCK)
    recipe.launch(nms_sort_runs_kernel, images * blocks)(
        as_anchor_map(scores), runs, recipe.actual(total), blocks, RUN=_FIRST_RUN, BLOCK=_SORT_BLOCK
    )
    # Merging a single run only copies it, which is how an alternative recipe gets that kernel compiled.
    needs_merge = recipe.either(f"{name}_needs_merge", runs.num_runs > 1)
    while needs_merge:
        source, runs = runs, allocate(min(runs.span * _RUNS_PER_MERGE, total))
        blocks, steps = ceil_divide(source.capacity, _MERGE_BLOCK), source.capacity.bit_length()
        recipe.launch(nms_merge_runs_kernel, images * source.num_runs * blocks, num_warps=_MERGE_WARPS)(
            source, runs, recipe.actual(total), blocks, steps, RUNS=_RUNS_PER_MERGE, BLOCK=_MERGE_BLOCK
        )
        needs_merge = runs.num_runs > 1
    order: Buffer = runs.indices_ptr
    return order


def key_type(scores: Buffer) -> str:
    return "int64" if scores.dtype == "float64" else "int32"


@jit
def max_key(keys: tl.tensor) -> tl.tensor:
    """It is above every score's key, even NaN's."""
    return tl.full((), _MAX_INT64 if keys.dtype == tl.int64 else _MAX_INT32, keys.dtype)


@jit
def key_of(scores: tl.tensor) -> tl.tensor:
    """An integer that rises as the score falls, and is the same for 0 and -0."""
    bits = scores.to(tl.int64 if scores.dtype == tl.float64 else tl.int32, bitcast=True)
    magnitude = bits & max_key(bits)
    return tl.where(scores == scores, tl.where(bits < 0, magnitude, -magnitude), max_key(bits) - 1)


@jit
def score_of(keys: tl.tensor) -> tl.tensor:
    bits = tl.where(keys > 0, keys | (-max_key(keys) - 1), -keys)
    return bits.to(tl.float64 if keys.dtype == tl.int64 else tl.float32, bitcast=True)


@jit
def nms_sort_runs_kernel(
    scores: AnchorMap, target: SortedRuns, total: tl.tensor, blocks: tl.tensor, RUN: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """One program ranks `BLOCK` of an image's `total` scores, by comparing them with all of their run."""
    pdl_wait()
    image, first = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK
    run, lanes = first // RUN, tl.arange(0, BLOCK)
    indices = first + lanes
    keys = _load_keys(scores, image, indices, total)
    # Tiles are (others, own), so that a thread has one own score and sums by itself. Earlier scores win ties.
    wins_tie = (lanes[:, None] < lanes[None, :]).to(keys.dtype)
    ranks = tl.sum((keys[:, None] - wins_tie < keys[None, :]).to(tl.int32), 0)
    for start in range(run * RUN, tl.minimum(run * RUN + RUN, total), BLOCK):
        if start != first:
            other_keys = _load_keys(scores, image, start + lanes, total) - tl.where(first > start, 1, 0)
            ranks += tl.sum((other_keys[:, None] < keys[None, :]).to(tl.int32), 0)
    _store_ranked(target, image, run, ranks, keys, indices, indices < total)


@jit
def _load_keys(scores: AnchorMap, image: tl.tensor, indices: tl.tensor, total: tl.tensor) -> tl.tensor:
    y, x, channel = unravel(scores, indices)
    keys = key_of(load_values(scores, image, y, x, channel, indices < total))
    return tl.where(indices < total, keys, max_key(keys))


@jit
def nms_merge_runs_kernel(
    source: SortedRuns,
    target: SortedRuns,  # each of its runs merges `RUNS` of the source's
    total: tl.tensor,
    blocks: tl.tensor,  # in a source run
    steps: tl.tensor,  # of a binary search in one
    RUNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program ranks `BLOCK` neighbours of one run. Their searches take much the same path, and so share loads."""
    pdl_wait()
    block, run = tl.program_id(0) % blocks, tl.program_id(0) // blocks % source.num_runs
    image = tl.program_id(0) // blocks // source.num_runs
    is_needed = block * BLOCK < _run_length(source, run, total)
    if is_needed & (target.capacity < target.span // 2):
        # Most blocks then rank beyond `k`, which one search for their first element shows.
        first_rank, _ = _merged_ranks(source, image, run, block * BLOCK + tl.arange(0, 1), total, steps, RUNS)
        is_needed = tl.min(first_rank, 0) < target.capacity
    if is_needed:
        ranks = block * BLOCK + tl.arange(0, BLOCK)
        mask = ranks < _run_length(source, run, total)
        indices = tl.load(source.indices_ptr + _run_offset(source, image, run) + ranks, mask, 0)
        merged_ranks, keys = _merged_ranks(source, image, run, ranks, total, steps, RUNS)
        _store_ranked(target, image, run // RUNS, merged_ranks, keys, indices, mask)


@jit
def _merged_ranks(
    source: SortedRuns,
    image: tl.tensor,
    run: tl.tensor,
    ranks: tl.tensor,
    total: tl.tensor,
    steps: tl.tensor,
    RUNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The ranks after the merge of the elements that have these `ranks` in their run, and their keys."""
    key_ptrs = source.keys_ptr + _run_offset(source, image, run) + ranks
    keys = tl.load(key_ptrs, ranks < _run_length(source, run, total), 0)
    # Tiles are (elements, RUNS), and count the elements of each other run that come first. Earlier runs win ties.
    runs = (run // RUNS * RUNS + tl.arange(0, RUNS))[None, :]
    lengths = tl.where((runs < source.num_runs) & (runs != run), _run_length(source, runs, total), 0)
    bounds = keys[:, None] + (runs < run).to(keys.dtype)
    base_ptrs = source.keys_ptr + _run_offset(source, image, runs) - 1
    num_before = tl.zeros(bounds.shape, tl.int32)
    for step in range(steps):
        trial = num_before + (1 << (steps - 1 - step))
        is_inside = trial <= lengths
        num_before = tl.where(is_inside & (tl.load(base_ptrs + trial, is_inside, 0) < bounds), trial, num_before)
    return ranks + tl.sum(num_before, 1), keys


@jit
def _run_offset(runs: SortedRuns, image: tl.tensor, run: tl.tensor) -> tl.tensor:
    return (image.to(tl.int64) * runs.num_runs + run) * runs.capacity


@jit
def _run_length(runs: SortedRuns, run: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.minimum(total - run * runs.span, runs.capacity)


@jit
def _store_ranked(
    runs: SortedRuns,
    image: tl.tensor,
    run: tl.tensor,
    ranks: tl.tensor,
    keys: tl.tensor,
    indices: tl.tensor,
    mask: tl.tensor,
) -> None:
    offsets, fits = _run_offset(runs, image, run) + ranks, mask & (ranks < runs.capacity)
    tl.store(runs.keys_ptr + offsets, keys, fits)
    tl.store(runs.indices_ptr + offsets, indices, fits)
