"""Greedy NMS of the `sorted_boxes`, with a bitmask of overlaps as in torchvision.

A mask for all pairs would take quadratic memory, and a serial scan of it would leave the GPU idle. So boxes are taken a
*chunk* of words at a time, with two kernels. The first suppresses the boxes that overlap one kept in an earlier chunk,
and writes the others' `overlap_mask`: the earlier boxes of the chunk that would suppress them if they were kept. The
second decides every box as soon as those in its mask are decided. Once an image has enough boxes, both return at once.

Where very many boxes may be kept, a search of the `kept_grid` comes first, and replaces the test against all of them.

A program is a single warp. Programs read states that others are writing, and the warps of a larger one could see
different values and diverge.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.common.cuda.iou import Box, intersection_area, load_box
from regionops.ops.nms.cuda.kept_grid import KeptGrid, add_to_grid, has_grid, make_grid, search_grid
from regionops.ops.nms.cuda.sorted_boxes import (
    FIELDS,
    WORD,
    CandidateFilter,
    SortedBoxes,
    decided_mask,
    exact_overlaps,
    gather_sorted,
    kept_mask,
    make_state,
    pack_bits,
    unpack_bits,
)
from regionops.ops.nms.shapes import GreedyOptions, max_kept
from regionops.runtime.cuda.language import bit_index, count_bits, jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Recipe, Scalar
from regionops.runtime.spec import ceil_divide

_MAX_CHUNK_WORDS = 128  # `nms_decide_kernel` then takes up to 242 of a thread's 255 registers
_MIN_CHUNK_WORDS = 8
_MIN_FIRST_CHUNK_WORDS = 32
_MAX_MASK_BYTES = 2**27  # for all images; chunks are shortened to stay within it
_MAX_SPLITS = 32


class KeptList(NamedTuple):
    ranks_ptr: Any  # (B, limit): the boxes that are kept so far
    counts_ptr: Any  # (B,): how many those are
    limit: Any


class WordChunk(NamedTuple):
    first_word: Any
    num_words: Any
    overlap_mask_ptr: Any  # (B, num_words, num_words, WORD): for each box of a word, a mask over each word up to it
    counters_ptr: Any  # (1 + B,): the next ticket, and then each image's count of kept boxes before this chunk


def suppress(
    recipe: Recipe,
    options: GreedyOptions,
    boxes: Buffer,  # (B, n, 4), or (B, n, 5) if they are rotated
    classes: Buffer | None,  # (B, n)
    order: Buffer,  # (B, length): box indices by falling score
    candidates: CandidateFilter,
    indices: Buffer,  # (B, width): the kept boxes, padded with -1
    counts: Buffer,  # (B,)
) -> None:
    sorted_boxes = gather_sorted(recipe, options, boxes, classes, order, candidates, indices, counts)
    images, length = order.shape
    limit = max_kept(options, length)
    if not limit:
        return
    affordable_words = math.isqrt(_MAX_MASK_BYTES // (4 * WORD.value * images))
    max_words = min(max(affordable_words, _MIN_CHUNK_WORDS), _MAX_CHUNK_WORDS, sorted_boxes.num_words)
    kept_list = KeptList(recipe.allocate((images, limit), "int32"), counts, limit)
    overlap_mask = recipe.allocate((images, max_words, max_words, WORD.value), "int32")
    counters = recipe.allocate((1 + images,), "int32")
    threshold = Scalar(options.iou_threshold, boxes.dtype)
    grid = make_grid(recipe, options, sorted_boxes, limit)
    for first_word, num_words in _chunks(sorted_boxes.num_words, max_words, limit):
        chunk = WordChunk(first_word, num_words, overlap_mask, counters)
        num_splits = min(first_word + num_words, _MAX_SPLITS)
        if grid.num_buckets:
            search_grid(recipe, options, sorted_boxes, grid, range(first_word, first_word + num_words), threshold)
        recipe.launch(nms_overlap_mask_kernel, images * num_words * num_splits, num_warps=1)(
            sorted_boxes, kept_list, grid, chunk, num_splits, threshold, OFFSET=options.pixel_offset
        )
        recipe.launch(nms_decide_kernel, images * num_words, num_warps=1)(
            sorted_boxes, kept_list, grid, chunk, order, length, indices, indices.shape[1], WORDS=_MAX_CHUNK_WORDS
        )


def _chunks(total_words: int, max_words: int, limit: int) -> Iterator[tuple[int, int]]:
    """Each one's first word, and its length. They start short if a few boxes may be enough, and then double."""
    first_word, initial_words = 0, max(ceil_divide(limit, WORD.value), _MIN_FIRST_CHUNK_WORDS)
    while first_word < total_words:
        num_words = min(max(initial_words, first_word), max_words, total_words - first_word)
        yield first_word, num_words
        first_word += num_words


