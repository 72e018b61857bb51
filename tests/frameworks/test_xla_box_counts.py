"""TensorFlow's XLA with a number of boxes that depends on the data. It takes the kernels only if none is left out."""

import numpy as np
import pytest

import regionops
from tests.ops.common.pooling import maps_and_boxes
from tests.support.marks import only
from tests.support.tolerances import assert_close

pytestmark = pytest.mark.tensorflow

MAPS, ROIS = maps_and_boxes(0)
SCORES = np.random.default_rng(0).random(len(ROIS), np.float32)

CALLS = {
    "roi_align": lambda maps, rois, scores: regionops.roi_align(maps, rois, 2, 0.3),
    "multiscale_roi_align": lambda maps, rois, scores: regionops.multiscale_roi_align(
        [maps, maps[:, :, ::2, ::2]], rois, 2, (0.25, 0.125), canonical_scale=40
    ),
    "prroi_pool": lambda maps, rois, scores: regionops.prroi_pool(maps, rois, 2, 0.3),
    "roi_pool": lambda maps, rois, scores: regionops.roi_pool(maps, rois, 2, 0.3),
    "ps_roi_pool": lambda maps, rois, scores: regionops.ps_roi_pool(maps, rois, (3, 2), 0.3),
    "ps_roi_align": lambda maps, rois, scores: regionops.ps_roi_align(maps, rois, (3, 2), 0.3),
    "deform_ps_roi_pool": lambda maps, rois, scores: regionops.deform_ps_roi_pool(maps, rois, None, 2, 0.3),
    "nms": lambda maps, rois, scores: regionops.nms(rois[:, 1:], scores, 0.1),
    "batched_nms": lambda maps, rois, scores: regionops.batched_nms(rois[:, 1:], scores, rois[:, 0], 0.1),
    "padded_nms": lambda maps, rois, scores: regionops.padded_nms(rois[None, :, 1:], scores[None], 0.1, 30).indices,
    "soft_nms": lambda maps, rois, scores: regionops.soft_nms(rois[:, 1:], scores).indices,
    "to_rois": lambda maps, rois, scores: regionops.to_rois(rois[None, :, 1:]),
}


@pytest.mark.parametrize("name", CALLS)
@only(name=["roi_align", "to_rois"])
def test_boxes_that_a_mask_chooses(tf, name):
    choices = SCORES > 0.4, SCORES > 1, SCORES >= 0
    results = [CALLS[name](MAPS, ROIS[chosen], SCORES[chosen]) for chosen in choices]

    @tf.function(jit_compile=True, autograph=False)
    def compiled(maps, rois, scores, chosen):
        return CALLS[name](maps, tf.boolean_mask(rois, chosen), tf.boolean_mask(scores, chosen))

    for chosen, expected in zip(choices, results, strict=True):
        found = compiled(MAPS, ROIS, SCORES, chosen).numpy()
        if expected.dtype.kind == "i":
            np.testing.assert_array_equal(found, expected, strict=True)
        else:
            assert_close([found], [expected])
