"""Proposals in stock operations."""

import math

from regionops.core.namespace import Array, Namespace
from regionops.ops.nms.portable import argsort_scores, pad_by_one, suppress
from regionops.ops.proposal import shapes
from regionops.ops.proposal.shapes import Inputs, MXNetInputs, MXNetOptions, MXNetOutputs, Outputs, ProposalOptions
from regionops.runtime.spec import arithmetic_type


def forward(options: ProposalOptions, xp: Namespace, x: Inputs[Array]) -> Outputs[Array]:
    boxes, scores, levels, order = decode_candidates(options, xp, x)
    indices, counts = suppress(shapes.nms_options(options), xp, boxes, levels, order, options.post_nms_top_n)
    return Outputs(*gather_kept(xp, boxes, scores, indices), counts)


def decode_candidates(options: ProposalOptions, xp: Namespace, x: Inputs[Array]) -> tuple[Array, Array, Array, Array]:
    """The boxes, scores and levels of every level's best anchors, and their order with -1 for those filtered out."""
    offset, parts = options.pixel_offset, []
    for number, level in enumerate(x.levels):
        scores = _per_anchor(xp, level.scores, options.layout, 1)[..., 0]
        deltas = _per_anchor(xp, level.deltas, options.layout, 4)
        best = xp.first_columns(argsort_scores(xp, scores), options.pre_nms_top_n)
        anchors = xp.take(xp.reshape(level.anchors, (xp.shape(scores)[1], 4)), best)
        boxes = _decode(xp, anchors, xp.take_along(deltas, best), options.max_log_scale, offset)
        level_numbers = xp.multiply(best, 0) + number
        parts.append((_clip(xp, boxes, x.image_sizes, offset), xp.take_along(scores, best), level_numbers))
    boxes, scores, levels = (xp.concatenate(each, 1) for each in zip(*parts, strict=True))

    is_large = boxes[..., 2:] - boxes[..., :2] + offset >= options.min_size
    is_valid = is_large[..., 0] & is_large[..., 1]
    if options.score_threshold is not None:
        is_valid = is_valid & (scores >= options.score_threshold)
    order = argsort_scores(xp, scores)
    return boxes, scores, levels, xp.where(xp.take_along(is_valid, order), order, -1)


def gather_kept(xp: Namespace, boxes: Array, scores: Array, indices: Array) -> tuple[Array, Array]:
    """An index of -1 takes a row of zeros, which is appended after the last candidate."""
    indices = xp.where(indices < 0, xp.number(xp.shape(scores)[1], indices), indices)
    return xp.take_along(pad_by_one(xp, boxes, 0), indices), xp.take_along(pad_by_one(xp, scores, 0), indices)


def mxnet_forward(options: MXNetOptions, xp: Namespace, x: MXNetInputs[Array]) -> MXNetOutputs[Array]:
    cls_prob, bbox_pred, im_info = x
    images, _, height, width = xp.shape(cls_prob)
    base = xp.constant(shapes.mxnet_anchors(options.stride, options.scales, options.ratios), "float32", cls_prob)
    per_pixel = len(options.scales) * len(options.ratios)
    zeros = xp.full((height, width, per_pixel, 1), 0, "float32", cls_prob)
    columns, rows = zeros + xp.arange(width, base)[:, None, None], zeros + xp.arange(height, base)[:, None, None, None]
    pixels, shape = xp.concatenate([columns, rows, columns, rows], 3), (height * width * per_pixel, 4)
    anchors, pixels = xp.reshape(pixels * options.stride + base, shape), xp.reshape(pixels, shape)

    deltas = _per_anchor(xp, bbox_pred, "NCHW", 4)
    boxes = anchors + deltas if options.iou_loss else _decode(xp, anchors, deltas, math.inf, 1)
    boxes = _clip(xp, boxes, im_info, 1)
    min_side = xp.multiply(im_info[:, 2], options.min_size)[:, None, None]
    is_small = xp.any(boxes[..., 2:] - boxes[..., :2] + 1 < min_side, 2)
    grown = xp.concatenate([boxes[..., :2] - 0.5 * min_side, boxes[..., 2:] + 0.5 * min_side], 2)
    boxes = xp.where(xp.expand_dims(is_small, 2), grown, boxes)
    valid_size = xp.floor(im_info[:, :2] / options.stride)
    is_filtered = is_small | ((pixels[:, 1] >= valid_size[:, :1]) | (pixels[:, 0] >= valid_size[:, 1:]))
    foreground = _per_anchor(xp, cls_prob[:, per_pixel:], "NCHW", 1)[..., 0]
    scores = xp.where(is_filtered, shapes.MXNET_FILTERED_SCORE, foreground)

    order = argsort_scores(xp, scores)[:, : options.pre_nms_top_n]
    indices, counts = suppress(shapes.nms_options(options), xp, boxes, None, order, options.post_nms_top_n)
    # A short list repeats itself.
    indices = xp.take_along(indices, xp.arange(options.post_nms_top_n, counts) % xp.clip(counts, 1)[:, None])
    image = xp.full((images, options.post_nms_top_n, 1), 0, "float32", boxes) + xp.arange(images, boxes)[:, None, None]
    return MXNetOutputs(xp.concatenate([image, xp.take_along(boxes, indices)], 2), xp.take_along(scores, indices))


def _per_anchor(xp: Namespace, maps: Array, layout: str, values: int) -> Array:
    """The maps as `(N, H * W * A, values)`, widened to at least float32."""
    maps = xp.astype(xp.transpose(maps, shapes.nhwc_axes(layout)), arithmetic_type(xp.dtype(maps)))
    images, height, width, channels = xp.shape(maps)
    return xp.reshape(maps, (images, height * width * (channels // values), values))


def _decode(xp: Namespace, anchors: Array, deltas: Array, max_log_scale: float, offset: int) -> Array:
    start = anchors[..., :2]
    extent = anchors[..., 2:] - start + offset
    centre = deltas[..., :2] * extent + (start + 0.5 * (extent - offset))
    half = 0.5 * (xp.exp(xp.clip(deltas[..., 2:], None, max_log_scale)) * extent - offset)
    return xp.concatenate([centre - half, centre + half], 2)


def _clip(xp: Namespace, boxes: Array, sizes: Array, offset: int) -> Array:
    last = xp.concatenate([sizes[:, 1:2], sizes[:, :1]] * 2, 1)[:, None] - offset
    return xp.clip(xp.clip(boxes, None, last), 0)
