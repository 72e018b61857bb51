"""NMS exported to ONNX."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import regionops
import regionops.torch
from tests.ops.nms.cases import NMS, PADDED_NMS, SOFT_NMS, awkward, chain, clustered, spoilt
from tests.support.exporting import Exported, assert_refused
from tests.support.marks import only

pytestmark = pytest.mark.onnx


def classes(count):
    return np.random.default_rng(count).choice([-5, 0, 3, 2**40], count)


@pytest.mark.slow
def test_onnx_nms(device):
    def select(boxes, scores, idxs):
        pair = [torch.stack([array, array.flip(0)]) for array in (boxes, scores, idxs)]
        return [
            regionops.nms(boxes, scores, 0.5),
            regionops.nms(boxes, scores.half(), 0.0, max_output=7, score_threshold=0.25),
            regionops.nms(boxes, scores, 1.5, max_output=0),
            regionops.nms(boxes.round(), scores, 0.3, pixel_offset=1),
            regionops.batched_nms(boxes, scores, idxs, 0.3),
            regionops.batched_nms(
                boxes, scores, (idxs.double() / 7).sqrt() * torch.where(scores > 0.5, 1, -1), 0.3
            ),  # with NaN and -0
            regionops.padded_nms(*pair[:2], 0.25, 40, idxs=pair[2], counts=(pair[1][:, ::2] > 0).sum(1)),
        ]

    exported = Exported(select, device, (*clustered(0, 20), classes(20)), [(0,)] * 3)
    assert exported.nodes["NonMaxSuppression"] == 7
    for boxes, scores in clustered(1, 3000), awkward(2, 500), spoilt(3, 500), chain(50), awkward(4, 1), awkward(5, 0):
        exported.check(boxes, scores, classes(len(boxes)))


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (SOFT_NMS, "it has no standard operator"),
        (
            replace(NMS, function=lambda boxes, scores: regionops.nms(boxes.double(), scores, 0.5)),
            "boxes must be float32",
        ),
        (
            replace(PADDED_NMS, function=lambda boxes, scores, **_: regionops.padded_nms(boxes, scores, -0.1, 3)),
            "iou_threshold must not be negative, got -0.1",
        ),
    ],
    ids=["soft_nms", "nms", "padded_nms"],
)
@only(case=["nms"])
def test_what_onnx_cannot_express_is_refused(case, reason):
    assert_refused(case, reason)