@jit
def nms_overlap_mask_kernel(
    boxes: SortedBoxes,
    kept_list: KeptList,
    grid: KeptGrid,
    chunk: WordChunk,
    num_splits: tl.tensor,
    threshold: tl.tensor,
    OFFSET: tl.constexpr,
) -> None:
    """One program tests one word of the chunk, a box to a thread, against one in every `num_splits` earlier words."""
    pdl_wait()
    split, word = tl.program_id(0) % num_splits, tl.program_id(0) // num_splits % chunk.num_words
    image = (tl.program_id(0) // num_splits // chunk.num_words).to(tl.int64)
    count = tl.load(kept_list.counts_ptr + image).to(tl.int32)
    tl.store(chunk.counters_ptr, 0, tl.program_id(0) == 0)
    tl.store(chunk.counters_ptr + 1 + image, count, (split == 0) & (word == 0))

    # Other programs may suppress more boxes at any time. The overlap masks of those are never used.
    state_ptr = boxes.states_ptr + image * boxes.num_words + chunk.first_word + word
    decided = decided_mask(tl.load(state_ptr, volatile=True))
    if (count < kept_list.limit) & (decided != -1):
        bits, stride = tl.arange(0, WORD), boxes.num_words * WORD
        table_ptr = boxes.table_ptr + image * FIELDS * stride
        ranks = (chunk.first_word + word) * WORD + bits
        own = load_box(table_ptr + ranks, stride, ranks < stride)
        min_overlap = tl.load(table_ptr + 4 * stride + ranks)
        alive = ~unpack_bits(decided)

        # First the boxes kept in earlier chunks. A thread takes the bits that pass the pre-test one at a time.
        kept_ptr = kept_list.ranks_ptr + image * kept_list.limit
        for start in range(split * WORD, tl.where(has_grid(grid, image), 0, count), num_splits * WORD):
            others = tl.load(kept_ptr + tl.minimum(start + bits, count - 1))  # the last stands in for those beyond it
            pending = tl.where(alive, _pretest(own, min_overlap, table_ptr + others, stride, OFFSET), 0)
            for _ in range(tl.max(count_bits(pending), 0)):
                bit = pending & -pending
                other = tl.load(kept_ptr + tl.minimum(start + bit_index(bit), count - 1), bit != 0, 0)
                alive &= ~exact_overlaps(boxes, image, own, ranks, other, bit != 0, threshold, OFFSET)
                pending = tl.where(alive, pending ^ bit, 0)
        suppressed = ~pack_bits(alive)
        if suppressed != decided:
            tl.atomic_or(state_ptr, make_state(suppressed, tl.zeros_like(suppressed)), sem="relaxed")

        # Then the earlier boxes of this chunk, of which it is not yet known whether they are kept.
        mask_ptrs = chunk.overlap_mask_ptr + (image * chunk.num_words + word) * chunk.num_words * WORD + bits
        for other_word in range(split, word + 1, num_splits):
            start = (chunk.first_word + other_word) * WORD
            pending = tl.where(alive, _pretest(own, min_overlap, table_ptr + start + bits, stride, OFFSET), 0)
            pending &= tl.where(other_word == word, (1 << bits) - 1, -1)
            overlap_mask = tl.zeros_like(pending)
            for _ in range(tl.max(count_bits(pending), 0)):
                bit = pending & -pending
                other = start + bit_index(bit)
                overlaps = exact_overlaps(boxes, image, own, ranks, other, bit != 0, threshold, OFFSET)
                overlap_mask |= tl.where(overlaps, bit, 0)
                pending ^= bit
            tl.store(mask_ptrs + other_word * WORD, overlap_mask)


@jit
def _pretest(own: Box, min_overlap: tl.tensor, x1_ptr: tl.tensor, stride: tl.tensor, OFFSET: tl.constexpr) -> tl.tensor:
    """For each own box, a mask of the 32 at `x1_ptr` that may suppress it. It spares nearly all pairs the division."""
    # Tiles are (others, own), so that a thread has one own box and sums by itself.
    own_row = Box(own.x1[None, :], own.y1[None, :], own.x2[None, :], own.y2[None, :])
    x1, y1 = tl.load(x1_ptr)[:, None], tl.load(x1_ptr + stride)[:, None]
    x2, y2 = tl.load(x1_ptr + 2 * stride)[:, None], tl.load(x1_ptr + 3 * stride)[:, None]
    intersection = intersection_area(own_row, Box(x1, y1, x2, y2), OFFSET)
    is_close = intersection > min_overlap[None, :] + tl.load(x1_ptr + 4 * stride)[:, None]
    return tl.sum(tl.where(is_close, 1 << tl.arange(0, WORD)[:, None], 0), 0)


@jit
def _any_bit(masks: tl.tensor) -> tl.tensor:
    return tl.max(masks.to(tl.uint32, bitcast=True), 0) != 0


@jit
def nms_decide_kernel(
    boxes: SortedBoxes,
    kept_list: KeptList,
    grid: KeptGrid,
    chunk: WordChunk,
    order_ptr: tl.tensor,  # (B, length)
    length: tl.tensor,
    indices_ptr: tl.tensor,  # (B, width)
    width: tl.tensor,
    WORDS: tl.constexpr,
) -> None:
    """One program decides the boxes of one word, and appends those that are kept to the results.

    A box is suppressed once any in its overlap mask is kept, and kept once all of them are suppressed. So a program
    spins on the states of earlier words. Words are handed out by an atomic ticket, so the programs of those are running
    or done, in whatever order the GPU starts them.
    """
    pdl_wait()
    ticket = tl.atomic_add(chunk.counters_ptr, 1, sem="relaxed")
    image, word = (ticket // chunk.num_words).to(tl.int64), ticket % chunk.num_words
    count = tl.load(chunk.counters_ptr + 1 + image)
    if count < kept_list.limit:
        bits, words = tl.arange(0, WORD), tl.arange(0, WORDS)
        states_ptr, is_earlier = boxes.states_ptr + image * boxes.num_words + chunk.first_word, words < word
        decided = decided_mask(tl.load(states_ptr + word))
        kept = tl.zeros_like(decided)

        # The masks over earlier words are (WORDS, WORD), and over this one (WORD,). A decided box's may be unwritten.
        mask_ptrs = chunk.overlap_mask_ptr + (image * chunk.num_words + word) * chunk.num_words * WORD + bits
        earlier_masks = tl.load(mask_ptrs[None, :] + words[:, None] * WORD, is_earlier[:, None], 0)
        own_masks = tl.load(mask_ptrs + word * WORD)
        while decided != -1:
            states = tl.load(states_ptr + words, is_earlier, 0, volatile=True)[:, None]
            decided |= pack_bits(_any_bit(earlier_masks & kept_mask(states)))
            is_ready = ~_any_bit(earlier_masks & ~decided_mask(states))
            # A chain of overlaps within the word takes an iteration for each link, but no trip to memory.
            previous = ~decided
            while decided != previous:
                previous = decided
                decided |= pack_bits((own_masks & kept) != 0)
                kept |= pack_bits(is_ready & ((own_masks & (~decided | kept)) == 0)) & ~decided
                decided |= kept
            tl.atomic_xchg(states_ptr + word, make_state(decided, kept), sem="relaxed")

        ranks = (chunk.first_word + word) * WORD + bits
        if grid.is_possible and grid.num_buckets > 0:
            add_to_grid(boxes, grid, image, ranks, unpack_bits(kept))

        # This word's results follow those of all earlier words, so wait until their number is known.
        first, undecided_words = count, word
        while undecided_words > 0:
            states = tl.load(states_ptr + words, is_earlier, 0, volatile=True)
            undecided_words = tl.sum((is_earlier & (decided_mask(states) != -1)).to(tl.int32), 0)
            first = count + tl.sum(count_bits(kept_mask(states)), 0)

        slots = first + count_bits(kept & ((1 << bits) - 1))
        mask = unpack_bits(kept) & (slots < kept_list.limit)
        tl.store(kept_list.ranks_ptr + image * kept_list.limit + slots, ranks, mask)
        tl.store(indices_ptr + image * width + slots, tl.load(order_ptr + image * length + ranks, mask, 0), mask)
        count_ptr = kept_list.counts_ptr + image
        tl.store(count_ptr, tl.minimum(first + count_bits(kept), kept_list.limit), word == chunk.num_words - 1)
