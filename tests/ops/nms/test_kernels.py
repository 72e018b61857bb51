"""The Numba and Triton kernels of NMS on many boxes."""

import numpy as np
import pytest
import torch

import regionops
from tests.ops.nms import reference
from tests.ops.nms.cases import awkward, clustered, disjoint, spoilt
from tests.ops.nms.running import select
from tests.support.engines import HAS_GPU, NUMBA, TRITON, name_of


@pytest.mark.parametrize("engine", [NUMBA, TRITON] if HAS_GPU else [NUMBA], ids=name_of)
@pytest.mark.parametrize("make", [clustered, awkward, spoilt])
def test_max_output_gives_the_start_of_the_whole_result(engine, make):
    boxes, scores = make(0, 9000)
    for bar in None, 0.4:
        whole = reference.nms(boxes, scores, 0.3, score_threshold=bar)
        for most in 0, 1, 7, 100, 270, 2000, 2**70:
            kept = select(engine, regionops.nms, boxes, scores, 0.3, max_output=most, score_threshold=bar)
            assert kept.tolist() == whole[:most]


def test_a_million_boxes(device):
    boxes, scores = disjoint(500_000)
    kept = regionops.nms(*(torch.from_numpy(np.concatenate([each, each])).to(device) for each in (boxes, scores)), 0.5)
    assert np.array_equal(kept.cpu(), np.argsort(-scores, kind="stable"))
