"""A size that is unknown while TensorFlow traces is checked when the graph runs, even where no kernel sees it."""

import re

import numpy as np
import pytest

import regionops
from tests.support.case import WrongSizes, as_integers, collect
from tests.support.marks import only

pytestmark = pytest.mark.tensorflow


def padded_boxes_in_keras(maps, boxes):
    import regionops.keras

    return regionops.keras.RoIPool(1, data_format="channels_first").call(maps, boxes)


def gradient_of_roi_pool(maps, boxes, argmax, gradient):
    from regionops.compat.roi_pooling_layer.roi_pooling_op import roi_pool_grad

    return roi_pool_grad(maps, boxes, as_integers(argmax), gradient, 1, 1, 1.0)


CALLS = [
    *collect("WRONG_SIZES"),
    WrongSizes(
        "roi_pool_grad",
        gradient_of_roi_pool,
        [(2, 8, 5, 6), (3, 5), (3, 1, 1, 6), (3, 1, 1, 6)],
        [({1: (1, 5)}, "argmax must have shape"), ({3: (3, 1, 1, 2)}, "grad must have shape")],
    ),
    pytest.param(
        WrongSizes(
            "RoIPool",
            padded_boxes_in_keras,
            [(2, 8, 5, 6), (2, 3, 4)],
            [({1: (1, 3, 4)}, "boxes must have shape (None, n, 4)")],
        ),
        marks=pytest.mark.keras,
    ),
]


def zeros(call, changes):
    return [np.zeros(changes.get(place, shape), np.float32) for place, shape in enumerate(call.shapes)]


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.name)
@only(call=["roi_pool", "deform_conv2d", "soft_nms"])
def test_a_wrong_size_raises_in_a_graph_and_under_xla(monkeypatch, call):
    import tensorflow as tf

    monkeypatch.setenv("REGIONOPS_BACKEND", "portable")
    shapes = [(call.known or {}).get(place, [None] * len(shape)) for place, shape in enumerate(call.shapes)]
    signature = [*map(tf.TensorSpec, shapes)]
    graph = tf.function(call.function, signature).get_concrete_function()
    compiled = tf.function(lambda *arrays: graph(*arrays), signature, jit_compile=True)
    graph(*zeros(call, {}))
    for changes, rule in call.mistakes:
        message = f"{call.name}: {rule}"
        with pytest.raises(tf.errors.InvalidArgumentError, match=re.escape(message)):
            graph(*zeros(call, changes))
        with pytest.raises(tf.errors.InvalidArgumentError, match=re.sub(r"\W+", "_", message)):
            compiled(*zeros(call, changes))


def test_a_saved_model_keeps_its_checks(tmp_path):
    import tensorflow as tf

    module = tf.Module()
    module.pick = tf.function(regionops.soft_nms, [tf.TensorSpec([None, 4]), tf.TensorSpec([None])])
    tf.saved_model.save(module, tmp_path)
    with pytest.raises(
        tf.errors.InvalidArgumentError, match=r"soft_nms: scores must have shape .*, here\W+3\W+but got\W+2"
    ):
        tf.saved_model.load(tmp_path).pick(tf.zeros((3, 4)), tf.zeros(2))


def test_xla_accepts_sizes_that_depend_on_the_data():
    import tensorflow as tf

    def pick(boxes, scores):
        count = tf.reduce_sum(tf.cast(scores > 0, tf.int32))
        return regionops.soft_nms(boxes[:count], scores[:count])

    boxes, scores = np.float32([[0, 0, 10, 10], [0, 0, 10, 5], [20, 20, 30, 30]]), np.float32([1, 0.5, 0])
    indices, decayed = tf.function(pick, jit_compile=True)(boxes, scores)
    assert indices.numpy().tolist() == [0, 1] and decayed.numpy().tolist() == [1, 0.25]
