"""What only the Triton kernels of NMS have: chunks, merges, and plans for many box counts."""

import numpy as np
import pytest
import torch

import regionops
from tests.ops.nms import reference
from tests.ops.nms.cases import chain, clustered
from tests.ops.nms.running import select
from tests.support.engines import HAS_GPU, TRITON

pytestmark = pytest.mark.triton


@pytest.mark.usefixtures("short_chunks_and_runs")
@pytest.mark.parametrize("most", [330, 50])
def test_triton_over_many_chunks_and_merges(most, launches):
    boxes, scores = map(np.stack, zip(clustered(0, 330), chain(330), strict=True))
    indices, counts = select(TRITON, regionops.padded_nms, boxes, scores.round(1), 0.6, most)
    for image in range(2):
        expected = reference.nms(boxes[image], scores[image].round(1), 0.6, max_output=most)
        assert indices[image].tolist() == expected + [-1] * (most - counts[image])
    assert len(launches.of("nms_merge_runs_kernel")) > 1 and len(launches.of("nms_decide_kernel")) > 1


@pytest.mark.skipif(HAS_GPU, reason="a GPU does this in every test")
def test_words_that_wait_for_each_other():
    from regionops.ops.nms.cuda.greedy import nms_decide_kernel
    from tests.support import interpreter

    boxes, scores = chain(160)
    shuffled = np.random.default_rng(0).permutation(scores)
    with interpreter.side_by_side(nms_decide_kernel):
        indices, counts = select(
            TRITON, regionops.padded_nms, np.stack([boxes] * 2), np.stack([scores, shuffled]), 0.6, 160
        )
    for image, own in enumerate([scores, shuffled]):
        assert indices[image, : counts[image]].tolist() == reference.nms(boxes, own, 0.6)


@pytest.mark.parametrize("count", [1, 513])
def test_the_triton_kernels_stop_at_the_last_box(count):
    """A plan has room for more. Here the rows that follow in memory would win, and suppress all the others."""
    boxes, scores = (torch.tensor(array, device=TRITON.device) for array in clustered(0, 1024, np.float32))
    boxes[count:], scores[count:], classes = boxes[:count].repeat(1024, 1)[: 1024 - count], 9, (scores > 0.5).long()
    arrays = [array[:count] for array in (boxes, scores, classes)]
    expected = regionops.batched_nms(*(array.cpu() for array in arrays), 0.3)
    with TRITON.context():
        assert regionops.batched_nms(*arrays, 0.3).tolist() == expected.tolist()


@pytest.mark.gpu
def test_one_plan_serves_many_counts_and_no_unequal_ones(monkeypatch):
    from regionops.frameworks.torch import execution

    monkeypatch.setattr(execution, "plans", {})
    boxes, scores = map(torch.tensor, clustered(0, 1100, np.float32))
    on_gpu = boxes.cuda(), scores.cuda()
    for count in range(1100):
        kept = regionops.nms(*(array[:count] for array in on_gpu), 0.5)
        assert kept.tolist() == regionops.nms(boxes[:count], scores[:count], 0.5).tolist()
    assert len(execution.plans) == 4
    with pytest.raises(ValueError, match=r"scores must have shape \(500,?\), got \(499,\)"):
        regionops.nms(on_gpu[0][:500], on_gpu[1][:499], 0.5)
