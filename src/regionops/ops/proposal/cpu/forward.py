"""Proposals: decode only each level's best anchors, and run one NMS in which the levels count as classes.

One thread takes an image all the way from its scores to its boxes, while they are in cache.
"""

import math
from typing import Any

import numpy as np

from regionops.ops.nms.cpu.greedy import suppress
from regionops.ops.nms.cpu.partitions import parallel_for_images
from regionops.ops.nms.cpu.sort import topk_indices
from regionops.ops.proposal.cpu.boxes import clip_axis, decode_axis, write_proposals
from regionops.ops.proposal.shapes import Inputs, Level, Outputs, ProposalOptions, nhwc_axes, nms_options, pre_nms_count
from regionops.runtime.cpu.arithmetic import at_most
from regionops.runtime.cpu.casts import contiguous_as, rounded
from regionops.runtime.cpu.jit import kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.moves import move
from regionops.runtime.cpu.simd import address, advance


def forward(options: ProposalOptions, threads: int, x: Inputs[HostArray], out: Outputs[HostArray]) -> None:
    axes, box_type, score_type = nhwc_axes(options.layout), out.boxes.dtype, out.scores.dtype
    levels = [Level(each.scores.transpose(axes), each.deltas.transpose(axes), each.anchors) for each in x.levels]
    anchor_counts = [math.prod(level.anchors.shape[:3]) for level in levels]
    lengths = [pre_nms_count(options, num_anchors) for num_anchors in anchor_counts]
    candidate_levels = np.repeat(np.arange(len(levels)), lengths)
    max_log_scale, min_size = rounded(options.max_log_scale, box_type), rounded(options.min_size, box_type)
    settings = max_log_scale, box_type.type(options.pixel_offset), min_size

    def run(images: slice) -> None:
        sizes, counts = x.image_sizes[images], out.counts[images]
        shape = len(sizes), len(candidate_levels)
        boxes, scores, is_valid = np.empty((*shape, 4), box_type), np.empty(shape, score_type), np.empty(shape, bool)
        delta, start = np.empty(4, box_type), 0
        for level, num_anchors, length in zip(levels, anchor_counts, lengths, strict=True):
            own = np.s_[:, start : start + length]
            level_scores = contiguous_as(level.scores[images], score_type).reshape(len(sizes), num_anchors)
            inputs = topk_indices(level_scores, length), level_scores, level.deltas[images], level.anchors, sizes
            _decode_topk(*inputs, *settings, delta, boxes[own], scores[own], is_valid[own])
            start += length
        if options.score_threshold is not None:
            is_valid &= scores >= rounded(options.score_threshold, score_type)

        if len(levels) == 1:  # its candidates are in order already
            order, classes = np.where(is_valid, np.arange(shape[1], dtype=np.int32), np.int32(-1)), None
        else:
            order, classes = topk_indices(scores, shape[1]), np.broadcast_to(candidate_levels, shape)
            order[~np.take_along_axis(is_valid, order, 1)] = -1
        indices = np.empty((len(sizes), options.post_nms_top_n), np.int64)
        suppress(nms_options(options), boxes, classes, order, indices, counts)
        write_proposals(boxes, scores, indices, counts, False, out.boxes[images], out.scores[images])

    parallel_for_images(run, len(x.image_sizes), sum(anchor_counts), threads)


@kernel
def _decode_topk(
    order: HostArray,  # (N, k): the level's best anchors
    level_scores: HostArray,  # (N, H * W * A)
    deltas: HostArray,  # (N, H, W, 4 * A), in its stored type
    anchors: HostArray,  # (H, W, A, 4)
    image_sizes: HostArray,  # (N, 2): height and width
    max_log_scale: Any,
    offset: Any,
    min_size: Any,
    delta: HostArray,  # (4,): scratch, for one anchor's deltas in the boxes' type
    boxes: HostArray,  # (N, k, 4)
    scores: HostArray,  # (N, k)
    is_valid: HostArray,  # (N, k): whether both sides reach `min_size`
) -> None:
    """One job takes whole images, and turns one level's best anchors into candidates."""
    width, anchors_per_pixel = np.uint32(anchors.shape[1]), np.uint32(anchors.shape[2])
    for image in range(len(order)):
        for rank in range(order.shape[1]):
            index = np.uint32(order[image, rank])
            pixel, anchor = np.uint32(index // anchors_per_pixel), np.uint32(index % anchors_per_pixel)
            y, x = np.uint32(pixel // width), np.uint32(pixel % width)
            for column in range(4):
                move(address(deltas[image, y, x, 4 * anchor + column :]), advance(address(delta), column), 1)
            is_large = True
            for axis in range(2):
                start, end = anchors[y, x, anchor, axis], anchors[y, x, anchor, axis + 2]
                ends = decode_axis(start, end, delta[axis], at_most(delta[axis + 2], max_log_scale), offset)
                start, end = clip_axis(ends, image_sizes[image, 1 - axis] - offset)
                boxes[image, rank, axis], boxes[image, rank, axis + 2] = start, end
                is_large &= end - start + offset >= min_size
            scores[image, rank], is_valid[image, rank] = level_scores[image, index], is_large
