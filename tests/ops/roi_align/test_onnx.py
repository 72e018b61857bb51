"""The averaging operators exported to ONNX. `roi_align` itself is in `ops/common`."""

import pytest
import torch

import regionops
import regionops.torch
from tests.ops.common.pooling import maps_and_boxes
from tests.ops.roi_align.cases import PRROI_POOL
from tests.support.exporting import Exported, assert_refused

pytestmark = pytest.mark.onnx


def test_onnx_pyramid(device):
    def arrays(seed, sides, count):
        maps, boxes = maps_and_boxes(seed, 2, sides, count, 0.5)
        boxes[3:5, 1:] = (1, 2, 10, 6), (3, 4, 15, 16)  # on the boundaries between the levels
        return maps, maps[:, ::-1, ::2, ::2].copy(), -maps[:, :, ::4, ::4], boxes

    def pool(*arrays):
        *levels, boxes = arrays
        last, scales = [level.permute(0, 2, 3, 1) for level in levels], (1 / 2, 1 / 4, 1 / 8)
        return [
            regionops.multiscale_roi_align(levels, boxes, (3, 2), scales, canonical_scale=24),
            regionops.multiscale_roi_align(last[1:], boxes, 2, scales[1:], 0, True, canonical_scale=24, layout="NHWC"),
        ]

    with torch.inference_mode():
        exported = Exported(pool, device, arrays(0, (13, 18), 9), [(2, 3)] * 3 + [(0,)])
    *levels, boxes = arrays(1, (21, 15), 200)
    for rows in boxes, boxes[:2], boxes[4:5], boxes[:0]:
        exported.check(*levels, rows)


def test_what_onnx_cannot_express_is_refused():
    assert_refused(PRROI_POOL, "it has no standard operator")
