"""Sharing out the tiles on which boxes pile up. One program would add up such a tile while the GPU stood idle.

Every few boxes there is a *voter*, which names one tile that it touches and has a program of its own. A tile with
enough votes is a *crowd*: its owner stands down, and the boxes are dealt out to its voters like cards, so that a run
of piled boxes is shared evenly. The last to finish adds up their parts in order. The votes depend on the boxes alone,
so the bits repeat.
"""

from typing import Any, NamedTuple

import triton.language as tl

from regionops.runtime.cuda.language import jit
from regionops.runtime.cuda.recipe import Buffer, Recipe
from regionops.runtime.spec import arithmetic_type, ceil_divide

_MOST_VOTERS = tl.constexpr(128)
_MOST_SUMS = 2**20  # in all parts. Even with the largest tiles, that is two programs for each multiprocessor of an H200
_SHORTEST_PART = 128  # bins. On an H200, `roi_pool` of 300 boxes on one cell takes 43 µs, 80 with 512, 540 unshared
WIDEST_PART = tl.constexpr(64)  # channels. Merging more would take the shared memory that serves owners as a cache


class Crowds(NamedTuple):
    votes: Any
    """`(3, _MOST_VOTERS)`: an image, or a negative number, and a row and a column of tiles."""
    arrivals: Any
    """`(voters, blocks)`: at a crowd's first place, how many of its parts are done."""
    parts: Any
    """`(voters, blocks, cells, channels)`. A crowd's parts have adjacent places."""
    voters: Any
    step: Any
    """From one voter's box to the next's."""
    blocks: Any
    """Of channels. A voter has a program for each."""
    quorum: Any
    """The fewest votes of a crowd. Those that form by chance would only delay the end of the kernel."""

    @classmethod
    def allocate(cls, recipe: Recipe, pooled: Buffer, tiles: int, cells: int, block_channels: int) -> "Crowds":
        count, channels, bin_rows, bin_columns = pooled.shape
        block_channels = min(block_channels, WIDEST_PART.value)
        blocks = ceil_divide(channels, block_channels)
        room = _MOST_SUMS // (blocks * cells * block_channels)
        most = min(_MOST_VOTERS.value, room, count * bin_rows * bin_columns // _SHORTEST_PART)
        step = ceil_divide(count, max(most, 1)) | 1  # odd, in case two images take turns
        voters = ceil_divide(count, step) if most > 2 else 0
        votes, arrivals = recipe.allocate((3, _MOST_VOTERS.value), "int32"), recipe.allocate((voters, blocks), "int32")
        parts = recipe.allocate((voters, blocks, cells, block_channels), arithmetic_type(pooled.dtype))
        return cls(votes, arrivals, parts, voters, step, blocks, quorum=3 + 2 * voters // tiles)


class Part(NamedTuple):
    """A voter's place in its crowd."""

    rank: Any
    count: Any
    """Of the crowd's voters, or 0 if there is no crowd."""
    first_place: Any
    block: Any


@jit
def is_voter(crowds: Crowds, box: tl.tensor) -> tl.tensor:
    return (box % crowds.step == 0) & (box // crowds.step < crowds.voters)


@jit
def cast_vote(
    crowds: Crowds, box: tl.tensor, is_rows: tl.tensor, image: tl.tensor, cells: tl.tuple, size: tl.tensor
) -> None:
    """Along one axis, for the line of tiles that has one of the box's cells, so that votes go where the work is.

    The rows' side adds the image, and clears the arrivals.
    """
    first_cell, last_cell = cells
    voter = box // crowds.step
    turns = voter * tl.where(is_rows, 0.7548777, 0.5698403) + 0.5  # the R2 sequence, which covers a square evenly
    cell = first_cell + ((turns - tl.floor(turns)) * (last_cell - first_cell + 1)).to(tl.int32)
    tl.store(crowds.votes + tl.where(is_rows, 1, 2) * _MOST_VOTERS + voter, tl.minimum(cell, last_cell) // size)
    if is_rows:
        tl.store(crowds.votes + voter, image)
        for first in range(0, crowds.blocks, 32):
            block = first + tl.arange(0, 32)
            tl.store(crowds.arrivals + voter * crowds.blocks + block, 0, block < crowds.blocks)


@jit
def load_vote(crowds: Crowds, voter: tl.tensor) -> tl.tensor:
    votes, exists = crowds.votes + voter, voter < crowds.voters
    image = tl.load(votes, exists, -1)
    return image, tl.load(votes + _MOST_VOTERS, exists, 0), tl.load(votes + 2 * _MOST_VOTERS, exists, 0)


@jit
def is_crowded(crowds: Crowds, tile: tl.tuple, start: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """Whether a range of boxes makes a crowd on a tile, which is given as a vote.

    Each warp counts for itself. A sum across warps would tie up predicates, and slow the loops after it by a tenth.
    """
    votes = tl.zeros((32,), tl.int32)
    if crowds.voters:
        for first in tl.static_range(0, _MOST_VOTERS, 32):
            boxes, agrees, _ = _poll(crowds, tile, first + tl.arange(0, 32))
            votes += agrees & (start <= boxes) & (boxes < stop)
    return tl.sum(votes) >= crowds.quorum


@jit
def own_part(
    crowds: Crowds, tile: tl.tuple, start: tl.tensor, stop: tl.tensor, own_box: tl.tensor, block: tl.tensor
) -> Part:
    """A voter's part of a range of boxes."""
    boxes, agrees, is_earlier = _poll(crowds, tile, tl.arange(0, _MOST_VOTERS))
    in_crowd = agrees & (start <= boxes) & (boxes < stop)
    count, rank = tl.sum(in_crowd.to(tl.int32)), tl.sum((in_crowd & (boxes < own_box)).to(tl.int32))
    first_place = tl.sum((is_earlier | agrees & (boxes < start)).to(tl.int32))
    return Part(rank, tl.where(count >= crowds.quorum, count, 0), first_place, block)


@jit
def _poll(crowds: Crowds, tile: tl.tuple, voter: tl.tensor) -> tl.tensor:
    """Each voter's box, and whether its vote is for this tile, or for an earlier one."""
    image, row, column = tile
    images, rows, columns = load_vote(crowds, voter)
    agrees = (images == image) & (rows == row) & (columns == column)
    is_earlier = (images < image) | (images == image) & ((rows < row) | (rows == row) & (columns < column))
    return voter * crowds.step, agrees & (images >= 0), is_earlier & (images >= 0)


@jit
def merge_parts(crowds: Crowds, part: Part, sums: tl.tensor) -> tl.tensor:
    """Hand in a part's `(cells, channels)`. Returns whether it was the last, and if so the crowd's total."""
    size: tl.constexpr = sums.shape[0] * sums.shape[1]
    first = part.first_place * crowds.blocks + part.block
    cell, channel = tl.arange(0, sums.shape[0])[:, None], tl.arange(0, sums.shape[1])[None, :]
    places = crowds.parts + first * size + (cell * sums.shape[1] + channel)
    tl.store(places + part.rank * crowds.blocks * size, sums)
    tl.debug_barrier()
    is_last = tl.atomic_add(crowds.arrivals + first, 1, sem="acq_rel") == part.count - 1
    total = tl.zeros_like(sums)
    for rank in tl.range(tl.where(is_last, part.count, 0), loop_unroll_factor=8 if size <= 512 else 1):
        total += tl.load(places + rank * crowds.blocks * size, cache_modifier=".cg")
    return is_last, total
