"""A size that is unknown while TensorFlow traces is checked when the graph runs, even where no kernel sees it."""

import re
from typing import NamedTuple

import numpy as np
import pytest

import regionops
from regionops.compat import mxnet

pytestmark = pytest.mark.tensorflow


class Call(NamedTuple):
    name: str
    function: object
    shapes: list
    """Of good arrays. Their sizes are unknown while tracing, but for those that `known` gives."""
    mistakes: list
    """The shapes to change, by the array's place, and the error."""
    known: dict | None = None


def whole(array):
    import tensorflow as tf

    return tf.cast(array, tf.int32)


def padded_boxes_in_keras(maps, boxes):
    import regionops.keras

    return regionops.keras.RoIPool(1, data_format="channels_first").call(maps, boxes)


def gradient_of_roi_pool(maps, boxes, argmax, gradient):
    from regionops.compat.roi_pooling_layer.roi_pooling_op import roi_pool_grad

    return roi_pool_grad(maps, boxes, whole(argmax), gradient, 1, 1, 1.0)


MAPS, BOXES = (2, 8, 5, 6), (3, 5)
CALLS = [
    Call(
        "prroi_pool",
        lambda maps, boxes: regionops.prroi_pool(maps, boxes, 2),
        [MAPS, BOXES],
        [
            ({1: (3, 6)}, "boxes must have shape (K, 5)"),
            ({0: (2, 8, 0, 0)}, "input must have at least one cell"),
            ({0: (1, 1, 1, 2**20 + 1)}, "input may have at most"),
        ],
    ),
    Call(
        "roi_pool",
        lambda maps, boxes: regionops.roi_pool(maps, [boxes, boxes], 2),
        [MAPS, (3, 4)],
        [
            ({0: (3, 8, 5, 6)}, "input must have an image for each of the 2 arrays"),
            ({1: (3, 5)}, "boxes must have shape (K, 5)"),
        ],
    ),
    Call(
        "multiscale_roi_align",
        lambda fine, coarse, boxes: regionops.multiscale_roi_align([fine, coarse], boxes, 2, (1, 0.5)),
        [MAPS, (2, 8, 2, 3), BOXES],
        [
            ({1: (1, 8, 2, 3)}, "inputs[1] must have the images and channels of inputs[0]"),
            ({1: (2, 8, 0, 3)}, "inputs[1] must have at least one cell"),
        ],
    ),
    Call(
        "deform_ps_roi_pool",
        lambda maps, boxes, offset: regionops.deform_ps_roi_pool(maps, boxes, offset, 2, group_size=2),
        [MAPS, BOXES, (3, 4, 2, 2)],
        [
            ({0: (2, 9, 5, 6)}, "input must have a multiple of 4 channels"),
            ({2: (1, 4, 2, 2)}, "offset must have a row for each box"),
            ({2: (3, 3, 2, 2)}, "offset must have two channels for each class"),
            ({2: (3, 6, 2, 2)}, "offset must have classes that share the output channels evenly"),
            ({2: (3, 4, 1, 2)}, "offset must have the grid of part_size (2, 2)"),
        ],
    ),
    Call(
        "deform_conv2d",
        lambda maps, offset, weight, bias, mask: regionops.deform_conv2d(maps, offset, weight, bias, mask=mask),
        [MAPS, (2, 4, 5, 5), (3, 8, 1, 2), (3,), (2, 2, 5, 5)],
        [
            ({1: (2, 4, 1, 25)}, "offset must have the images, rows and columns of the result"),
            ({4: (1, 2, 10, 5)}, "mask must have the shape of offset"),
            ({3: (1,)}, "bias must have shape (3,)"),
            ({0: (2, 8, 5, 1), 1: (2, 4, 5, 0), 4: (2, 2, 5, 0)}, "input must have at least one cell"),
        ],
        {0: (None, 8, None, None), 1: (None, 4, None, None), 2: (3, 8, 1, 2)},
    ),
    Call(
        "soft_nms",
        lambda boxes, scores: regionops.soft_nms(boxes, scores),
        [(3, 4), (3,)],
        [({0: (3, 5)}, "boxes must have 4 columns"), ({1: (0,)}, "scores must have an entry for each box")],
    ),
    Call(
        "padded_nms",
        lambda boxes, scores, idxs, counts: regionops.padded_nms(
            boxes, scores, 0.5, 2, idxs=idxs, counts=whole(counts)
        ),
        [(2, 3, 4), (2, 3), (2, 3), (2,)],
        [
            ({1: (2, 2)}, "scores must have an entry for each box"),
            ({2: (2, 4)}, "idxs must have an entry for each box"),
            ({3: (1,)}, "counts must have an entry for each image"),
        ],
    ),
    Call(
        "proposal",
        lambda *arrays: regionops.proposal(*arrays, post_nms_top_n=2),
        [(2, 1, 2, 3), (2, 4, 2, 3), (2, 3, 1, 4), (2, 2)],
        [
            ({1: (2, 4, 3, 2)}, "deltas must have four channels for each of scores"),
            ({2: (3, 2, 1, 4)}, "anchors must have shape (H, W, A, 4)"),
            ({3: (1, 2)}, "image_sizes must have shape (N, 2)"),
        ],
    ),
    Call(
        "to_rois",
        lambda boxes, counts: regionops.to_rois(boxes, whole(counts)),
        [(2, 3, 4), (2,)],
        [({1: (1,)}, "counts must have an entry for each image"), ({0: (2, 3, 5)}, "boxes must have shape (N, n, 4)")],
    ),
    Call(
        "Proposal",
        lambda *arrays: mxnet.Proposal(*arrays, scales=(1,), ratios=(1,), rpn_post_nms_top_n=2),
        [(1, 2, 2, 3), (1, 4, 2, 3), (1, 3)],
        [
            ({0: (2, 2, 2, 3), 1: (2, 4, 2, 3), 2: (2, 3)}, "cls_prob must hold one image"),
            ({1: (1, 4, 3, 2)}, "bbox_pred must have shape (N, 4, H, W)"),
            ({2: (1, 4)}, "im_info must have shape (N, 3)"),
        ],
    ),
    Call(
        "PSROIPooling",
        lambda maps, boxes: mxnet.PSROIPooling(maps, boxes, 1.0, 2, 2),
        [MAPS, BOXES],
        [({0: (2, 4, 5, 6)}, "data must have output_dim * group_size**2 channels")],
    ),
    Call(
        "roi_pool_grad",
        gradient_of_roi_pool,
        [MAPS, BOXES, (3, 1, 1, 6), (3, 1, 1, 6)],
        [({1: (1, 5)}, "argmax must have the shape of top_data"), ({3: (3, 1, 1, 2)}, "grad must have the shape")],
    ),
    Call("RoIPool", padded_boxes_in_keras, [MAPS, (2, 3, 4)], [({1: (1, 3, 4)}, "boxes must have a row for each")]),
]


def zeros(call, changes):
    return [np.zeros(changes.get(place, shape), np.float32) for place, shape in enumerate(call.shapes)]


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.name)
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
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"soft_nms: scores must have an entry .*, got\W+2"):
        tf.saved_model.load(tmp_path).pick(tf.zeros((3, 4)), tf.zeros(2))


def test_xla_accepts_sizes_that_depend_on_the_data():
    import tensorflow as tf

    def pick(boxes, scores):
        count = tf.reduce_sum(tf.cast(scores > 0, tf.int32))
        return regionops.soft_nms(boxes[:count], scores[:count])

    boxes, scores = np.float32([[0, 0, 10, 10], [0, 0, 10, 5], [20, 20, 30, 30]]), np.float32([1, 0.5, 0])
    indices, decayed = tf.function(pick, jit_compile=True)(boxes, scores)
    assert indices.numpy().tolist() == [0, 1] and decayed.numpy().tolist() == [1, 0.25]
