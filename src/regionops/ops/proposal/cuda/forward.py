"""Proposals: decode only each level's best anchors, and run one NMS in which the levels count as classes.

No step waits for the host.
"""

import math
from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.common.cuda.iou import Box
from regionops.ops.common.cuda.rows import StridedRows, as_rows
from regionops.ops.nms.cuda.arrays import AnchorMap, as_anchor_map, load_values, unravel
from regionops.ops.nms.cuda.greedy import suppress
from regionops.ops.nms.cuda.sort import topk_indices
from regionops.ops.nms.cuda.sorted_boxes import CandidateFilter
from regionops.ops.proposal.cuda import boxes
from regionops.ops.proposal.cuda.boxes import BLOCK_BOXES, Candidates, at_most, decode_axis
from regionops.ops.proposal.shapes import Inputs, Outputs, ProposalOptions, nhwc_axes, nms_options, pre_nms_count
from regionops.runtime.cuda.language import jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Recipe, Scalar
from regionops.runtime.spec import ceil_divide


class DecodeLimits(NamedTuple):
    max_log_scale: Any
    min_size: Any
    min_score: Any


def forward(options: ProposalOptions, recipe: Recipe, x: Inputs[Buffer], out: Outputs[Buffer]) -> None:
    images, levels, axes = x.image_sizes.shape[0], x.levels, nhwc_axes(options.layout)
    lengths = [pre_nms_count(options, math.prod(level.anchors.shape[:3])) for level in levels]
    candidates = boxes.allocate_candidates(recipe, images, sum(lengths), out.boxes.dtype, out.scores.dtype)
    labels = recipe.allocate((images, sum(lengths)), "int32")
    ranks = recipe.allocate((images, sum(lengths)), "int32")
    limits = DecodeLimits(
        Scalar(options.max_log_scale, out.boxes.dtype),
        Scalar(options.min_size, out.boxes.dtype),
        Scalar(options.score_threshold or 0.0, out.scores.dtype),
    )
    first = 0
    for label, (level, length) in enumerate(zip(levels, lengths, strict=True), 1):
        scores, blocks = level.scores.permute(*axes), ceil_divide(length, BLOCK_BOXES)
        order = topk_indices(recipe, scores, length, f"level{label}")
        recipe.launch(proposal_decode_kernel, images * blocks)(
            order,
            length,
            as_anchor_map(scores),
            as_anchor_map(level.deltas.permute(*axes)),
            as_anchor_map(level.anchors.permute(3, 0, 1, 2)),
            as_rows(x.image_sizes),
            limits,
            candidates,
            labels,
            ranks,
            first,
            label,
            blocks,
            OFFSET=options.pixel_offset,
            HAS_MIN_SCORE=options.score_threshold is not None,
            BLOCK=BLOCK_BOXES,
        )
        first += length

    # A single level's candidates are in order already.
    order = ranks if len(levels) == 1 else topk_indices(recipe, candidates.scores_ptr, sum(lengths))
    classes = None if len(levels) == 1 else labels
    indices = recipe.allocate(out.scores.shape, "int32")
    is_valid = CandidateFilter(scores=labels, score_threshold=0)
    suppress(recipe, nms_options(options), candidates.boxes_ptr, classes, order, is_valid, indices, out.counts)
    boxes.write_proposals(recipe, candidates, indices, out.counts, out.boxes, out.scores, mxnet=False)


@jit
def proposal_decode_kernel(
    order_ptr: tl.tensor,  # (N, length): the level's best anchors
    length: tl.tensor,
    scores: AnchorMap,  # (N, H, W, A)
    deltas: AnchorMap,  # (N, H, W, 4 * A)
    anchors: AnchorMap,  # (4, H, W, A): the coordinates take the place of images
    image_sizes: StridedRows,  # (N, 2): height and width
    limits: DecodeLimits,
    candidates: Candidates,
    labels_ptr: tl.tensor,  # (N, candidates.length): `label`, or 0 if the box or its score is too small
    ranks_ptr: tl.tensor,  # (N, candidates.length): the rank within the level
    first: tl.tensor,  # the level's first candidate
    label: tl.tensor,  # the level, counted from 1
    blocks: tl.tensor,
    OFFSET: tl.constexpr,
    HAS_MIN_SCORE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program turns `BLOCK` of the best anchors of one level and one image into candidates."""
    pdl_wait()
    image = (tl.program_id(0) // blocks).to(tl.int64)
    ranks = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    mask = ranks < length
    y, x, anchor = unravel(scores, tl.load(order_ptr + image * length + ranks, mask, 0))
    x1, y1 = load_values(anchors, 0, y, x, anchor, mask), load_values(anchors, 1, y, x, anchor, mask)
    x2, y2 = load_values(anchors, 2, y, x, anchor, mask), load_values(anchors, 3, y, x, anchor, mask)
    dx, dy, dw, dh = boxes.load_deltas(deltas, image, y, x, anchor, mask)
    x1, x2 = decode_axis(x1, x2, dx, at_most(dw, limits.max_log_scale), OFFSET)
    y1, y2 = decode_axis(y1, y2, dy, at_most(dh, limits.max_log_scale), OFFSET)
    box = boxes.clip_box(Box(x1, y1, x2, y2), image_sizes, image, OFFSET)

    score = load_values(scores, image, y, x, anchor, mask)
    is_valid = (box.x2 - box.x1 + OFFSET >= limits.min_size) & (box.y2 - box.y1 + OFFSET >= limits.min_size)
    if HAS_MIN_SCORE:
        is_valid &= score >= limits.min_score
    rows = image * candidates.length + first + ranks
    boxes.store_box(candidates.boxes_ptr + 4 * rows, box, mask)
    tl.store(candidates.scores_ptr + rows, score, mask)
    tl.store(labels_ptr + rows, tl.where(is_valid, label, 0), mask)
    tl.store(ranks_ptr + rows, ranks, mask)
