"""Shapes that a TensorFlow graph does not know."""

import numpy as np
import pytest

import regionops
from tests.ops.nms.cases import clustered

pytestmark = pytest.mark.tensorflow


@pytest.mark.parametrize("batches", [(1, 2), (2, 1), (2, 2)])
def test_an_unknown_batch_size_broadcasts(batches):
    import tensorflow as tf

    boxes = [clustered(0, 3 * batch)[0].reshape(batch, 3, 4) for batch in batches]
    traced = tf.function(lambda one, other: regionops.box_iou(one, other), [tf.TensorSpec([None, None, 4])] * 2)
    np.testing.assert_array_equal(traced(*boxes), regionops.box_iou(*boxes))


def test_an_unknown_rank_is_refused():
    import tensorflow as tf

    with pytest.raises(ValueError, match="box_iou: boxes2 must have a known rank"):
        tf.function(regionops.box_iou).get_concrete_function(tf.TensorSpec([3, 4]), tf.TensorSpec(None))
    with pytest.raises(ValueError, match="to_rois: boxes must have a known rank"):
        tf.function(regionops.to_rois).get_concrete_function(tf.TensorSpec(None))
