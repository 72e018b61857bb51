"""A stable sort of scores that can stop at the best few.

An element's place in a sorted run is the number of elements that come before it, so no thread waits for another.
The first pass counts them within short runs. Each later pass merges many runs, and counts by binary search in each.
Whatever falls beyond the limit is dropped on the way.
"""

import math
from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.nms.cuda.arrays import Grid, as_grid, load_entries, locate
from regionops.ops.nms.shapes import BOX_STEP
from regionops.runtime.cuda.language import jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Recipe
from regionops.runtime.spec import ceil_divide

_FIRST_RUN = BOX_STEP  # so that no run is empty where a recipe has room for more scores than there are
_RUNS_PER_MERGE = 32
_COUNTING_BLOCK = 128  # with fewer than a program has threads, each thread would load many
_MERGING_BLOCK = 16
_MERGING_WARPS = 2

_LAST_32 = tl.constexpr(2**31 - 1)
_LAST_64 = tl.constexpr(2**63 - 1)


class Runs(NamedTuple):
    """Sorted runs, each cut off at `room` elements."""

    keys: Any
    indices: Any
    runs: Any
    """For each image."""
    span: Any
    """How many of the unsorted scores a run stands for."""
    room: Any


def key_type(scores: Buffer) -> str:
    return "int64" if scores.dtype == "float64" else "int32"


def rank(recipe: Recipe, scores: Buffer, limit: int) -> Buffer:
    """The int32 indices of each image's `limit` best scores, best first. `limit` is at most their number."""
    images, total = scores.shape[0], math.prod(scores.shape[1:])
    if not limit:
        return recipe.allocate((images, 0), "int32")

    def allocate(span: int) -> Runs:
        runs, room = ceil_divide(total, span), min(span, limit)
        keys, indices = (recipe.allocate((images, runs * room), dtype) for dtype in (key_type(scores), "int32"))
        return Runs(keys, indices, runs, span, room)

    merged = allocate(_FIRST_RUN)
    blocks = ceil_divide(total, _COUNTING_BLOCK)
    arguments: tuple[Any, ...] = as_grid(scores), merged, recipe.actual(total), blocks
    recipe.launch(rank_in_runs, images * blocks)(*arguments, RUN=_FIRST_RUN, BLOCK=_COUNTING_BLOCK)
    # Merging a single run only copies it, which is how an alternative recipe gets that kernel compiled.
    goes_on = recipe.either("merge_runs", merged.runs > 1)
    while goes_on:
        source, merged = merged, allocate(min(merged.span * _RUNS_PER_MERGE, total))
        blocks = ceil_divide(source.room, _MERGING_BLOCK)
        arguments = source, merged, recipe.actual(total), blocks, source.room.bit_length()
        programs = images * source.runs * blocks
        recipe.launch(merge_runs, programs, num_warps=_MERGING_WARPS)(
            *arguments, RUNS=_RUNS_PER_MERGE, BLOCK=_MERGING_BLOCK
        )
        goes_on = merged.runs > 1
    order: Buffer = merged.indices
    return order


@jit
def last_key(keys: tl.tensor) -> tl.tensor:
    """Above every score's key."""
    return tl.full((), _LAST_64 if keys.dtype == tl.int64 else _LAST_32, keys.dtype)


@jit
def key_of(scores: tl.tensor) -> tl.tensor:
    """An integer that rises as the score falls, and is the same for 0 and -0."""
    bits = scores.to(tl.int64 if scores.dtype == tl.float64 else tl.int32, bitcast=True)
    magnitude = bits & last_key(bits)
    return tl.where(scores == scores, tl.where(bits < 0, magnitude, -magnitude), last_key(bits) - 1)


@jit
def score_of(keys: tl.tensor) -> tl.tensor:
    bits = tl.where(keys > 0, keys | (-last_key(keys) - 1), -keys)
    return bits.to(tl.float64 if keys.dtype == tl.int64 else tl.float32, bitcast=True)


@jit
def _load_keys(scores: Grid, image: tl.tensor, indices: tl.tensor, total: tl.tensor) -> tl.tensor:
    y, x, layer = locate(scores, indices)
    keys = key_of(load_entries(scores, image, y, x, layer, indices < total))
    return tl.where(indices < total, keys, last_key(keys))


