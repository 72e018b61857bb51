"""Pooling exported to ONNX."""

import numpy as np
import pytest

import regionops
import regionops.torch
from tests.ops.common.pooling import maps_and_boxes
from tests.support.exporting import Exported

pytestmark = pytest.mark.onnx


@pytest.mark.slow
def test_onnx_pooling(device):
    def pool(maps, boxes):
        last = maps.permute(0, 2, 3, 1)
        return [
            regionops.roi_align(maps, boxes, (3, 2), 0.3),
            regionops.roi_align(maps, boxes, 7, 0.3, 0, True),
            regionops.roi_align(maps.half(), boxes, 2, 0.3, 3),
            regionops.roi_align(last, boxes, (3, 2), 0.3, 2, True, layout="NHWC"),
            regionops.roi_pool(maps, boxes, 7, 0.3),
            regionops.roi_pool(last, boxes, (3, 2), 0.5, layout="NHWC"),
            regionops.ps_roi_align(last, boxes, (3, 1), 0.3, layout="NHWC"),
        ]

    exported = Exported(pool, device, maps_and_boxes(0), [(0, 2, 3), (0,)])
    assert (exported.nodes["RoiAlign"], exported.nodes["MaxRoiPool"]) == (5, 2)
    maps, boxes = maps_and_boxes(1, 3, (40, 23), 200)
    for rows in boxes, boxes.round(), boxes[:1], boxes[5:6], boxes[:0]:
        exported.check(maps, rows)
    exported.check(*maps_and_boxes(2, 1, (1, 2)))


def test_onnx_pooling_gives_nan_for_an_image_that_is_not_there(device):
    maps, boxes = maps_and_boxes(0)
    exported = Exported(lambda *arrays: regionops.roi_pool(*arrays, 2), device, (maps, boxes), [(), ()])
    boxes[3:6, 0] = 2, -2, 0.5
    (pooled,) = exported.run(maps, boxes)
    assert np.flatnonzero(np.isnan(pooled).all((1, 2, 3))).tolist() == [1, 2, 3, 4, 5]
