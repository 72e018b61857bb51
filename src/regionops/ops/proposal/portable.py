"""Proposals in stock operations."""

import math

from regionops.core.namespace import Array, Namespace
from regionops.ops.nms.portable import padded, rank, suppress
from regionops.ops.proposal.shapes import (
    DEMOTED,
    MXNetOptions,
    ProposalOptions,
    channels_last,
    levels_of,
    mxnet_anchors,
    nms_options,
)
from regionops.runtime.spec import arithmetic_type


def propose(options: ProposalOptions, xp: Namespace, *arrays: Array) -> tuple[Array, Array, Array]:
    boxes, scores, levels, order = candidates(options, xp, *arrays)
    indices, counts = suppress(nms_options(options), xp, boxes, levels, order, options.post_nms_top_n)
    return *picked(xp, boxes, scores, indices), counts


def candidates(options: ProposalOptions, xp: Namespace, *arrays: Array) -> tuple[Array, Array, Array, Array]:
    """The boxes, scores and levels of all levels' best, and their order with -1 for those that are dropped."""
    sizes, offset = arrays[-1], options.pixel_offset
    parts = []
    for number, level in enumerate(levels_of(arrays[:-1])):
        scores = _by_candidate(xp, level.scores, options.layout, 1)[..., 0]
        deltas = _by_candidate(xp, level.deltas, options.layout, 4)
        best = rank(xp, scores)[:, : options.pre_nms_top_n]
        anchors = xp.take(xp.reshape(level.anchors, (xp.shape(scores)[1], 4)), best)
        boxes = _decode(xp, anchors, xp.take_along(deltas, best), options.max_log_scale, offset)
        parts.append((_clip(xp, boxes, sizes, offset), xp.take_along(scores, best), best * 0 + number))
    boxes, scores, levels = (xp.concatenate(each, 1) for each in zip(*parts, strict=True))

    is_large = boxes[..., 2:] - boxes[..., :2] + offset >= options.min_size
    usable = is_large[..., 0] & is_large[..., 1]
    if options.score_threshold is not None:
        usable = usable & (scores >= options.score_threshold)
    order = rank(xp, scores)
    return boxes, scores, levels, xp.where(xp.take_along(usable, order), order, -1)


def picked(xp: Namespace, boxes: Array, scores: Array, indices: Array) -> tuple[Array, Array]:
    # Padding takes the row of zeros after the last candidate.
    indices = xp.where(indices < 0, xp.number(xp.shape(scores)[1], indices), indices)
    return xp.take_along(padded(xp, boxes, 0), indices), xp.take_along(padded(xp, scores, 0), indices)


def propose_as_mxnet(
    options: MXNetOptions, xp: Namespace, cls_prob: Array, bbox_pred: Array, im_info: Array
) -> tuple[Array, Array]:
    images, _, height, width = xp.shape(cls_prob)
    base = xp.constant(mxnet_anchors(options.stride, options.scales, options.ratios), "float32", cls_prob)
    depth = len(options.scales) * len(options.ratios)
    cells = xp.full((height, width, depth, 1), 0, "float32", cls_prob)
    x, y = cells + xp.arange(width, base)[:, None, None], cells + xp.arange(height, base)[:, None, None, None]
    cells = xp.concatenate([x, y, x, y], 3)
    anchors, cells = (xp.reshape(each, (height * width * depth, 4)) for each in (cells * options.stride + base, cells))

    deltas = _by_candidate(xp, bbox_pred, "NCHW", 4)
    boxes = _clip(xp, anchors + deltas if options.iou_loss else _decode(xp, anchors, deltas, math.inf, 1), im_info, 1)
    least = (options.min_size * im_info[:, 2])[:, None, None]
    is_small = xp.any(boxes[..., 2:] - boxes[..., :2] + 1 < least, 2)
    grown = xp.concatenate([boxes[..., :2] - 0.5 * least, boxes[..., 2:] + 0.5 * least], 2)
    boxes = xp.where(is_small[..., None], grown, boxes)
    covered = xp.floor(im_info[:, :2] / options.stride)
    is_padding = (cells[:, 1] >= covered[:, :1]) | (cells[:, 0] >= covered[:, 1:])
    scores = xp.where(is_small | is_padding, DEMOTED, _by_candidate(xp, cls_prob[:, depth:], "NCHW", 1)[..., 0])

    order = rank(xp, scores)[:, : options.pre_nms_top_n]
    indices, counts = suppress(nms_options(options), xp, boxes, None, order, options.post_nms_top_n)
    indices = xp.take_along(indices, xp.arange(options.post_nms_top_n, counts) % xp.clip(counts, 1)[:, None])
    index = xp.full((images, options.post_nms_top_n, 1), 0, "float32", boxes) + xp.arange(images, boxes)[:, None, None]
    return xp.concatenate([index, xp.take_along(boxes, indices)], 2), xp.take_along(scores, indices)


def _by_candidate(xp: Namespace, maps: Array, layout: str, values: int) -> Array:
    """`(N, candidates, values)`, in the type of their arithmetic."""
    maps = xp.astype(xp.transpose(maps, channels_last(layout)), arithmetic_type(xp.dtype(maps)))
    images, height, width, channels = xp.shape(maps)
    return xp.reshape(maps, (images, height * width * channels // values, values))


def _decode(xp: Namespace, anchors: Array, deltas: Array, max_log_scale: float, offset: int) -> Array:
    start = anchors[..., :2]
    extent = anchors[..., 2:] - start + offset
    centre = deltas[..., :2] * extent + (start + 0.5 * (extent - offset))
    half = 0.5 * (xp.exp(xp.clip(deltas[..., 2:], None, max_log_scale)) * extent - offset)
    return xp.concatenate([centre - half, centre + half], 2)


def _clip(xp: Namespace, boxes: Array, sizes: Array, offset: int) -> Array:
    last = xp.concatenate([sizes[:, 1:2], sizes[:, :1]] * 2, 1)[:, None] - offset
    return xp.clip(xp.clip(boxes, None, last), 0)
