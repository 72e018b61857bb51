"""Non-maximum suppression in its four forms."""

from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from regionops.compat._tensors import check_tensor
from regionops.compat._thresholds import as_c_float, just_below
from regionops.ops.box_iou.api import box_iou
from regionops.ops.nms import api

_PAIRS_AT_ONCE = 2**22


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    """The indices of the kept boxes, by falling score."""
    return api.nms(boxes, scores, iou_threshold, pixel_offset=offset)


def nms_rotated(dets: Tensor, scores: Tensor, order: Tensor, dets_sorted: Tensor, *rest: Any) -> Tensor:
    """`rest` is `labels, iou_threshold, multi_label`, without the labels before mmcv 1.7.2.

    As in mmcv, boxes suppress each other whatever their labels.
    """
    if len(rest) not in (2, 3):
        raise TypeError(f"nms_rotated: takes 7 arguments, or 6 without labels, got {4 + len(rest)}")
    check_tensor("nms_rotated", "dets", dets, "K", "5 or more")
    return api.nms_rotated(dets[:, :5], scores, rest[-2])


def softnms(
    boxes: Tensor,
    scores: Tensor,
    dets: Tensor,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> Tensor:
    """The picks' indices. Their boxes and decayed scores go into the first rows of `dets`.

    Methods 0, 1 and 2 are naive, linear and Gaussian. The best box is picked even if it scores below `min_score`.
    """
    check_tensor("softnms", "scores", scores, "K")
    check_tensor("softnms", "dets", dets, len(scores), 5)
    if method == 0:
        picks, decayed = _naive(boxes, scores, iou_threshold, min_score, offset)
    elif method == 1:
        picks, decayed = api.soft_nms(boxes, scores, iou_threshold, score_threshold=min_score, pixel_offset=offset)
    elif method == 2:
        picks, decayed = api.soft_nms(
            boxes, scores, method="gaussian", sigma=sigma, score_threshold=min_score, pixel_offset=offset
        )
    else:
        raise ValueError(f"softnms: method must be 0 (naive), 1 (linear) or 2 (Gaussian), got {method!r}")
    if len(scores) and not len(picks):
        picks = api.nms(boxes, scores, 1.0, max_output=1)
        decayed = scores[picks]
    dets[: len(picks), :4], dets[: len(picks), 4] = boxes.detach()[picks], decayed.detach()
    return picks


def nms_match(dets: Tensor, iou_threshold: float) -> list[list[int]]:
    """For each kept box, its index and then those of the boxes that it was the first to suppress, by falling score."""
    check_tensor("nms_match", "dets", dets, "K", 5)
    if not len(dets):
        return []
    order = dets[:, 4].neg().argsort(stable=True)  # NaN comes last
    boxes, scores = dets.detach()[order, :4], dets.detach()[order, 4]
    kept = api.nms(boxes, scores, _inclusive_threshold(iou_threshold, boxes))
    # With the overlaps cut off at the threshold, the first maximum is the first kept box that reaches it.
    parts = boxes.split(max(_PAIRS_AT_ONCE // len(kept), 1))
    groups = torch.cat([box_iou(each, boxes[kept]).nan_to_num(-1).clamp(max=iou_threshold).argmax(1) for each in parts])
    groups[kept] = torch.arange(len(kept), device=kept.device)
    members, ends = order[groups.argsort(stable=True)].tolist(), accumulate(groups.bincount().tolist(), initial=0)
    return [members[start:end] for start, end in pairwise(ends)]


def _naive(boxes: Tensor, scores: Tensor, iou_threshold: float, min_score: float, offset: int) -> tuple[Tensor, Tensor]:
    """A box that reaches the threshold gets a score of 0, and so stays only if `min_score` allows that."""
    kept = api.nms(boxes, scores, _inclusive_threshold(iou_threshold, boxes), pixel_offset=offset)
    kept = kept[scores[kept] >= min_score]
    if min_score > 0:
        return kept, scores[kept]
    (suppressed,) = (scores >= min_score).index_fill(0, kept, False).nonzero(as_tuple=True)
    return torch.cat([kept, suppressed]), torch.cat([scores[kept], scores.new_zeros(len(suppressed))])


def _inclusive_threshold(iou_threshold: float, boxes: Tensor) -> float:
    """The threshold at which `nms` suppresses the overlaps that are at least this one."""
    return (
        just_below(iou_threshold, "float64") if boxes.dtype == torch.float64 else just_below(as_c_float(iou_threshold))
    )
