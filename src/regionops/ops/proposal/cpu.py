"""Proposals with Numba. An image is one thread's work, from its scores to its boxes, while they are in cache."""

import math
from typing import Any

import numpy as np

from regionops.ops.nms.cpu.batches import share_images
from regionops.ops.nms.cpu.greedy import suppress
from regionops.ops.nms.cpu.sort import rank
from regionops.ops.proposal.shapes import (
    DEMOTED,
    Level,
    MXNetOptions,
    ProposalOptions,
    channels_last,
    levels_of,
    mxnet_anchors,
    nms_options,
    selected,
)
from regionops.runtime.cpu.arithmetic import at_least, at_most, exp
from regionops.runtime.cpu.casts import dense_as, rounded
from regionops.runtime.cpu.jit import Constant, inlined, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.moves import move
from regionops.runtime.cpu.simd import address, advance


def propose(options: ProposalOptions, thread_count: int, *arrays: HostArray) -> None:
    *given, sizes, boxes, scores, counts = arrays
    axes = channels_last(options.layout)
    levels = [
        Level(each.scores.transpose(axes), each.deltas.transpose(axes), each.anchors) for each in levels_of(given)
    ]
    totals = [math.prod(level.anchors.shape[:3]) for level in levels]
    lengths = [selected(options, total) for total in totals]
    classes = np.repeat(np.arange(len(levels)), lengths)
    cap, min_size = rounded(options.max_log_scale, boxes.dtype), rounded(options.min_size, boxes.dtype)
    rule = cap, boxes.dtype.type(options.pixel_offset), min_size

    def work(part: slice) -> None:
        shape = len(sizes[part]), len(classes)
        candidates, marks = np.empty((*shape, 4), boxes.dtype), np.empty(shape, scores.dtype)
        usable, stop = np.empty(shape, bool), 0
        for level, total, length in zip(levels, totals, lengths, strict=True):
            own, stop = np.s_[:, stop : stop + length], stop + length
            flat = dense_as(level.scores[part], scores.dtype).reshape(shape[0], total)
            arguments = rank(flat, length), flat, level.deltas[part], level.anchors, sizes[part], *rule
            _decode_best(*arguments, np.empty(4, boxes.dtype), candidates[own], marks[own], usable[own])
        if options.score_threshold is not None:
            usable &= marks >= rounded(options.score_threshold, scores.dtype)

        if len(levels) == 1:
            order, labels = np.where(usable, np.arange(shape[1], dtype=np.int32), np.int32(-1)), None
        else:
            order, labels = rank(marks, shape[1]), np.broadcast_to(classes, shape)
            order[~np.take_along_axis(usable, order, 1)] = -1
        indices = np.empty(scores[part].shape, np.int64)
        suppress(nms_options(options), candidates, labels, order, indices, counts[part])
        _emit(candidates, marks, indices, counts[part], False, boxes[part], scores[part])

    share_images(work, len(sizes), sum(totals), thread_count)


def propose_as_mxnet(
    options: MXNetOptions,
    thread_count: int,
    cls_prob: HostArray,
    bbox_pred: HostArray,
    im_info: HostArray,
    rois: HostArray,
    scores: HostArray,
) -> None:
    anchors = np.array(mxnet_anchors(options.stride, options.scales, options.ratios), np.float32)
    depth, (height, width) = len(anchors), cls_prob.shape[2:]
    total = height * width * depth
    rule = np.float32(options.stride), rounded(options.min_size, rois.dtype), Constant(int(options.iou_loss))

    def work(part: slice) -> None:
        images = len(im_info[part])
        candidates, marks = np.empty((images, total, 4), np.float32), np.empty((images, total), np.float32)
        arrays = np.ascontiguousarray(cls_prob[part, depth:]), np.ascontiguousarray(bbox_pred[part]), im_info[part]
        _decode_all(*arrays, anchors, *rule, np.empty((4, width), np.float32), candidates, marks)
        indices, counts = np.empty(scores[part].shape, np.int64), np.empty(images, np.int64)
        suppress(nms_options(options), candidates, None, rank(marks, selected(options, total)), indices, counts)
        _emit(candidates, marks, indices, counts, True, rois[part, :, 1:], scores[part])

    rois[..., 0] = np.arange(len(rois))[:, None]
    share_images(work, len(rois), total, thread_count)


@inlined
def _decode(start: Any, end: Any, shift: Any, log_scale: Any, offset: Any) -> tuple[Any, Any]:
    one_half = np.float32(0.5)
    extent = end - start + offset
    centre = shift * extent + (start + one_half * (extent - offset))
    half = one_half * (exp(log_scale) * extent - offset)
    return centre - half, centre + half


