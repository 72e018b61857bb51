"""Conversion to TFLite's built-in operations, which are all that its converter allows by default."""

import numpy as np
import pytest

import regionops
from regionops.compat import mxnet
from tests.frameworks.keras_inputs import any_size, host
from tests.ops.common.pooling import maps_and_boxes
from tests.ops.nms.cases import spoilt
from tests.support.case import Inputs
from tests.support.every_operator import CASES
from tests.support.marks import only
from tests.support.tolerances import assert_close

pytestmark = [pytest.mark.tensorflow, pytest.mark.filterwarnings("ignore:.*tf.lite.Interpreter is deprecated")]

OTHER_SIZES = {"images": 3, "count": 50, "height": 9, "width": 5}


def check_conversion(tf, function, *examples, saved_in=None, jit_compile=False):
    """Convert a function of named arrays, and compare it with the kernels on each example."""
    specs = {name: common_spec(tf, name, [each[name] for each in examples]) for name in examples[0]}
    traced = tf.function(lambda **arrays: tuple(function(**arrays)), autograph=False, jit_compile=jit_compile)
    concrete = traced.get_concrete_function(**specs)
    if saved_in is None:
        converter = tf.lite.TFLiteConverter.from_concrete_functions([concrete], tf.Module())
    else:
        tf.saved_model.save(tf.Module(), saved_in, signatures=concrete)
        converter = tf.lite.TFLiteConverter.from_saved_model(str(saved_in))
    runner = tf.lite.Interpreter(model_content=converter.convert()).get_signature_runner()
    for arrays in examples:
        assert_same(runner(**arrays), function(**arrays))


def common_spec(tf, name, arrays):
    """A size is unknown unless all the arrays agree on it."""
    sizes = zip(*(array.shape for array in arrays), strict=True)
    return tf.TensorSpec([each[0] if len(set(each)) == 1 else None for each in sizes], arrays[0].dtype, name)


def assert_same(outputs, expected):
    """`outputs` is a signature's, whose names count them."""
    for name, wanted in zip(sorted(outputs), expected, strict=True):
        if wanted.dtype.kind == "i":
            np.testing.assert_array_equal(outputs[name], wanted, strict=True)
        else:
            assert_close([outputs[name]], [wanted])


@pytest.mark.parametrize("source", ["function", "SavedModel"])
@pytest.mark.parametrize("sizes", ["known", "unknown"])
@pytest.mark.parametrize("name", [*regionops.__all__, "MultiProposal"])
@only(sizes=["unknown"], source=["function"])
@only(name=["deform_conv2d"], sizes=["known"], source=["SavedModel"])
def test_every_operator(tf, tmp_path, name, sizes, source):
    case, layout = CASES[name], "NHWC" if source == "function" else "NCHW"
    other = Inputs(1, **OTHER_SIZES) if sizes == "unknown" else Inputs(1)
    examples = [case.arrays(make, layout) for make in (Inputs(0), other)]
    saved_in = tmp_path if source == "SavedModel" else None
    check_conversion(tf, lambda **arrays: case(arrays, layout), *examples, saved_in=saved_in)


@pytest.mark.parametrize("jit_compile", [False, True], ids=["graph", "xla"])
@only(jit_compile=[True])
def test_a_function_that_was_traced_beside_a_gpu(tf, monkeypatch, jit_compile):
    from regionops.frameworks.tensorflow import gpu

    monkeypatch.setattr(gpu, "are_visible", lambda: True)
    monkeypatch.setattr(gpu, "unavailable_reason", lambda: None)
    maps, boxes = maps_and_boxes(0)

    def pool(maps, boxes):
        return regionops.roi_pool(maps, boxes, 2, 0.3, return_indices=True)

    check_conversion(tf, pool, {"maps": maps, "boxes": boxes}, jit_compile=jit_compile)


@pytest.mark.parametrize("name", ["roi_pool", "roi_align", "prroi_pool", "ps_roi_pool", "ps_roi_align"])
@only(name=["ps_roi_pool"])
def test_a_single_row_of_bins_and_awkward_boxes(tf, name):
    """The first bin's index is then a constant that holds only zeros."""
    (maps, boxes), (other_maps, other_boxes) = maps_and_boxes(0), maps_and_boxes(1, 3, (20, 13), 100)
    examples = [(maps, boxes), (maps, boxes[:1]), (other_maps, other_boxes), (other_maps, other_boxes.round())]
    check_conversion(
        tf,
        lambda maps, boxes: [getattr(regionops, name)(maps, boxes, (1, 3), 0.3)],
        *({"maps": maps, "boxes": boxes} for maps, boxes in examples),
    )


