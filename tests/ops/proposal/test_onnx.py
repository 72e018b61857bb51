"""Proposals exported to ONNX."""

import pytest

import regionops
import regionops.torch
from tests.ops.proposal.cases import rpn_outputs
from tests.support.exporting import Exported

pytestmark = pytest.mark.onnx


@pytest.mark.slow
def test_onnx_proposals_and_the_pooling_of_them(device):
    def arrays(seed, images, sides):
        scores, deltas, _, sizes = rpn_outputs(seed, images, sides)
        return sizes, *scores, *deltas

    def detect(sizes, *maps):
        scores, deltas = maps[:2], maps[2:]
        anchors = [
            regionops.anchor_grid(each.shape[2:], 8 << level, 32 << level, like=each)
            for level, each in enumerate(scores)
        ]
        found = regionops.proposal(scores, deltas, anchors, sizes, pre_nms_top_n=90, post_nms_top_n=70, min_size=4)
        return found, regionops.roi_pool(deltas[0], regionops.to_rois(found.boxes, found.counts), 2, 1 / 8)

    # The exporter's optimiser is slow on large graphs. The other tests run it.
    exported = Exported(detect, device, arrays(0, 2, [(9, 11), (5, 6)]), [(0,), *[(0, 2, 3)] * 4], optimize=False)
    exported.check(*arrays(1, 3, [(20, 14), (10, 7)]))
    exported.check(*arrays(2, 1, [(3, 4), (2, 2)]))
