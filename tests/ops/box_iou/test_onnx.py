"""Box overlap exported to ONNX."""

import math

import numpy as np
import pytest

import regionops
from tests.ops.nms.cases import awkward
from tests.support.exporting import Exported
from tests.support.rotated_boxes import hard_pairs

pytestmark = pytest.mark.onnx


def test_onnx_upright_overlaps(device):
    def overlaps(first, second):
        pairwise = [regionops.box_iou(first, second, mode=mode) for mode in ("iou", "iof", "giou", "diou", "ciou")]
        return [*pairwise, regionops.box_iou(first, first + 1, aligned=True, pixel_offset=1)]

    exported = Exported(overlaps, device, (awkward(0, 5)[0], awkward(1, 7)[0]), [(0,), (0,)])
    first, second = awkward(2, 40)[0], awkward(3, 30)[0]
    first[0, 0], second[0, 3] = math.nan, math.inf
    for rows in first, first[:1], first[:0]:
        exported.check(rows, second)


def test_onnx_rotated_overlaps(device):
    random = np.random.default_rng(0)
    exported = Exported(regionops.box_iou_rotated, device, hard_pairs(random, 5), [(0,), (0,)])
    first, second = hard_pairs(random, 300)
    first[0, 4] = math.nan
    for rows in first, first[:0]:
        exported.check(rows, second[:290])
