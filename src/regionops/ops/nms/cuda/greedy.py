"""Greedy NMS, a *chunk* of the queue at a time, so that memory is linear in the number of boxes.

`find_rivals` strikes the boxes that one kept in an earlier chunk suppresses, and notes for each of the others its
*rivals*: the earlier boxes of its chunk that would suppress it if they were kept. `settle_chunk` then settles every
box as soon as its rivals are, in parallel. Once an image has enough boxes, both return at once.

A program is a single warp. Programs read states that others are writing, and the warps of a larger one could see
different values and part ways.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.common.cuda.iou import Box, iou, load_box, shared_area
from regionops.ops.nms.cuda.sorted_boxes import (
    FIELDS,
    WORD,
    Admission,
    Queue,
    kept_in,
    line_up,
    pack,
    settled_in,
    state_of,
    unpack,
)
from regionops.ops.nms.shapes import NmsOptions, most_kept
from regionops.runtime.cuda.language import count_bits, jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Recipe, Scalar
from regionops.runtime.spec import ceil_divide

_MOST_WORDS = 128  # of a chunk; `settle_chunk` then takes up to 242 of a thread's 255 registers
_FEWEST_WORDS = 8
_FEWEST_OPENING_WORDS = 32
_RIVAL_BYTES = 2**27  # for all images; chunks are shortened to stay within it
_MOST_SPLITS = 32


class Progress(NamedTuple):
    """How far each image has come."""

    kept: Any
    """`(B, limit)`: the kept boxes' places in the queue."""
    counts: Any
    """`(B,)`: how many those are."""
    limit: Any


class Chunk(NamedTuple):
    first: Any
    words: Any
    rivals: Any
    """`(B, words, words, WORD)`: for a word and one that is no later, each box's rivals in the latter."""
    notes: Any
    """The next ticket, and then each image's count from before this chunk."""


