"""Proposals with Triton: decoding, and writing out what NMS keeps. No step waits for the host."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.common.cuda.iou import Box, load_box
from regionops.ops.nms.cuda.arrays import Grid, Rows, as_grid, as_rows, load_entries, locate
from regionops.ops.nms.cuda.greedy import suppress
from regionops.ops.nms.cuda.sort import rank
from regionops.ops.nms.cuda.sorted_boxes import Admission
from regionops.ops.proposal import shapes
from regionops.ops.proposal.shapes import MXNetOptions, ProposalOptions, channels_last, levels_of, nms_options, selected
from regionops.runtime.cuda.exponential import exp
from regionops.runtime.cuda.language import divide, jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Recipe, Scalar
from regionops.runtime.spec import ceil_divide

_BLOCK = 128
_DEMOTED = tl.constexpr(shapes.DEMOTED)


class Candidates(NamedTuple):
    boxes: Any
    """`(N, length, 4)`."""
    scores: Any
    """`(N, length)`."""
    length: Any


class Limits(NamedTuple):
    max_log_scale: Any
    min_size: Any
    min_score: Any


def propose(options: ProposalOptions, recipe: Recipe, *buffers: Buffer) -> None:
    *given, sizes, boxes, scores, counts = buffers
    images, levels, axes = sizes.shape[0], levels_of(given), channels_last(options.layout)
    lengths = [selected(options, math.prod(level.anchors.shape[:3])) for level in levels]
    candidates = _allocate(recipe, images, sum(lengths), boxes.dtype, scores.dtype)
    # A usable candidate's level counts from 1, and a dropped one's is 0.
    labels = recipe.allocate(candidates.scores.shape, "int32")
    # Its rank within its level is all the order that a single level needs.
    ranks = recipe.allocate(candidates.scores.shape, "int32")
    limits = Limits(
        Scalar(options.max_log_scale, boxes.dtype),
        Scalar(options.min_size, boxes.dtype),
        Scalar(options.score_threshold or 0.0, scores.dtype),
    )
    first = 0
    for label, (level, length) in enumerate(zip(levels, lengths, strict=True), 1):
        level_scores, level_deltas = level.scores.permute(*axes), level.deltas.permute(*axes)
        blocks = ceil_divide(length, _BLOCK)
        recipe.launch(decode_best, images * blocks)(
            *(rank(recipe, level_scores, length), length, as_grid(level_scores), as_grid(level_deltas)),
            *(as_grid(level.anchors.permute(3, 0, 1, 2)), as_rows(sizes), limits),
            *(candidates, labels, ranks, first, label, blocks),
            OFFSET=options.pixel_offset,
            WITH_MIN_SCORE=options.score_threshold is not None,
            BLOCK=_BLOCK,
        )
        first += length

    order = ranks if len(levels) == 1 else rank(recipe, candidates.scores, sum(lengths))
    classes = None if len(levels) == 1 else labels
    indices = recipe.allocate(scores.shape, "int32")
    suppress(recipe, nms_options(options), candidates.boxes, classes, order, Admission(marks=labels), indices, counts)
    _emit(recipe, candidates, indices, counts, boxes, scores, as_mxnet=False)


def propose_as_mxnet(
    options: MXNetOptions,
    recipe: Recipe,
    cls_prob: Buffer,
    bbox_pred: Buffer,
    im_info: Buffer,
    rois: Buffer,
    scores: Buffer,
) -> None:
    anchors = shapes.mxnet_anchors(options.stride, options.scales, options.ratios)
    images, _, height, width = cls_prob.shape
    total = height * width * len(anchors)
    candidates = _allocate(recipe, images, total, "float32", "float32")
    foreground = cls_prob.permute(1, 0, 2, 3).part(len(anchors), len(anchors)).permute(1, 2, 3, 0)
    foreground = replace(foreground, aligned=False)  # or the map's size would decide which kernel is compiled
    blocks = ceil_divide(total, _BLOCK)
    recipe.launch(decode_all, images * blocks)(
        *(as_grid(foreground), as_grid(bbox_pred.permute(0, 2, 3, 1)), as_rows(im_info)),
        tuple(Scalar(corner, "float32") for anchor in anchors for corner in anchor),
        *(Scalar(options.stride, "float32"), Scalar(options.min_size, "float32"), candidates, blocks),
        IOU_LOSS=options.iou_loss,
        BLOCK=_BLOCK,
    )
    order = rank(recipe, candidates.scores, selected(options, total))
    indices, counts = recipe.allocate(scores.shape, "int32"), recipe.allocate((images,), "int32")
    suppress(recipe, nms_options(options), candidates.boxes, None, order, Admission(), indices, counts)
    _emit(recipe, candidates, indices, counts, rois, scores, as_mxnet=True)


def _allocate(recipe: Recipe, images: int, length: int, box_type: str, score_type: str) -> Candidates:
    boxes, scores = recipe.allocate((images, length, 4), box_type), recipe.allocate((images, length), score_type)
    return Candidates(boxes, scores, length)


def _emit(
    recipe: Recipe,
    candidates: Candidates,
    indices: Buffer,
    counts: Buffer,
    boxes: Buffer,
    scores: Buffer,
    as_mxnet: bool,
) -> None:
    images, width = scores.shape
    blocks = ceil_divide(width, _BLOCK)
    arguments = candidates, indices, counts, boxes, scores, width, blocks
    recipe.launch(emit_proposals, images * blocks)(*arguments, AS_MXNET=as_mxnet, BLOCK=_BLOCK)


@jit
def decode_best(
    order: tl.tensor,
    length: tl.tensor,
    scores: Grid,
    deltas: Grid,
    anchors: Grid,
    sizes: Rows,
    limits: Limits,
    candidates: Candidates,
    labels: tl.tensor,
    ranks: tl.tensor,
    first: tl.tensor,
    label: tl.tensor,
    blocks: tl.tensor,
    OFFSET: tl.constexpr,
    WITH_MIN_SCORE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Make a level's `length` best into the candidates from `first` on. `anchors` has its corners for images."""
    pdl_wait()
    image, places = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    exists = places < length
    y, x, anchor = locate(scores, tl.load(order + image * length + places, exists, 0))
    base = Box(
        load_entries(anchors, 0, y, x, anchor, exists),
        load_entries(anchors, 1, y, x, anchor, exists),
        load_entries(anchors, 2, y, x, anchor, exists),
        load_entries(anchors, 3, y, x, anchor, exists),
    )
    delta = _load_deltas(deltas, image, y, x, anchor, exists)
    x1, x2 = _decode(base.x1, base.x2, delta.x1, _at_most(delta.x2, limits.max_log_scale), OFFSET)
    y1, y2 = _decode(base.y1, base.y2, delta.y1, _at_most(delta.y2, limits.max_log_scale), OFFSET)
    box = _clip(Box(x1, y1, x2, y2), sizes, image, OFFSET)

    score = load_entries(scores, image, y, x, anchor, exists)
    usable = (box.x2 - box.x1 + OFFSET >= limits.min_size) & (box.y2 - box.y1 + OFFSET >= limits.min_size)
    if WITH_MIN_SCORE:
        usable &= score >= limits.min_score
    rows = image * candidates.length + first + places
    _store_box(candidates.boxes + 4 * rows, box, exists)
    tl.store(candidates.scores + rows, score, exists)
    tl.store(labels + rows, tl.where(usable, label, 0), exists)
    tl.store(ranks + rows, places, exists)