@inlined
def _clip(ends: tuple[Any, Any], last: Any) -> tuple[Any, Any]:
    return at_least(at_most(ends[0], last), 0), at_least(at_most(ends[1], last), 0)


@kernel
def _decode_best(
    order: HostArray,
    scores: HostArray,
    deltas: HostArray,
    anchors: HostArray,
    sizes: HostArray,
    max_log_scale: Any,
    offset: Any,
    min_size: Any,
    delta: HostArray,
    boxes: HostArray,
    marks: HostArray,
    usable: HostArray,
) -> None:
    """`deltas` is `(N, H, W, 4A)` in its stored type, and `delta` has room for one anchor's."""
    width, depth = np.uint32(anchors.shape[1]), np.uint32(anchors.shape[2])
    for image in range(len(order)):
        for place in range(order.shape[1]):
            index = np.uint32(order[image, place])
            cell, anchor = np.uint32(index // depth), np.uint32(index % depth)
            y, x = np.uint32(cell // width), np.uint32(cell % width)
            for field in range(4):
                move(address(deltas[image, y, x, 4 * anchor + field :]), advance(address(delta), field), 1)
            is_large = True
            for axis in range(2):
                start, end = anchors[y, x, anchor, axis], anchors[y, x, anchor, axis + 2]
                ends = _decode(start, end, delta[axis], at_most(delta[axis + 2], max_log_scale), offset)
                start, end = _clip(ends, sizes[image, 1 - axis] - offset)
                boxes[image, place, axis], boxes[image, place, axis + 2] = start, end
                is_large &= end - start + offset >= min_size
            marks[image, place], usable[image, place] = scores[image, index], is_large


@kernel
def _decode_all(
    scores: HostArray,
    deltas: HostArray,
    im_info: HostArray,
    anchors: HostArray,
    stride: Any,
    min_size: Any,
    iou_loss: Constant,
    line: HostArray,
    boxes: HostArray,
    marks: HostArray,
) -> None:
    """MXNet demotes small boxes before it selects, so all are decoded: a row of a plane at a time, into `line`."""
    _, depth, height, width = scores.shape
    one, demoted = np.float32(1), np.float32(DEMOTED)
    for image in range(len(scores)):
        least = min_size * im_info[image, 2]
        for anchor in range(depth):
            for y in range(height):
                for axis in range(2):
                    shifts = address(deltas[image, 4 * anchor + axis, y])
                    log_scales = address(deltas[image, 4 * anchor + axis + 2, y])
                    starts, ends, last = address(line[axis]), address(line[axis + 2]), im_info[image, 1 - axis] - one
                    base_start, base_end = anchors[anchor, axis], anchors[anchor, axis + 2]
                    for x in range(width):
                        corner = np.float32(np.int32(y if axis else x)) * stride
                        start, end = base_start + corner, base_end + corner
                        if iou_loss.value:
                            moved = start + shifts[x], end + log_scales[x]
                        else:
                            moved = _decode(start, end, shifts[x], log_scales[x], one)
                        starts[x], ends[x] = _clip(moved, last)

                rows, columns = np.floor(im_info[image, 0] / stride), np.floor(im_info[image, 1] / stride)
                for x in range(width):
                    x1, y1, x2, y2 = line[0, x], line[1, x], line[2, x], line[3, x]
                    index = np.uint64((y * width + x) * depth + anchor)
                    is_small = (x2 - x1 + one < least) | (y2 - y1 + one < least)
                    if is_small:
                        growth = np.float32(0.5) * least
                        x1, y1, x2, y2 = x1 - growth, y1 - growth, x2 + growth, y2 + growth
                    box = address(boxes[image, index])
                    box[0], box[1], box[2], box[3] = x1, y1, x2, y2
                    is_demoted = is_small | (y >= rows) | (x >= columns)
                    marks[image, index] = demoted if is_demoted else scores[image, anchor, y, x]


@kernel
def _emit(
    candidates: HostArray,
    marks: HostArray,
    indices: HostArray,
    counts: HostArray,
    repeats: bool,
    boxes: HostArray,
    scores: HostArray,
) -> None:
    """A short list is padded with zeros, or `repeats` itself."""
    for image in range(len(indices)):
        for slot in range(indices.shape[1]):
            index = indices[image, slot % counts[image] if repeats and slot >= counts[image] else slot]
            scores[image, slot] = marks[image, index] if index >= 0 else 0
            for field in range(4):
                boxes[image, slot, field] = candidates[image, index, field] if index >= 0 else 0
