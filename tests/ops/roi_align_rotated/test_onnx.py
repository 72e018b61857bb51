"""`roi_align_rotated` exported to ONNX."""

import math

import pytest

import regionops
from tests.ops.roi_align_rotated.cases import ADAPTIVE, rotated_problem
from tests.support.exporting import Exported, assert_refused

pytestmark = pytest.mark.onnx


def test_onnx_rotated_pooling(device):
    def pool(maps, boxes):
        return regionops.roi_align_rotated(maps, boxes, (3, 2), 0.5, 2)

    exported = Exported(pool, device, rotated_problem(0, (2, 3, 9, 11), (1, 1), 0.5)[:2], [(0, 2, 3), (0,)])
    maps, boxes, _ = rotated_problem(1, (3, 3, 14, 8), (1, 1), 0.5, count=50, awkward=True)
    boxes[0, 0], boxes[1, 5] = -1, math.nan
    for rows in boxes, boxes[:0]:
        exported.check(maps, rows)


def test_onnx_refuses_adaptive_samples():
    assert_refused(ADAPTIVE, "sampling_ratio must be between 1 and 8, got -1")
