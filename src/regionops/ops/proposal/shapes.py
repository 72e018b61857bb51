"""The options, inputs and outputs of proposals, with their checks."""

import functools
from typing import Any, Generic, TypeVar

import numpy as np
from typing_extensions import NamedTuple

from regionops.core.check import Check
from regionops.core.fields import level_names
from regionops.ops.common.arguments import positive_numbers
from regionops.ops.common.maps import check_layout, in_layout, map_sizes
from regionops.ops.nms.shapes import NmsOptions, check_box_count, check_count, check_number, check_thresholds
from regionops.runtime.spec import FLOAT_TYPES, Spec, arithmetic_type

T = TypeVar("T")

NAME = "proposal"

MXNET_FILTERED_SCORE = -1.0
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


class Level(NamedTuple, Generic[T]):
    scores: T
    deltas: T
    anchors: T


class Inputs(NamedTuple, Generic[T]):
    scores: tuple[T, ...]
    deltas: tuple[T, ...]
    anchors: tuple[T, ...]
    image_sizes: T

    @property
    def levels(self) -> list[Level[T]]:
        return [*map(Level, self.scores, self.deltas, self.anchors)]


class Outputs(NamedTuple, Generic[T]):
    boxes: T
    scores: T
    counts: T


class MXNetInputs(NamedTuple, Generic[T]):
    cls_prob: T
    bbox_pred: T
    im_info: T


class MXNetOutputs(NamedTuple, Generic[T]):
    rois: T
    scores: T


def nhwc_axes(layout: str) -> tuple[int, int, int, int]:
    """The order of axes in which a map's entries are numbered as the anchors are."""
    return (0, 2, 3, 1) if layout == "NCHW" else (0, 1, 2, 3)


def pre_nms_count(options: ProposalOptions | MXNetOptions, candidates: int) -> int:
    return candidates if options.pre_nms_top_n is None else min(candidates, options.pre_nms_top_n)


def nms_options(options: ProposalOptions | MXNetOptions) -> NmsOptions:
    offset = options.pixel_offset if isinstance(options, ProposalOptions) else 1
    return NmsOptions(options.iou_threshold, options.post_nms_top_n, None, offset)


@functools.lru_cache(maxsize=64)
def mxnet_anchors(stride: int, scales: tuple[float, ...], ratios: tuple[float, ...]) -> tuple[tuple[float, ...], ...]:
    """The anchors at pixel (0, 0), each step in float32."""
    side, half = np.float32(stride), np.float32(0.5)
    with np.errstate(all="ignore"):
        scale, ratio = np.array(scales, np.float32), np.array(ratios, np.float32)[:, None]
        width = np.floor(np.sqrt(np.floor(side * side / ratio)) + half) * scale
        height = np.floor(width / scale * ratio + half) * scale
        reach = half * (np.stack([width, height], 2).reshape(-1, 2) - 1)
    centre = half * (side - 1)
    return tuple(map(tuple, np.concatenate([centre - reach, centre + reach], 1).tolist()))


def forward(options: ProposalOptions, check: Check, x: Inputs[Spec]) -> Outputs[Spec]:
    check_thresholds(check, options.iou_threshold, options.score_threshold, options.pixel_offset)
    check_count(check, "pre_nms_top_n", options.pre_nms_top_n)
    check_count(check, "post_nms_top_n", options.post_nms_top_n)
    check_number(check, "min_size", options.min_size)
    check_number(check, "max_log_scale", options.max_log_scale)
    check_layout(check, options.layout)

    box_type, score_type = arithmetic_type(x.deltas[0].dtype), arithmetic_type(x.scores[0].dtype)
    images: Any = x.scores[0].shape[0] if len(x.scores[0].shape) == 4 else "N"
    all_names, total = map(Level, *(level_names(name, len(x.scores)) for name in Level._fields)), 0
    for level, names in zip(x.levels, all_names, strict=True):
        check.shape(names.scores, level.scores, *in_layout(options.layout, images, "A", "H", "W"))
        _, anchors, height, width = map_sizes(level.scores.shape, options.layout)
        check.shape(names.deltas, level.deltas, *in_layout(options.layout, images, 4 * anchors, height, width))
        check.shape(names.anchors, level.anchors, height, width, anchors, 4)
        _check_arithmetic(check, names.scores, level.scores, score_type)
        _check_arithmetic(check, names.deltas, level.deltas, box_type)
        check.dtype(names.anchors, level.anchors, box_type)
        total += anchors * height * width
    check_box_count(check, total)
    check.shape("image_sizes", x.image_sizes, images, 2)
    check.dtype("image_sizes", x.image_sizes, box_type)
    count = options.post_nms_top_n
    return Outputs(Spec((images, count, 4), box_type), Spec((images, count), score_type), Spec((images,), "int64"))


def _check_arithmetic(check: Check, argument: str, given: Spec, wanted: str) -> None:
    check.dtype(argument, given, *FLOAT_TYPES)
    if arithmetic_type(given.dtype) != wanted:
        raise TypeError(f"{NAME}: {argument} must be float64 on every level or on none, got {given.dtype}")


def mxnet_forward(options: MXNetOptions, check: Check, x: MXNetInputs[Spec]) -> MXNetOutputs[Spec]:
    check_number(check, "threshold", options.iou_threshold)
    check_number(check, "rpn_min_size", options.min_size)
    check_count(check, "rpn_pre_nms_top_n", options.pre_nms_top_n)
    check_count(check, "rpn_post_nms_top_n", options.post_nms_top_n)
    check.require(options.pre_nms_top_n != 0, "rpn_pre_nms_top_n must be positive or None", 0)
    check.require(1 <= options.stride <= 2**20, f"feature_stride must be between 1 and {2**20}", options.stride)
    scales = positive_numbers(check.operator, "scales", options.scales)
    anchors = len(scales) * len(positive_numbers(check.operator, "ratios", options.ratios))
    check.at_most(_MAX_MXNET_ANCHORS, "anchors at a pixel", anchors)

    check.shape("cls_prob", x.cls_prob, "N", 2 * anchors, "H", "W")
    images, _, height, width = x.cls_prob.shape
    check.shape("bbox_pred", x.bbox_pred, images, 4 * anchors, height, width)
    check.shape("im_info", x.im_info, images, 3)
    for argument, spec in zip(MXNetInputs._fields, x, strict=True):
        check.dtype(argument, spec, "float32")
    check_box_count(check, anchors * height * width)
    check.require(height * width > 0, "cls_prob must have at least one pixel", x.cls_prob.shape)
    shape = images, options.post_nms_top_n
    return MXNetOutputs(Spec((*shape, 5), "float32"), Spec(shape, "float32"))