@pytest.mark.slow
def test_options_that_are_zero(tf):
    def function(maps, rois, shifts, cls_prob, bbox_pred, im_info):
        pooled = regionops.deform_ps_roi_pool(maps, rois, shifts, 1, 0.5, part_size=(2, 3), trans_std=0)
        return pooled, mxnet.MultiProposal(cls_prob, bbox_pred, im_info, 30, 9, 0.7, 0, scales=[2], feature_stride=4)

    pooling, proposals = CASES["deform_ps_roi_pool"], CASES["MultiProposal"]
    makers = Inputs(0), Inputs(1, **OTHER_SIZES)
    check_conversion(tf, function, *(pooling.arrays(make) | proposals.arrays(make) for make in makers))


def test_two_convolutions_with_groups_and_constant_weights(tf):
    make = Inputs(0, images=1)
    dense, grouped = (make.normal(4, depth, 1, 1).astype("float32") for depth in (4, 2))

    def function(maps, offset):
        return [regionops.deform_conv2d(regionops.deform_conv2d(maps, offset[:, :2], dense), offset, grouped)]

    check_conversion(tf, function, {name: make.maps().astype("float32") for name in ("maps", "offset")})


def test_ties_and_values_that_are_not_finite_in_nms(tf):
    def function(boxes, scores):
        return regionops.nms(boxes, scores, 0.5), *regionops.soft_nms(boxes, scores)

    check_conversion(tf, function, dict(zip(("boxes", "scores"), spoilt(0, 400), strict=True)))


@pytest.mark.keras
@pytest.mark.parametrize("source", ["model", "export"])
@pytest.mark.parametrize("sizes", ["known", "unknown"])
@only(sizes=["unknown"], source=["model"])
def test_a_keras_detector(tf, tmp_path, sizes, source):
    import keras

    from regionops.keras import NonMaxSuppression, Proposal, RoIAlign, SelfDeformConv2D

    shapes = [(2, 12, 14, 3), (1, 9, 20, 3)][: 1 if sizes == "known" else 2]
    images = keras.Input(shapes[0][1:], 2) if sizes == "known" else any_size(keras, 3)
    maps = SelfDeformConv2D(5, 3, 2, "same")(images)
    found = Proposal(2, 6, 1, post_nms_top_n=12)(maps[..., :1], maps[..., 1:])
    pooled = RoIAlign(2, 0.5, 2, aligned=True)(maps, found.boxes, counts=found.counts)
    logits = keras.layers.Dense(2)(keras.ops.mean(pooled, (2, 3)))
    scores, classes = (best[..., 0] for best in keras.ops.top_k(logits, 1))
    model = keras.Model(images, list(NonMaxSuppression(0.3, 10)(found.boxes, scores, classes, counts=found.counts)))
    random = np.random.default_rng(0)
    model.set_weights([0.1 * random.normal(size=weight.shape) for weight in model.weights])

    if source == "model":
        converter = tf.lite.TFLiteConverter.from_keras_model(model)
    else:
        model.export(str(tmp_path))
        converter = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path), ["serving_default"])
    runner = tf.lite.Interpreter(model_content=converter.convert()).get_signature_runner()
    (name,) = runner.get_input_details()
    for shape in shapes:
        given = random.normal(size=shape).astype("float32")
        assert_same(runner(**{name: given}), map(host, model(given)))


@pytest.mark.keras
@pytest.mark.parametrize("numbers", [2, 4], ids=["points", "boxes"])
@pytest.mark.slow
def test_a_keras_attention_layer_on_images_of_any_size(tf, numbers):
    import keras

    from regionops.keras import MSDeformAttn

    sizes = {"maps": (None, None, 4), "query": (None, 4), "points": (None, 1, numbers)}
    maps, query, points = inputs = [keras.Input(shape, name=name) for name, shape in sizes.items()]
    shapes = keras.layers.Lambda(lambda maps: tf.shape(maps)[None, 1:3], output_shape=lambda _: (1, 2))(maps)
    value = keras.layers.Reshape((-1, 4))(maps)
    model = keras.Model(inputs, MSDeformAttn(1, 2, 3)(query, points, value, shapes, value[..., 0] > 0.8))
    random = np.random.default_rng(0)
    model.set_weights([0.3 * random.normal(size=weight.shape) for weight in model.weights])

    converted = tf.lite.TFLiteConverter.from_keras_model(model).convert()
    runner = tf.lite.Interpreter(model_content=converted).get_signature_runner()
    for images, queries, height, width in (2, 5, 6, 7), (3, 4, 9, 5):
        shapes = (images, height, width, 4), (images, queries, 4), (images, queries, 1, numbers)
        given = [random.random(shape, np.float32) for shape in shapes]
        assert_same(runner(**dict(zip(sizes, given, strict=True))), [host(model(given))])
