"""The Numba kernels of proposals."""

import numpy as np

import regionops
from tests.ops.nms import reference
from tests.ops.nms.cases import clustered
from tests.ops.nms.running import select
from tests.ops.proposal.cases import rpn_outputs
from tests.ops.proposal.running import propose
from tests.support.engines import NUMBA


def test_a_batch_does_not_depend_on_the_thread_count(thread_count):
    boxes, scores = map(np.stack, zip(*(clustered(seed, 2000) for seed in range(7)), strict=True))
    inputs = rpn_outputs(0, 7, [(40, 50), (20, 25)])
    results = []
    for count in 1, 3:
        thread_count(count)
        results.append((*select(NUMBA, regionops.padded_nms, boxes, scores, 0.5, 50), *propose(NUMBA, *inputs)))
    assert all(map(np.array_equal, *results))
    assert results[1][0][6].tolist() == reference.nms(boxes[6], scores[6], 0.5, max_output=50)