@jit
def rank_in_runs(
    scores: Grid, target: Runs, total: tl.tensor, blocks: tl.tensor, RUN: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """A program places `BLOCK` scores by comparing them with all of their run."""
    pdl_wait()
    image, first = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK
    run, lanes = first // RUN, tl.arange(0, BLOCK)
    own = first + lanes
    own_keys = _load_keys(scores, image, own, total)
    # Tiles are (others, own), so that a thread has one own score and sums by itself. Earlier scores win ties.
    wins_tie = (lanes[:, None] < lanes[None, :]).to(own_keys.dtype)
    places = tl.sum((own_keys[:, None] - wins_tie < own_keys[None, :]).to(tl.int32), 0)
    for start in range(run * RUN, tl.minimum(run * RUN + RUN, total), BLOCK):
        if start != first:
            other_keys = _load_keys(scores, image, start + lanes, total) - tl.where(first > start, 1, 0)
            places += tl.sum((other_keys[:, None] < own_keys[None, :]).to(tl.int32), 0)
    _put(target, image, run, places, own_keys, own, own < total)


@jit
def merge_runs(
    source: Runs,
    target: Runs,
    total: tl.tensor,
    blocks: tl.tensor,
    steps: tl.tensor,
    RUNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program places `BLOCK` neighbours of one run. Their searches take much the same way, and so share loads."""
    pdl_wait()
    block, run = tl.program_id(0) % blocks, tl.program_id(0) // blocks % source.runs
    image = tl.program_id(0) // blocks // source.runs
    is_needed = block * BLOCK < _length(source, run, total)
    if is_needed & (target.room < target.span // 2):
        # Most blocks then fall beyond the limit, which one search for their first element shows.
        places, _ = _merged_places(source, image, run, block * BLOCK + tl.arange(0, 1), total, steps, RUNS)
        is_needed = tl.min(places, 0) < target.room
    if is_needed:
        own = block * BLOCK + tl.arange(0, BLOCK)
        is_real = own < _length(source, run, total)
        indices = tl.load(source.indices + _start(source, image, run) + own, is_real, 0)
        merged, keys = _merged_places(source, image, run, own, total, steps, RUNS)
        _put(target, image, run // RUNS, merged, keys, indices, is_real)


@jit
def _merged_places(
    source: Runs,
    image: tl.tensor,
    run: tl.tensor,
    own: tl.tensor,
    total: tl.tensor,
    steps: tl.tensor,
    RUNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Where some elements of a run come when it is merged, and their keys."""
    keys = tl.load(source.keys + _start(source, image, run) + own, own < _length(source, run, total), 0)
    # (elements, RUNS): how many of each run come first. Earlier runs win ties.
    runs = (run // RUNS * RUNS + tl.arange(0, RUNS))[None, :]
    lengths = tl.where((runs < source.runs) & (runs != run), _length(source, runs, total), 0)
    bounds = keys[:, None] + (runs < run).to(keys.dtype)
    starts = source.keys + _start(source, image, runs) - 1
    before = tl.zeros(bounds.shape, tl.int32)
    for step in range(steps):
        tried = before + (1 << (steps - 1 - step))
        is_inside = tried <= lengths
        before = tl.where(is_inside & (tl.load(starts + tried, is_inside, 0) < bounds), tried, before)
    return own + tl.sum(before, 1), keys


@jit
def _start(runs: Runs, image: tl.tensor, run: tl.tensor) -> tl.tensor:
    return (image.to(tl.int64) * runs.runs + run) * runs.room


@jit
def _length(runs: Runs, run: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.minimum(total - run * runs.span, runs.room)


@jit
def _put(
    runs: Runs,
    image: tl.tensor,
    run: tl.tensor,
    places: tl.tensor,
    keys: tl.tensor,
    indices: tl.tensor,
    is_real: tl.tensor,
) -> None:
    offsets, fits = _start(runs, image, run) + places, is_real & (places < runs.room)
    tl.store(runs.keys + offsets, keys, fits)
    tl.store(runs.indices + offsets, indices, fits)
