"""The averaging operators exported to ONNX. `roi_align` itself is in `ops/common`."""

import numpy as np
import pytest
import torch

import regionops
import regionops.torch
from tests.ops.common.pooling import maps_and_boxes
from tests.support.exporting import Exported
from tests.support.marks import only
from tests.support.tolerances import assert_close
from tests.support.versions import is_older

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


@pytest.mark.parametrize("opset", [16, 18, 20, 23])
@pytest.mark.parametrize(("layout", "dtype"), [("NCHW", "float32"), ("NHWC", "float16")])
@only(opset=[20], layout=["NCHW"])
def test_onnx_precise_pooling(device, opset, layout, dtype):
    if opset < 18 and is_older("torch", "2.9"):
        pytest.skip("operator sets below 18 need torch 2.9")

    def pool(maps, boxes):
        maps = maps if layout == "NCHW" else maps.permute(0, 2, 3, 1)
        return regionops.prroi_pool(maps.to(getattr(torch, dtype)), boxes, (3, 2), 0.3, layout=layout)

    exported = Exported(pool, device, maps_and_boxes(0), [(0, 2, 3), (0,)], opset_version=opset)
    assert exported.nodes["MatMul"] == 2
    maps, boxes = maps_and_boxes(1, 3, (40, 23), 200)
    for rows in boxes, boxes.round(), boxes[:1], boxes[5:6], boxes[:0]:
        exported.check(maps, rows)
    exported.check(*maps_and_boxes(2, 1, (1, 2)))


def test_onnx_precise_pooling_keeps_a_nan_to_the_bins_that_read_it(device):
    maps = maps_and_boxes(0)[0]
    boxes = np.float32([[0, 0, 0, 8, 8], [1, 0, 0, 8, 8], [0, 3, 3, 8, 8], [-1, 0, 0, 8, 8], [2, 0, 0, 8, 8]])
    exported = Exported(lambda *arrays: regionops.prroi_pool(*arrays, 2), device, (maps, boxes[[0] * 5]), [(), ()])
    expected = regionops.prroi_pool(maps, boxes[[0, 1, 2, 3, 3]], 2)
    maps[0, :, 1, 1], maps[0, :, 1, 7] = np.nan, np.inf
    expected[0, :, 0] = expected[4] = np.nan
    assert_close(exported.run(maps, boxes), [expected])
