"""Proposals, anchors and `to_rois` refuse bad input, and say what was wrong."""

import math

import numpy as np
import pytest
import torch

import regionops
from regionops.compat import mxnet


def zeros(*shape, dtype=np.float32):
    return np.broadcast_to(np.zeros((), dtype), shape)


MAPS = {"cls_prob": zeros(1, 24, 2, 3), "bbox_pred": zeros(1, 48, 2, 3), "im_info": zeros(1, 3)}
GOOD = {
    "proposal": {
        "scores": zeros(2, 3, 5, 6),
        "deltas": zeros(2, 12, 5, 6),
        "anchors": zeros(5, 6, 3, 4),
        "image_sizes": (9, 9),
    },
    "anchor_grid": {"map_size": (2, 3), "stride": 8, "sizes": [32]},
    "to_rois": {"boxes": zeros(2, 5, 4)},
    "Proposal": MAPS,
    "MultiProposal": MAPS,
}
TWO_LEVELS = {name: [GOOD["proposal"][name]] * 2 for name in ("scores", "deltas", "anchors")}

BAD = [
    ("proposal", {"scores": zeros(3, 5, 6)}, ValueError, r"scores must have shape \(N, A, H, W\), got \(3, 5, 6\)"),
    ("proposal", {"deltas": zeros(2, 4, 5, 6)}, ValueError, r"deltas must have shape \(2, 12, 5, 6\)"),
    ("proposal", {"deltas": zeros(2, 12, 5, 6, dtype=int)}, TypeError, "deltas must be float32, float64, float16 or"),
    ("proposal", {"anchors": zeros(90, 4)}, ValueError, r"anchors must have shape \(5, 6, 3, 4\), got \(90, 4\)"),
    ("proposal", {"scores": TWO_LEVELS["scores"]}, ValueError, r".* an array for each level, got \[2, 1, 1\]"),
    ("proposal", TWO_LEVELS | {"anchors": [zeros(5, 6, 3, 4), None]}, TypeError, r"anchors\[1\] must be a NumPy"),
    ("proposal", {"image_sizes": [(9, 9)]}, ValueError, r"image_sizes must have shape \(2, 2\), got \(1, 2\)"),
    ("proposal", {"image_sizes": [(9, 9), (9,)]}, TypeError, "image_sizes must be one NumPy array like scores"),
    ("proposal", {"pre_nms_top_n": -1}, ValueError, "pre_nms_top_n must be between 0 and"),
    ("proposal", {"min_size": math.nan}, ValueError, "min_size must not be NaN"),
    ("proposal", {"layout": "CHWN"}, ValueError, "layout must be 'NCHW' or 'NHWC'"),
    ("anchor_grid", {"map_size": (2, -1)}, ValueError, "map_size must be between 0 and"),
    ("anchor_grid", {"map_size": 2**20}, ValueError, "there may be at most 67108864 boxes"),
    ("anchor_grid", {"stride": 0}, ValueError, "stride must be one or more positive numbers, got 0"),
    ("anchor_grid", {"stride": (1, 2, 3)}, ValueError, r"stride must be a number or \(down, across\)"),
    ("anchor_grid", {"sizes": []}, ValueError, "sizes must be one or more positive numbers"),
    ("to_rois", {"boxes": zeros(5, 4)}, ValueError, r"boxes must have shape \(N, n, 4\)"),
    ("to_rois", {"counts": zeros(1, dtype=int)}, ValueError, r"counts must have shape \(2,\), got \(1,\)"),
    ("Proposal", {name: np.concatenate([each] * 2) for name, each in MAPS.items()}, ValueError, ".* one image, got 2"),
    ("Proposal", {"scales": (8,)}, ValueError, r"cls_prob must have shape \(N, 6, H, W\), got \(1, 24, 2, 3\)"),
    ("Proposal", {"cls_score": MAPS["cls_prob"]}, TypeError, "cls_score is another name for cls_prob"),
    ("MultiProposal", {"im_info": None}, TypeError, "im_info must be a NumPy array like cls_prob"),
    ("MultiProposal", {"im_info": zeros(1, 2)}, ValueError, r"im_info must have shape \(1, 3\)"),
    ("MultiProposal", {"feature_stride": 0}, ValueError, "feature_stride must be between 1 and"),
    ("MultiProposal", {"cls_prob": zeros(1, 24, 0, 3), "bbox_pred": zeros(1, 48, 0, 3)}, ValueError, ".* one pixel"),
]


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"), BAD, ids=[f"{case[0]}-{min(case[1])}" for case in BAD]
)
def test_bad_input_is_refused(name, changes, error, message):
    function = getattr(mxnet if name.endswith("Proposal") else regionops, name)
    with pytest.raises(error, match=f"^{name}: {message}"):
        function(**GOOD[name] | changes)


def test_devices_must_not_be_mixed():
    boxes, elsewhere = torch.zeros(2, 5, 4), torch.zeros(2, 5, device="meta")
    with pytest.raises(ValueError, match="to_rois: counts must be on the device of boxes, cpu, got meta"):
        regionops.to_rois(boxes, elsewhere[:, 0].long())