@jit
def decode_all(
    scores: Grid,
    deltas: Grid,
    im_info: Rows,
    anchors: tl.tuple,
    stride: tl.tensor,
    min_size: tl.tensor,
    candidates: Candidates,
    blocks: tl.tensor,
    IOU_LOSS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """MXNet demotes small boxes before it selects, so all are decoded. `anchors` are the corners for cell (0, 0)."""
    pdl_wait()
    image, places = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    exists = places < candidates.length
    y, x, anchor = locate(scores, places)
    left, top = x.to(tl.float32) * stride, y.to(tl.float32) * stride
    x1, y1 = _choose(anchors, anchor, 0) + left, _choose(anchors, anchor, 1) + top
    x2, y2 = _choose(anchors, anchor, 2) + left, _choose(anchors, anchor, 3) + top
    delta = _load_deltas(deltas, image, y, x, anchor, exists)
    if IOU_LOSS:
        x1, y1, x2, y2 = x1 + delta.x1, y1 + delta.y1, x2 + delta.x2, y2 + delta.y2
    else:
        x1, x2 = _decode(x1, x2, delta.x1, delta.x2, 1)
        y1, y2 = _decode(y1, y2, delta.y1, delta.y2, 1)
    box = _clip(Box(x1, y1, x2, y2), im_info, image, 1)

    least = min_size * _image_value(im_info, image, 2)
    is_small = (box.x2 - box.x1 + 1 < least) | (box.y2 - box.y1 + 1 < least)
    x1, y1 = tl.where(is_small, box.x1 - 0.5 * least, box.x1), tl.where(is_small, box.y1 - 0.5 * least, box.y1)
    x2, y2 = tl.where(is_small, box.x2 + 0.5 * least, box.x2), tl.where(is_small, box.y2 + 0.5 * least, box.y2)
    rows_covered = tl.floor(divide(_image_value(im_info, image, 0), stride))
    columns_covered = tl.floor(divide(_image_value(im_info, image, 1), stride))
    is_demoted = is_small | (y >= rows_covered) | (x >= columns_covered)

    rows = image * candidates.length + places
    _store_box(candidates.boxes + 4 * rows, Box(x1, y1, x2, y2), exists)
    score = tl.where(is_demoted, _DEMOTED, load_entries(scores, image, y, x, anchor, exists))
    tl.store(candidates.scores + rows, score, exists)


@jit
def emit_proposals(
    candidates: Candidates,
    indices: tl.tensor,
    counts: tl.tensor,
    boxes: tl.tensor,
    scores: tl.tensor,
    width: tl.tensor,
    blocks: tl.tensor,
    AS_MXNET: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A short list is padded with zeros. MXNet's repeats itself, and has the image's index before each box."""
    pdl_wait()
    image, slots = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    exists, rows = slots < width, image * width + slots
    if AS_MXNET:
        slots %= tl.load(counts + image)
        tl.store(boxes + 5 * rows, image.to(tl.float32), exists)
    index = tl.load(indices + image * width + slots, exists, -1)
    sources = image * candidates.length + index
    box = load_box(candidates.boxes + 4 * sources, 1, index >= 0)
    _store_box(boxes + (5 * rows + 1 if AS_MXNET else 4 * rows), box, exists)
    tl.store(scores + rows, tl.load(candidates.scores + sources, index >= 0, 0.0), exists)


@jit
def _decode(
    start: tl.tensor, end: tl.tensor, shift: tl.tensor, log_scale: tl.tensor, OFFSET: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    extent = end - start + OFFSET
    centre = shift * extent + (start + 0.5 * (extent - OFFSET))
    half = 0.5 * (exp(log_scale) * extent - OFFSET)
    return centre - half, centre + half


@jit
def _clip(box: Box, sizes: Rows, image: tl.tensor, OFFSET: tl.constexpr) -> Box:
    bottom, right = _image_value(sizes, image, 0) - OFFSET, _image_value(sizes, image, 1) - OFFSET
    return Box(_inside(box.x1, right), _inside(box.y1, bottom), _inside(box.x2, right), _inside(box.y2, bottom))


@jit
def _at_most(value: tl.tensor, highest: tl.tensor) -> tl.tensor:
    """As on the CPU, NaN stays NaN. `tl.minimum` would return the other side."""
    return tl.where(value > highest, highest, value)


@jit
def _inside(value: tl.tensor, last: tl.tensor) -> tl.tensor:
    value = _at_most(value, last)
    return tl.where(value < 0, 0.0, value)


@jit
def _image_value(values: Rows, image: tl.tensor, column: tl.constexpr) -> tl.tensor:
    return tl.load(values.data + image * values.image_stride + values.box_stride * column)


@jit
def _choose(anchors: tl.tuple, anchor: tl.tensor, CORNER: tl.constexpr) -> tl.tensor:
    chosen = tl.zeros(anchor.shape, tl.float32)
    for each in tl.static_range(len(anchors) // 4):
        chosen = tl.where(anchor == each, anchors[4 * each + CORNER], chosen)
    return chosen


@jit
def _load_deltas(deltas: Grid, image: tl.tensor, y: tl.tensor, x: tl.tensor, anchor: tl.tensor, mask: tl.tensor) -> Box:
    return Box(
        load_entries(deltas, image, y, x, 4 * anchor, mask),
        load_entries(deltas, image, y, x, 4 * anchor + 1, mask),
        load_entries(deltas, image, y, x, 4 * anchor + 2, mask),
        load_entries(deltas, image, y, x, 4 * anchor + 3, mask),
    )


@jit
def _store_box(first: tl.tensor, box: Box, mask: tl.tensor) -> None:
    tl.store(first, box.x1, mask)
    tl.store(first + 1, box.y1, mask)
    tl.store(first + 2, box.x2, mask)
    tl.store(first + 3, box.y2, mask)
