"""What the frameworks see of proposals: options, checks and result shapes."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from regionops.frameworks.contract import Kernel
from regionops.ops.checks import check_layout, check_shape, check_type, in_layout, known, map_sizes, positive_numbers
from regionops.ops.nms.kernels import NmsOptions, check_box_count, check_count, check_number, check_rule
from regionops.runtime.spec import FLOAT_TYPES, Spec, arithmetic_type

NAME = "proposal"
MXNET_NAME = "MultiProposal"

DEMOTED = -1.0
"""The score that MXNet gives to a box that is too small or lies in the padding."""

_MAX_MXNET_ANCHORS = 256  # each is an argument of a GPU kernel


class ProposalOptions(NamedTuple):
    pre_nms_top_n: int | None
    post_nms_top_n: int
    iou_threshold: float
    min_size: float
    score_threshold: float | None
    max_log_scale: float
    pixel_offset: int
    layout: str


class MXNetOptions(NamedTuple):
    pre_nms_top_n: int | None
    post_nms_top_n: int
    iou_threshold: float
    min_size: float
    scales: tuple[float, ...]
    ratios: tuple[float, ...]
    stride: int
    iou_loss: bool


class Level(NamedTuple):
    scores: Any
    deltas: Any
    anchors: Any


def levels_of(arrays: Sequence[Any]) -> list[Level]:
    return [Level(*arrays[first : first + 3]) for first in range(0, len(arrays), 3)]


def channels_last(layout: str) -> tuple[int, int, int, int]:
    """The order of axes in which a map's entries are numbered as candidates are."""
    return (0, 2, 3, 1) if layout == "NCHW" else (0, 1, 2, 3)


def selected(options: ProposalOptions | MXNetOptions, candidates: int) -> int:
    return candidates if options.pre_nms_top_n is None else min(candidates, options.pre_nms_top_n)


def nms_options(options: ProposalOptions | MXNetOptions) -> NmsOptions:
    offset = options.pixel_offset if isinstance(options, ProposalOptions) else 1
    return NmsOptions(options.iou_threshold, options.post_nms_top_n, None, offset)


@functools.lru_cache(maxsize=64)
def mxnet_anchors(stride: int, scales: tuple[float, ...], ratios: tuple[float, ...]) -> tuple[tuple[float, ...], ...]:
    """The anchors of cell (0, 0), each step in float32."""
    side, half = np.float32(stride), np.float32(0.5)
    with np.errstate(all="ignore"):
        scale, ratio = np.array(scales, np.float32), np.array(ratios, np.float32)[:, None]
        width = np.floor(np.sqrt(np.floor(side * side / ratio)) + half) * scale
        height = np.floor(width / scale * ratio + half) * scale
        reach = half * (np.stack([width, height], 2).reshape(-1, 2) - 1)
    centre = half * (side - 1)
    return tuple(map(tuple, np.concatenate([centre - reach, centre + reach], 1).tolist()))


def _proposals(options: ProposalOptions, *specs: Spec) -> tuple[Spec, Spec, Spec]:
    check_rule(NAME, options.iou_threshold, options.score_threshold, options.pixel_offset)
    check_count(NAME, "pre_nms_top_n", options.pre_nms_top_n)
    check_count(NAME, "post_nms_top_n", options.post_nms_top_n)
    check_number(NAME, "min_size", options.min_size)
    check_number(NAME, "max_log_scale", options.max_log_scale)
    check_layout(NAME, options.layout)

    levels, total = levels_of(specs[:-1]), 0
    geometry, ranking = arithmetic_type(levels[0].deltas.dtype), arithmetic_type(levels[0].scores.dtype)
    images: Any = levels[0].scores.shape[0] if len(levels[0].scores.shape) == 4 else "N"
    for level, names in zip(levels, levels_of(PROPOSAL.names(len(specs))[:-1]), strict=True):
        check_shape(NAME, names.scores, level.scores, *in_layout(options.layout, images, "A", "H", "W"))
        _, anchors, height, width = map_sizes(level.scores.shape, options.layout)
        channels = 4 * anchors if known(anchors) else "4A"
        check_shape(NAME, names.deltas, level.deltas, *in_layout(options.layout, images, channels, height, width))
        check_shape(NAME, names.anchors, level.anchors, height, width, anchors, 4)
        _check_arithmetic(names.scores, level.scores, ranking)
        _check_arithmetic(names.deltas, level.deltas, geometry)
        check_type(NAME, names.anchors, level.anchors, geometry)
        total += anchors * height * width if known(anchors, height, width) else 0
    check_box_count(NAME, total)
    check_shape(NAME, "image_sizes", specs[-1], images, 2)
    check_type(NAME, "image_sizes", specs[-1], geometry)
    count = options.post_nms_top_n
    return Spec((images, count, 4), geometry), Spec((images, count), ranking), Spec((images,), "int64")


