"""The boxes by rank, laid out for greedy NMS.

Thirty-two consecutive boxes form a *word*, with a bit for each. A word's *state* is two such masks: the boxes whose
fate is *decided*, and those of them that are kept. It is one int64, so that a single load sees a consistent pair.

Each box also gets a `min_overlap`, for a pre-test without a division. With `t` the threshold, `IoU > t` is the same as
`intersection > t / (1 + t) * (area_a + area_b)`, and `min_overlap` is a little less than the box's term of that sum.
For rotated boxes the pre-test takes the intersection of their upright bounds, which is never less than their own.
"""

import math
from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.common.cuda.iou import Box, box_area, iou, load_box
from regionops.ops.common.cuda.rotated import (
    BOX_FIELDS,
    as_angle_unit,
    box_at,
    overlap,
    read_box,
    store_box,
    upright_bounds,
)
from regionops.ops.common.cuda.rows import StridedRows, as_rows, row_ptrs
from regionops.ops.common.rotated import AngleUnit
from regionops.ops.nms.shapes import ROTATED_MARGIN, GreedyOptions, RotatedOptions
from regionops.runtime.cuda.language import jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Constant, Recipe, Scalar
from regionops.runtime.spec import ceil_divide

WORD = tl.constexpr(32)
FIELDS = tl.constexpr(5)

_WORDS_PER_PROGRAM = 4
_MARGIN = 2.0**-10  # of `min_overlap`, and far above all rounding
_TINY = tl.constexpr(2.0**-100)
_NAN_BITS = tl.constexpr(0x7FF8 << 48)  # of a float64


class SortedBoxes(NamedTuple):
    table_ptr: Any  # (B, FIELDS, num_words * WORD): x1, y1, x2, y2 and min_overlap
    labels_ptr: Any  # (B, num_words * WORD): int64 labels that are equal where the classes are
    states_ptr: Any  # (B, num_words)
    rotated_ptr: Any  # (B, BOX_FIELDS, num_words * WORD): rotated boxes, of which the table has the bounds
    num_words: Any
    has_labels: Any
    are_rotated: Any


class CandidateFilter(NamedTuple):
    """A box is a candidate if its index is below its image's count, and its score above the threshold."""

    box_counts: Buffer | None = None
    scores: Buffer | None = None
    score_threshold: float = 0


def gather_sorted(
    recipe: Recipe,
    options: GreedyOptions,
    boxes: Buffer,
    classes: Buffer | None,
    order: Buffer,
    candidates: CandidateFilter,
    indices: Buffer,
    counts: Buffer,
) -> SortedBoxes:
    """Gather the boxes that `order` lists, and set `indices` and `counts` to "nothing kept"."""
    (images, length), width = order.shape, indices.shape[1]
    num_words = ceil_divide(length, WORD.value)
    table = recipe.allocate((images, FIELDS.value, num_words * WORD.value), boxes.dtype)
    states = recipe.allocate((images, num_words), "int64")
    labels = states if classes is None else recipe.allocate((images, num_words * WORD.value), "int64")
    threshold, rotated, unit = min(max(options.iou_threshold, 0.0), 1.0), states, as_angle_unit(False, True)
    if isinstance(options, RotatedOptions):
        rotated = recipe.allocate((images, BOX_FIELDS.value, num_words * WORD.value), "float64")
        threshold, unit = max(threshold - ROTATED_MARGIN, 0.0), as_angle_unit(options.degrees, options.clockwise)
    flags = Constant(classes is not None), Constant(isinstance(options, RotatedOptions))
    sorted_boxes = SortedBoxes(table, labels, states, rotated, num_words, *flags)

    blocks = ceil_divide(max(length, width, 1), _WORDS_PER_PROGRAM * WORD.value)
    recipe.launch(nms_gather_sorted_kernel, images * blocks)(
        as_rows(boxes),
        unit,
        as_rows(classes or order),  # `order` stands in for an absent array, and is not read in its place
        as_rows(candidates.box_counts or order),
        as_rows(candidates.scores or order),
        Scalar(candidates.score_threshold, (candidates.scores or order).dtype),
        order,
        recipe.actual(length),
        Scalar(threshold / (1 + threshold) * (1 - _MARGIN), boxes.dtype),
        Scalar(-math.inf if options.iou_threshold < 0 else 0.0, boxes.dtype),
        sorted_boxes,
        indices,
        recipe.actual(width),
        counts,
        blocks,
        OFFSET=options.pixel_offset,
        HAS_BOX_COUNTS=candidates.box_counts is not None,
        HAS_SCORES=candidates.scores is not None,
        WORDS=_WORDS_PER_PROGRAM,
    )
    return sorted_boxes


