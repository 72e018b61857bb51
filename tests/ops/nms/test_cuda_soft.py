"""The rounds of soft NMS in the Triton kernels. They must give the bits of one pick after another."""

import numpy as np
import pytest

import regionops
from tests.ops.nms.cases import awkward, chain, clustered, spoilt
from tests.ops.nms.running import select
from tests.support.engines import HAS_GPU, TRITON

pytestmark = pytest.mark.triton


@pytest.fixture
def few_candidates(monkeypatch, no_plans):
    """So that a few dozen boxes take many rounds, and several blocks in each partition."""
    for name, value in ("_PARTITIONS", 2), ("_CANDIDATES", 2), ("_BLOCK", 8):
        monkeypatch.setattr(f"regionops.ops.nms.cuda.soft.{name}", value)


def assert_is_the_cpus(boxes, scores, **options):
    found = select(TRITON, regionops.soft_nms, boxes, scores, **options)
    np.testing.assert_equal(found, tuple(regionops.soft_nms(boxes, scores, **options)))


def negative(seed, count):
    """Decay raises these scores, so that a box can overtake the candidates."""
    boxes, scores = clustered(seed, count)
    return boxes, scores - 0.8


@pytest.mark.usefixtures("few_candidates")
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (clustered, {}),
        (clustered, {"method": "gaussian", "max_output": 11}),
        (negative, {"score_threshold": None}),
        (awkward, {"score_threshold": None, "pixel_offset": 1}),
        (spoilt, {"score_threshold": -0.3, "iou_threshold": 0.1}),
    ],
)
def test_many_rounds(make, options):
    assert_is_the_cpus(*make(0, 500 if HAS_GPU else 30), **options)


@pytest.mark.skipif(HAS_GPU, reason="a GPU does this in every test")
@pytest.mark.usefixtures("few_candidates")
def test_programs_that_wait_for_each_other():
    from regionops.ops.nms.cuda.soft import soft_nms_rounds_kernel
    from tests.support import interpreter

    with interpreter.side_by_side(soft_nms_rounds_kernel):
        assert_is_the_cpus(*clustered(0, 20))


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["linear", "gaussian"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_many_boxes(method, dtype):
    assert_is_the_cpus(*clustered(0, 40_000, dtype), method=method)
    for boxes, scores in negative(0, 3000), awkward(0, 3000), spoilt(0, 3000), chain(3000):
        assert_is_the_cpus(boxes.astype(dtype), scores.astype(dtype), method=method, score_threshold=None)