def _check_arithmetic(argument: str, given: Spec, wanted: str) -> None:
    check_type(NAME, argument, given, *FLOAT_TYPES)
    if arithmetic_type(given.dtype) != wanted:
        raise TypeError(f"{NAME}: {argument} must be float64 on every level or on none, got {given.dtype}")


def _mxnet_proposals(options: MXNetOptions, cls_prob: Spec, bbox_pred: Spec, im_info: Spec) -> tuple[Spec, Spec]:
    check_mxnet(MXNET_NAME, options, cls_prob, bbox_pred, im_info)
    shape = cls_prob.shape[0], options.post_nms_top_n
    return Spec((*shape, 5), "float32"), Spec(shape, "float32")


def check_mxnet(name: str, options: MXNetOptions, cls_prob: Spec, bbox_pred: Spec, im_info: Spec) -> None:
    check_number(name, "threshold", options.iou_threshold)
    check_number(name, "rpn_min_size", options.min_size)
    check_count(name, "rpn_pre_nms_top_n", options.pre_nms_top_n)
    check_count(name, "rpn_post_nms_top_n", options.post_nms_top_n)
    if options.pre_nms_top_n == 0:
        raise ValueError(f"{name}: rpn_pre_nms_top_n must be positive or None, got 0")
    if not 1 <= options.stride <= 2**20:
        raise ValueError(f"{name}: feature_stride must be between 1 and {2**20}, got {options.stride}")
    scales, ratios = positive_numbers(name, "scales", options.scales), positive_numbers(name, "ratios", options.ratios)
    anchors = len(scales) * len(ratios)
    if anchors > _MAX_MXNET_ANCHORS:
        raise ValueError(f"{name}: there may be at most {_MAX_MXNET_ANCHORS} anchors in a cell, got {anchors}")

    check_shape(name, "cls_prob", cls_prob, "N", 2 * anchors, "H", "W")
    images, _, height, width = cls_prob.shape
    check_shape(name, "bbox_pred", bbox_pred, images, 4 * anchors, height, width)
    check_shape(name, "im_info", im_info, images, 3)
    for argument, spec in ("cls_prob", cls_prob), ("bbox_pred", bbox_pred), ("im_info", im_info):
        check_type(name, argument, spec, "float32")
    if known(height, width):
        check_box_count(name, anchors * height * width)
        if not height * width:
            raise ValueError(f"{name}: cls_prob must have at least one cell, got {cls_prob.shape}")


_PACKAGE = "regionops.ops.proposal"
PROPOSAL = Kernel(
    NAME, NAME, _PACKAGE, "propose", ("image_sizes",), ProposalOptions, _proposals, 3, per_level=Level._fields
)
MXNET_PROPOSAL = Kernel(
    "mxnet_proposal",
    MXNET_NAME,
    _PACKAGE,
    "propose_as_mxnet",
    ("cls_prob", "bbox_pred", "im_info"),
    MXNetOptions,
    _mxnet_proposals,
    2,
)
