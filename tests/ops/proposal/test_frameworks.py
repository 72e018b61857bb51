"""What is particular to each framework in proposals."""

import numpy as np
import pytest

import regionops
import regionops.torch
from regionops.compat.mxnet import MultiProposal
from tests.ops.proposal.cases import rpn_outputs


def maps(seed, side=(6, 7)):
    (scores,), (deltas,), _, _ = rpn_outputs(seed, 2, [side])
    return scores, deltas


def detect(scores, deltas, side=None):
    """Every operator, each on the results of the last."""
    side = scores.shape[2:] if side is None else side
    sizes = [(8 * side[0], 8 * side[1])] * 2
    anchors = regionops.anchor_grid(side, 8, 32, like=scores)
    found = regionops.proposal([scores] * 2, [deltas] * 2, [anchors, anchors + 3], sizes, post_nms_top_n=40)
    padded = regionops.padded_nms(found.boxes, found.scores, 0.4, 9, counts=found.counts)
    kept = regionops.nms(found.boxes[0], found.scores[0], 0.3)
    decayed = regionops.soft_nms(found.boxes[1], found.scores[1]).scores
    as_mxnet = MultiProposal(deltas[:, :6], deltas, 40 + scores[:, :, 0, 0], 99, 9, scales=[2], feature_stride=8)
    return regionops.to_rois(found.boxes, found.counts), *padded, kept, decayed, as_mxnet


def assert_as_numpy(results, scores, deltas):
    for result, expected in zip(results, detect(scores, deltas), strict=True):
        np.testing.assert_allclose(np.asarray(result), expected, rtol=1e-5, atol=1e-4)


@pytest.mark.tensorflow
def test_tensorflow_with_unknown_sizes_and_saved(tmp_path):
    import tensorflow as tf

    module = tf.Module()
    signature = tf.TensorSpec((2, 3, None, None)), tf.TensorSpec((2, 12, None, None))

    def function(scores, deltas):
        return detect(scores, deltas, tf.shape(scores)[2:])

    module.detect = tf.function(function, signature)
    tf.saved_model.save(module, tmp_path)
    assert_as_numpy(tf.saved_model.load(tmp_path).detect(*maps(1, (5, 9))), *maps(1, (5, 9)))


@pytest.mark.tensorflow
def test_tensorflow_keeps_the_digits_of_float64_constants():
    import tensorflow as tf

    anchors = regionops.anchor_grid(3, 8.1, 32, like=tf.zeros((), tf.float64))
    assert np.array_equal(anchors, regionops.anchor_grid(3, 8.1, 32, like=np.zeros(())))
