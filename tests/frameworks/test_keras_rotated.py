"""The Keras layers for rotated boxes, on the backend that `KERAS_BACKEND` names."""

import numpy as np
import pytest

import regionops
from tests.frameworks.keras_inputs import host, normal
from tests.support.rotated_boxes import clusters
from tests.support.tolerances import assert_close

pytest_plugins = ["tests.frameworks.keras_fixtures"]
pytestmark = [pytest.mark.keras, pytest.mark.tensorflow]

ANGLE = {"degrees": True, "clockwise": False}


def test_rotated_nms_and_pooling_train_and_are_saved(keras, layers, tmp_path):
    random = np.random.default_rng(0)
    boxes = clusters(random, 80).reshape(2, 40, 5) * np.float32([1, 1, 1, 1, 57])
    arrays = [normal(2, 16, 16, 3), boxes, random.random((2, 40), np.float32)]
    inputs = [keras.Input(array.shape[1:]) for array in arrays]
    kept = layers.NonMaxSuppressionRotated(0.1, 6, **ANGLE)(*inputs[1:])
    convolution = keras.layers.Conv2D(4, 1)
    pooled = layers.RoIAlignRotated((3, 2), 1 / 64, 2, **ANGLE)(convolution(inputs[0]), kept.boxes, counts=kept.counts)
    assert kept.boxes.shape == (None, 6, 5) and pooled.shape == (None, 6, 3, 2, 4)

    model = keras.Model(inputs, pooled)
    model.compile(keras.optimizers.SGD(0.1), "mse")
    losses = model.fit(arrays, np.ones((2, 6, 3, 2, 4), "float32"), epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0]

    indices, counts = regionops.padded_nms_rotated(*arrays[1:], 0.1, 6, **ANGLE)
    rois = regionops.to_rois(np.take_along_axis(boxes, indices[..., None], 1), counts, rotated=True)
    expected = regionops.roi_align_rotated(
        host(convolution(arrays[0])), rois, (3, 2), 1 / 64, 2, layout="NHWC", **ANGLE
    )
    assert expected.any() and counts.max() < 6
    model.save(tmp_path / "rotated.keras")
    assert_close([host(keras.saving.load_model(tmp_path / "rotated.keras")(arrays))], [expected.reshape(2, 6, 3, 2, 4)])


@pytest.mark.parametrize("symbolic", [True, False])
def test_upright_boxes_are_refused(keras, layers, symbolic):
    make, form = keras.KerasTensor if symbolic else keras.ops.zeros, r"n, 5\), with rows of \(cx, cy, w, h, angle\)"
    with pytest.raises(ValueError, match=rf"RoIAlignRotated: boxes must have shape \(2, {form}, or \(K, 6\)"):
        layers.RoIAlignRotated(2)(make((2, 4, 4, 3)), make((2, 3, 4)))
    with pytest.raises(ValueError, match=rf"NonMaxSuppressionRotated: boxes must have shape \(N, {form}"):
        layers.NonMaxSuppressionRotated(0.5, 2)(make((2, 3, 4)), make((2, 3)))
