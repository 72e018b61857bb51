"""What is particular to each framework in NMS."""

import numpy as np
import pytest

import regionops
import regionops.torch
from tests.ops.nms import reference
from tests.ops.nms.cases import clustered


@pytest.mark.jax
def test_jax_points_from_nms_to_padded_nms_and_differentiates_around_both():
    import jax

    boxes, scores = jax.device_put(clustered(0, 50), jax.devices("cpu")[0])
    with pytest.raises(TypeError, match=r"nms: the length of its result depends on the data.*padded_nms"):
        jax.jit(lambda scores: regionops.nms(boxes, scores, 0.5))(scores)

    def padded(scores):
        return scores[regionops.padded_nms(boxes[None], scores[None], 0.5, 4).indices].sum()

    expected = sorted(reference.nms(*clustered(0, 50), 0.5, max_output=4))
    eager = jax.grad(lambda scores: scores[regionops.nms(boxes, scores, 0.5, max_output=4)].sum())(scores)
    mapped = jax.jit(jax.vmap(jax.grad(padded)))(scores[None])[0]
    assert np.flatnonzero(eager).tolist() == np.flatnonzero(mapped).tolist() == expected