@jit
def nms_gather_sorted_kernel(
    boxes: StridedRows,  # (B, n, 4) or (B, n, 5)
    unit: AngleUnit,
    classes: StridedRows,  # (B, n)
    box_counts: StridedRows,  # (B,)
    scores: StridedRows,  # (B, n)
    score_threshold: tl.tensor,
    order_ptr: tl.tensor,  # (B, length)
    length: tl.tensor,
    overlap_per_area: tl.tensor,
    tiny_min_overlap: tl.tensor,  # for boxes so small that rounding could raise theirs by more than the margin
    target: SortedBoxes,
    indices_ptr: tl.tensor,  # (B, width)
    width: tl.tensor,
    counts_ptr: tl.tensor,  # (B,)
    blocks: tl.tensor,
    OFFSET: tl.constexpr,
    HAS_BOX_COUNTS: tl.constexpr,
    HAS_SCORES: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    """One program fills `WORDS` words of one image. A box that is no candidate starts as decided and not kept."""
    pdl_wait()
    image, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    words, bits = block * WORDS + tl.arange(0, WORDS), tl.arange(0, WORD)[None, :]
    ranks = words[:, None] * WORD + bits
    is_candidate = ranks < length
    sources = tl.load(order_ptr + image * length + ranks, is_candidate, 0)
    if HAS_BOX_COUNTS:
        is_candidate &= sources < tl.load(box_counts.ptr + image * box_counts.image_stride)
    if HAS_SCORES:
        is_candidate &= tl.load(row_ptrs(scores, image, sources), is_candidate, 0) > score_threshold

    stride = target.num_words * WORD
    x1_ptrs, mask = target.table_ptr + image * FIELDS * stride + ranks, ranks < stride
    if target.are_rotated:
        rotated = read_box(row_ptrs(boxes, image, sources), boxes.column_stride, is_candidate, unit)
        store_box(target.rotated_ptr + image * BOX_FIELDS * stride + ranks, stride, rotated, mask)
        box, area = upright_bounds(rotated, boxes.ptr.dtype.element_ty), rotated.area.to(boxes.ptr.dtype.element_ty)
    else:
        box = load_box(row_ptrs(boxes, image, sources), boxes.column_stride, is_candidate)
        area = box_area(box, OFFSET)
    min_overlap = overlap_per_area * area
    tl.store(x1_ptrs, box.x1, mask)
    tl.store(x1_ptrs + stride, box.y1, mask)
    tl.store(x1_ptrs + 2 * stride, box.x2, mask)
    tl.store(x1_ptrs + 3 * stride, box.y2, mask)
    tl.store(x1_ptrs + 4 * stride, tl.where(min_overlap < _TINY, tiny_min_overlap, min_overlap), mask)
    if target.has_labels:
        labels = _as_labels(tl.load(row_ptrs(classes, image, sources), is_candidate, 0), ranks)
        tl.store(target.labels_ptr + image * stride + ranks, labels, mask)

    decided = tl.sum((~is_candidate).to(tl.int32) << bits, 1)
    state_ptrs = target.states_ptr + image * target.num_words + words
    tl.store(state_ptrs, make_state(decided, tl.zeros_like(decided)), words < target.num_words)
    tl.store(indices_ptr + image * width + ranks, -1, ranks < width)
    tl.store(counts_ptr + image, 0, block == 0)


@jit
def _as_labels(classes: tl.tensor, ranks: tl.tensor) -> tl.tensor:
    """A float's label is its bits. -0 gets those of 0, and each NaN those of a NaN of its own."""
    if classes.dtype.is_floating():
        bits = classes.to(tl.float64).to(tl.int64, bitcast=True)
        labels = tl.where(classes == 0, 0, tl.where(classes == classes, bits, ranks.to(tl.int64) + _NAN_BITS))
    else:
        labels = classes.to(tl.int64)
    return labels


@jit
def exact_overlaps(
    boxes: SortedBoxes,
    image: tl.tensor,
    own: Box,
    ranks: tl.tensor,
    others: tl.tensor,
    mask: tl.tensor,
    threshold: tl.tensor,
    OFFSET: tl.constexpr,
) -> tl.tensor:
    """The exact test of IoU and class, with one other box for each own one."""
    stride = boxes.num_words * WORD
    if boxes.are_rotated:
        x_ptr = boxes.rotated_ptr + image * BOX_FIELDS * stride
        ious = overlap(box_at(x_ptr + ranks, stride, mask), box_at(x_ptr + others, stride, mask), False, own.x1.dtype)
    else:
        ious = iou(own, load_box(boxes.table_ptr + image * FIELDS * stride + others, stride, mask), OFFSET)
    overlaps = mask & (ious > threshold)
    if boxes.has_labels:
        labels_ptr = boxes.labels_ptr + image * stride
        overlaps &= tl.load(labels_ptr + others, mask, 0) == tl.load(labels_ptr + ranks)
    return overlaps


@jit
def make_state(decided: tl.tensor, kept: tl.tensor) -> tl.tensor:
    return (decided.to(tl.int64) << 32) | kept.to(tl.uint32, bitcast=True).to(tl.int64)


@jit
def decided_mask(state: tl.tensor) -> tl.tensor:
    return (state >> 32).to(tl.int32)


@jit
def kept_mask(state: tl.tensor) -> tl.tensor:
    return state.to(tl.int32)


@jit
def pack_bits(flags: tl.tensor) -> tl.tensor:
    return tl.sum(flags.to(tl.int32) << tl.arange(0, WORD), 0)


@jit
def unpack_bits(mask: tl.tensor) -> tl.tensor:
    return ((mask >> tl.arange(0, WORD)) & 1) != 0