def suppress(
    recipe: Recipe,
    options: NmsOptions,
    boxes: Buffer,
    classes: Buffer | None,
    order: Buffer,
    admission: Admission,
    indices: Buffer,
    counts: Buffer,
) -> None:
    """NMS of the boxes that each row of `order` lists and `admission` lets in. `indices` is padded with -1."""
    queue = line_up(recipe, options, boxes, classes, order, admission, indices, counts)
    images, length = order.shape
    limit = most_kept(options, length)
    if not limit:
        return
    affordable = math.isqrt(_RIVAL_BYTES // (4 * WORD.value * images))
    step = min(max(affordable, _FEWEST_WORDS), _MOST_WORDS, queue.words)
    progress = Progress(recipe.allocate((images, limit), "int32"), counts, limit)
    rivals, notes = recipe.allocate((images, step, step, WORD.value), "int32"), recipe.allocate((1 + images,), "int32")
    threshold, width = Scalar(options.iou_threshold, boxes.dtype), indices.shape[1]
    for first, words in _chunks(queue.words, step, limit):
        chunk, splits = Chunk(first, words, rivals, notes), min(first + words, _MOST_SPLITS)
        arguments = queue, progress, chunk
        programs = images * words
        recipe.launch(find_rivals, programs * splits, num_warps=1)(
            *arguments, splits, threshold, OFFSET=options.pixel_offset
        )
        recipe.launch(settle_chunk, programs, num_warps=1)(*arguments, order, length, indices, width, WORDS=_MOST_WORDS)


def _chunks(total: int, step: int, limit: int) -> Iterator[tuple[int, int]]:
    """Each one's first word, and its length. They start short if a few boxes may be enough, and then double."""
    first, opening = 0, max(ceil_divide(limit, WORD.value), _FEWEST_OPENING_WORDS)
    while first < total:
        words = min(max(opening, first), step, total - first)
        yield first, words
        first += words


@jit
def find_rivals(
    queue: Queue, progress: Progress, chunk: Chunk, splits: tl.tensor, threshold: tl.tensor, OFFSET: tl.constexpr
) -> None:
    """A program tests one word against one in every `splits` of the words that come before it."""
    pdl_wait()
    split, word = tl.program_id(0) % splits, tl.program_id(0) // splits % chunk.words
    image = (tl.program_id(0) // splits // chunk.words).to(tl.int64)
    count = tl.load(progress.counts + image).to(tl.int32)
    tl.store(chunk.notes, 0, tl.program_id(0) == 0)
    tl.store(chunk.notes + 1 + image, count, (split == 0) & (word == 0))

    # Other programs may strike more boxes at any time. Nobody looks at the rivals of those.
    state = queue.states + image * queue.words + chunk.first + word
    settled = settled_in(tl.load(state, volatile=True))
    if (count < progress.limit) & (settled != -1):
        bits, pitch = tl.arange(0, WORD), queue.words * WORD
        table, labels = queue.table + image * FIELDS * pitch, queue.labels + image * pitch
        places = (chunk.first + word) * WORD + bits
        own, share = load_box(table + places, pitch, places < pitch), tl.load(table + 4 * pitch + places)
        alive = ~unpack(settled)

        kept = progress.kept + image * progress.limit
        for start in range(split * WORD, count, splits * WORD):
            # The last kept box stands in for those beyond it.
            others = tl.load(kept + tl.minimum(start + bits, count - 1))
            suspects = tl.where(alive, _screen(own, share, table + others, pitch, OFFSET), 0)
            for _ in range(tl.max(count_bits(suspects), 0)):
                suspect = suspects & -suspects
                other = tl.load(kept + tl.minimum(start + _bit_number(suspect), count - 1), suspect != 0, 0)
                alive &= ~_beats(queue, table, labels, own, places, other, suspect != 0, threshold, OFFSET)
                suspects = tl.where(alive, suspects ^ suspect, 0)
        struck = ~pack(alive)
        if struck != settled:
            tl.atomic_or(state, state_of(struck, tl.zeros_like(struck)), sem="relaxed")

        rivals = chunk.rivals + (image * chunk.words + word) * chunk.words * WORD + bits
        for column in range(split, word + 1, splits):
            start = (chunk.first + column) * WORD
            suspects = tl.where(alive, _screen(own, share, table + start + bits, pitch, OFFSET), 0)
            suspects &= tl.where(column == word, (1 << bits) - 1, -1)
            found = tl.zeros_like(suspects)
            for _ in range(tl.max(count_bits(suspects), 0)):
                suspect = suspects & -suspects
                other = start + _bit_number(suspect)
                beaten = _beats(queue, table, labels, own, places, other, suspect != 0, threshold, OFFSET)
                found |= tl.where(beaten, suspect, 0)
                suspects ^= suspect
            tl.store(rivals + column * WORD, found)


@jit
def _screen(own: Box, share: tl.tensor, others: tl.tensor, pitch: tl.tensor, OFFSET: tl.constexpr) -> tl.tensor:
    """For each own box, a word of those others that may suppress it. It spares nearly all pairs the division."""
    # (others, own), so that a thread has one own box and sums by itself.
    across = Box(own.x1[None, :], own.y1[None, :], own.x2[None, :], own.y2[None, :])
    x1, y1 = tl.load(others)[:, None], tl.load(others + pitch)[:, None]
    x2, y2 = tl.load(others + 2 * pitch)[:, None], tl.load(others + 3 * pitch)[:, None]
    is_close = shared_area(across, Box(x1, y1, x2, y2), OFFSET) > share[None, :] + tl.load(others + 4 * pitch)[:, None]
    return tl.sum(tl.where(is_close, 1 << tl.arange(0, WORD)[:, None], 0), 0)


@jit
def _beats(
    queue: Queue,
    table: tl.tensor,
    labels: tl.tensor,
    own: Box,
    places: tl.tensor,
    others: tl.tensor,
    mask: tl.tensor,
    threshold: tl.tensor,
    OFFSET: tl.constexpr,
) -> tl.tensor:
    """The exact test, of one other box for each own one."""
    beats = mask & (iou(own, load_box(table + others, queue.words * WORD, mask), OFFSET) > threshold)
    if queue.has_labels:
        beats &= tl.load(labels + others, mask, 0) == tl.load(labels + places)
    return beats


@jit
def _bit_number(bit: tl.tensor) -> tl.tensor:
    """Read from the exponent of that power of two."""
    return (bit.to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255) - 127


@jit
def _any_bit(words: tl.tensor) -> tl.tensor:
    return tl.max(words.to(tl.uint32, bitcast=True), 0) != 0


@jit
def settle_chunk(
    queue: Queue,
    progress: Progress,
    chunk: Chunk,
    order: tl.tensor,
    length: tl.tensor,
    indices: tl.tensor,
    width: tl.tensor,
    WORDS: tl.constexpr,
) -> None:
    """A program settles one word, and appends its kept boxes to the results.

    It waits for earlier words only. Words are dealt by ticket, so their programs are running or done, in whatever
    order the GPU starts them.
    """
    pdl_wait()
    ticket = tl.atomic_add(chunk.notes, 1, sem="relaxed")
    image, word = (ticket // chunk.words).to(tl.int64), ticket % chunk.words
    count = tl.load(chunk.notes + 1 + image)
    if count < progress.limit:
        bits, columns = tl.arange(0, WORD), tl.arange(0, WORDS)
        states, is_earlier = queue.states + image * queue.words + chunk.first, columns < word
        settled = settled_in(tl.load(states + word))
        kept = tl.zeros_like(settled)

        # (WORDS, WORD) rivals in earlier words, and (WORD,) in this one. A settled box's may be unwritten.
        rivals = chunk.rivals + (image * chunk.words + word) * chunk.words * WORD + bits
        far = tl.load(rivals[None, :] + columns[:, None] * WORD, is_earlier[:, None], 0)
        near = tl.load(rivals + word * WORD)
        while settled != -1:
            seen = tl.load(states + columns, is_earlier, 0, volatile=True)[:, None]
            settled |= pack(_any_bit(far & kept_in(seen)))
            is_clear = ~_any_bit(far & ~settled_in(seen))
            # A chain within the word takes a round for each link, but no trip to memory.
            before = ~settled
            while settled != before:
                before = settled
                settled |= pack((near & kept) != 0)
                kept |= pack(is_clear & ((near & (~settled | kept)) == 0)) & ~settled
                settled |= kept
            tl.atomic_xchg(states + word, state_of(settled, kept), sem="relaxed")

        first, unsettled = count, word
        while unsettled > 0:
            seen = tl.load(states + columns, is_earlier, 0, volatile=True)
            unsettled = tl.sum((is_earlier & (settled_in(seen) != -1)).to(tl.int32), 0)
            first = count + tl.sum(count_bits(kept_in(seen)), 0)

        places, slots = (chunk.first + word) * WORD + bits, first + count_bits(kept & (1 << bits) - 1)
        is_listed = unpack(kept) & (slots < progress.limit)
        tl.store(progress.kept + image * progress.limit + slots, places, is_listed)
        tl.store(indices + image * width + slots, tl.load(order + image * length + places, is_listed, 0), is_listed)
        tl.store(progress.counts + image, tl.minimum(first + count_bits(kept), progress.limit), word == chunk.words - 1)
