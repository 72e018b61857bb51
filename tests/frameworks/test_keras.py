"""The Keras layers, on the backend that `KERAS_BACKEND` names. `test_keras_backends.py` runs this on the others."""

import io
import json
import zipfile

import numpy as np
import pytest

import regionops
from tests.frameworks.keras_inputs import BACKEND, BOXES, MAPS, any_size, host, normal
from tests.support.paths import DATA
from tests.support.tolerances import assert_close
from tests.support.versions import since

pytest_plugins = ["tests.frameworks.keras_fixtures"]
pytestmark = [pytest.mark.keras, pytest.mark.tensorflow]

COUNTS = np.int32([3, 2])
ROIS = regionops.to_rois(BOXES, COUNTS)

POOLINGS = {
    "RoIAlign": (regionops.roi_align, {"sampling_ratio": 2, "aligned": True, "box_grad": True}),
    "RoIPool": (regionops.roi_pool, {}),
    "PrRoIPool": (regionops.prroi_pool, {}),
    "PSRoIPool": (regionops.ps_roi_pool, {}),
    "PSRoIAlign": (regionops.ps_roi_align, {"sampling_ratio": 2}),
    "DeformPSRoIPool": (
        regionops.deform_ps_roi_pool,
        {"group_size": (1, 2), "part_size": (2, 1), "sample_per_part": 2, "trans_std": 0.3},
    ),
}

each_format = pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])


@pytest.fixture
def precise(keras):
    from regionops.compat.prroi_pool import PreciseRoIPooling

    return PreciseRoIPooling


def arranged(maps, data_format):
    return maps if data_format == "channels_last" else np.moveaxis(maps, -1, -3).copy()


@each_format
@pytest.mark.parametrize("name", POOLINGS)
def test_pooling_takes_rows_and_padded_boxes(keras, layers, name, data_format):
    function, options = POOLINGS[name]
    offsets = [normal(6, 2, 1, 4)] if name == "DeformPSRoIPool" else []
    expected = arranged(function(MAPS, ROIS, *offsets, (1, 2), 0.5, **options, layout="NHWC"), data_format)
    maps, offsets = arranged(MAPS, data_format), [arranged(offset, data_format) for offset in offsets]
    keras.config.set_image_data_format(data_format)
    layer = getattr(layers, name)((1, 2), 0.5, **options)
    layer = type(layer).from_config(layer.get_config())

    assert_close([host(layer(maps, ROIS, *offsets))], [expected])
    by_image = [offset.reshape(2, 3, *offset.shape[1:]) for offset in offsets]
    assert_close([host(layer(maps, BOXES, *by_image, counts=COUNTS))], [expected.reshape(2, 3, *expected.shape[1:])])
    maps, each = any_size(keras, 8, data_format), expected.shape[1:]
    assert layer(maps, keras.Input((5,))).shape == (None, *each)
    assert layer(maps, keras.Input((None, 4))).shape == (None, None, *each)


@each_format
def test_pyramid_pooling_is_the_function_and_is_saved(keras, layers, data_format, tmp_path):
    pyramid, settings = [MAPS, normal(2, 3, 4, 8)], {"aligned": True, "canonical_scale": 4, "canonical_level": 2}
    expected = regionops.multiscale_roi_align(pyramid, ROIS, (1, 2), (0.5, 0.25), **settings, layout="NHWC")
    expected, pyramid = arranged(expected, data_format), [arranged(maps, data_format) for maps in pyramid]
    layer = layers.MultiScaleRoIAlign((1, 2), (0.5, 0.25), **settings, data_format=data_format)
    assert_close([host(layer(pyramid, ROIS))], [expected])

    maps = [any_size(keras, 8, data_format) for _ in pyramid]
    boxes, counts = keras.Input((None, 4)), keras.Input((), dtype="int32")
    keras.Model([*maps, boxes, counts], layer(maps, boxes, counts=counts)).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert_close([host(model([*pyramid, BOXES, COUNTS]))], [expected.reshape(2, 3, *expected.shape[1:])])
    with pytest.raises(TypeError, match="inputs must be a list with a tensor for each level"):
        layer(maps[0], boxes)


@each_format
def test_deformable_convolution_is_the_function(keras, layers, data_format, recwarn):
    offset, mask = normal(2, 3, 7, 2 * 2 * 9), normal(2, 3, 7, 2 * 9)
    layer = layers.DeformConv2D(4, 3, (2, 1), "same", data_format, (1, 2), 2, "relu", bias_initializer="ones")
    arrays = [arranged(array, data_format) for array in (MAPS, offset, mask)]
    result = layer(*arrays[:2], mask=arrays[2])
    kernel, bias = layer.get_weights()
    assert kernel.shape == (3, 3, 4, 4)
    padded, weight = np.pad(MAPS, [(0, 0), (0, 1), (2, 2), (0, 0)]), kernel.transpose(3, 2, 0, 1)
    expected = regionops.deform_conv2d(padded, offset, weight, bias, (2, 1), 0, (1, 2), mask, layout="NHWC")
    assert_close([host(result)], [arranged(expected.clip(0), data_format)])
    assert layer(*(keras.Input(array.shape[1:]) for array in arrays)).shape == (None, *result.shape[1:])
    assert not [warning for warning in recwarn if "mask" in str(warning.message)]


@pytest.mark.parametrize(
    "settings",
    [
        {"kernel_size": 3, "padding": "same", "groups": 2, "activation": "tanh"},
        pytest.param(
            {"kernel_size": 3, "padding": "same", "strides": 2, "data_format": "channels_first"},
            marks=since("keras", "3.16", "Conv2D with channels first on a CPU") if BACKEND == "tensorflow" else (),
        ),
        {"kernel_size": (2, 1), "padding": "same", "strides": (1, 4), "use_bias": False},
        {"kernel_size": (2, 3), "dilation_rate": 2},
    ],
    ids=["same", "strided", "even", "dilated"],
)
def test_a_new_self_deforming_layer_replaces_a_plain_one(keras, layers, settings):
    plain = keras.layers.Conv2D(4, bias_initializer="random_normal", **settings)
    maps = arranged(MAPS, plain.data_format)
    expected = host(plain(maps))
    layer = layers.SelfDeformConv2D.from_conv(plain, offset_groups=2)
    assert layer.name == plain.name
    assert layer.compute_output_shape(maps.shape) == expected.shape
    assert_close([host(layer(maps))], [expected])


@pytest.mark.parametrize("modulated", [True, False])
def test_offsets_come_first_and_the_mask_is_twice_a_sigmoid(keras, layers, modulated):
    layer = layers.SelfDeformConv2D(4, 3, padding="same", modulated=modulated)
    layer.build(MAPS.shape)
    weights = [0.2 * normal(*weight.shape) for weight in layer.weights]
    layer.set_weights(weights)
    predicted = host(keras.ops.conv(MAPS, weights[2], padding="same")) + weights[3]
    mask = 2 / (1 + np.exp(-predicted[..., 18:])) if modulated else None
    arrays = MAPS, predicted[..., :18], weights[0].transpose(3, 2, 0, 1), weights[1]
    assert_close([host(layer(MAPS))], [regionops.deform_conv2d(*arrays, padding=1, mask=mask, layout="NHWC")])


@each_format
@pytest.mark.parametrize("levels", [1, 2])
def test_proposals_are_the_functions(keras, layers, levels, data_format):
    strides, sizes, sides = [4, 8][:levels], [(6, 10), 16][:levels], [(6, 7), (3, 4)][:levels]
    anchors = [regionops.anchor_grid(*level, (0.5, 2)) for level in zip(sides, strides, sizes, strict=True)]
    scores = [normal(2, *level.shape[:3]) for level in anchors]
    deltas = [0.3 * normal(*level.shape[:3], 4 * level.shape[3]) for level in scores]
    options = {"pre_nms_top_n": 20, "post_nms_top_n": 9, "iou_threshold": 0.4, "min_size": 2, "score_threshold": 1.2}
    options |= {"max_log_scale": 0.2, "pixel_offset": 1}
    given = [[arranged(level, data_format) for level in each] for each in (scores, deltas)]
    if levels == 1:
        strides, sizes, given = strides[0], sizes[0], [each[0] for each in given]
    layer = layers.Proposal(strides, sizes, (0.5, 2), **options, data_format=data_format)
    layer = layers.Proposal.from_config(layer.get_config())

    for image_sizes in np.float32([[20, 25], [17, 28]]), (21, 22), None:
        expected = regionops.proposal(
            scores, deltas, anchors, (24, 28) if image_sizes is None else image_sizes, **options, layout="NHWC"
        )
        found = layer(*given, image_sizes=image_sizes)
        for got, wanted in zip(found, expected, strict=True):
            np.testing.assert_array_equal(host(got), wanted)
    symbolic = layer(*keras.tree.map_structure(lambda level: keras.Input(level.shape[1:]), given), keras.Input((2,)))
    assert [(each.shape[1:], each.dtype) for each in symbolic] == [
        (host(each).shape[1:], host(each).dtype.name) for each in found
    ]


@pytest.mark.parametrize("optional", [(), ("classes",), ("classes", "counts")])
def test_suppression_gathers_what_the_function_keeps(keras, layers, optional):
    boxes, scores = np.float32([0, 0, 9, 9]) + normal(2, 30, 4), normal(2, 30)
    given = {"classes": np.int64(normal(30, 2).T > 0) + 3, "counts": np.int32([30, 4])}
    given, options = {name: given[name] for name in optional}, {"score_threshold": -0.5, "pixel_offset": 1}
    indices, counts = regionops.padded_nms(
        boxes, scores, 0.6, 12, idxs=given.get("classes"), counts=given.get("counts"), **options
    )
    layer = layers.NonMaxSuppression.from_config(layers.NonMaxSuppression(0.6, 12, **options).get_config())
    found = layer(boxes, scores, **given)

    is_real, rows = indices >= 0, (np.arange(2)[:, None], indices)
    assert is_real.any() and not is_real.all()
    expected = {
        "boxes": boxes[rows] * is_real[..., None],
        "scores": scores[rows] * is_real,
        "classes": np.int32(np.where(is_real, given["classes"][rows] if optional else 0, -1)),
        "indices": np.int32(indices),
        "counts": np.int32(counts),
    }
    assert found._fields == tuple(expected)
    inputs = {name: keras.Input(array.shape[1:], dtype=array.dtype.name) for name, array in given.items()}
    symbolic = layer(keras.Input((None, 4)), keras.Input((None,)), **inputs)
    for got, described, wanted in zip(found, symbolic, expected.values(), strict=True):
        np.testing.assert_array_equal(host(got), wanted, strict=True)
        assert (described.shape[1:], described.dtype) == (wanted.shape[1:], wanted.dtype.name)


def test_suppression_of_no_boxes_gives_padding(layers):
    found = layers.NonMaxSuppression(0.5, 2)(BOXES[:1, :0], BOXES[:1, :0, 0])
    assert [host(each).tolist() for each in found] == [[[[0] * 4] * 2], [[0, 0]], [[-1, -1]], [[-1, -1]], [0]]


def test_kept_scores_pass_their_gradient_on(keras, layers):
    boxes, features = keras.Input((3, 4)), keras.Input((3, 3))
    scores = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")(features)[..., 0]
    model = keras.Model([boxes, features], layers.NonMaxSuppression(0.5, 4)(boxes, scores).scores)
    model.compile(keras.optimizers.SGD(1.0), "mae")
    given = np.float32([[[0, 0, 9, 9], [0, 0, 9, 8], [20, 20, 29, 29]]]), np.eye(3, dtype="float32")[None]
    model.train_on_batch(given, np.full((1, 4), -1, "float32"))
    assert model.get_weights()[0].ravel().tolist() == [0.75, 1, 0.75]


def detector(keras, layers):
    """Every kind of layer, on images of any size."""
    images, boxes, counts = any_size(keras, 8), keras.Input((None, 4)), keras.Input((), dtype="int32")
    maps = layers.SelfDeformConv2D(8, 3, 2, "same", kernel_regularizer="l2", name="self")(images)
    maps = layers.DeformConv2D(8, 1, bias_constraint="non_neg", name="given")(maps, keras.layers.Dense(2)(maps))
    coarse = maps[:, ::2, ::2]
    found = layers.Proposal([2, 4], [4, 8], 1, post_nms_top_n=3)(
        [maps[..., :1], coarse[..., :1]], [maps[..., 1:5], coarse[..., 1:5]]
    )
    proposed = layers.RoIAlign((1, 2), 0.5, 2)(maps, found.boxes, counts=found.counts)
    offset = keras.layers.Dense(2)(layers.PrRoIPool((1, 2), 0.5)(maps, boxes, counts=counts))
    given = layers.DeformPSRoIPool((1, 2), 0.5)(maps, boxes, offset, counts=counts)
    return keras.Model([images, boxes, counts], proposed + given)


def test_a_detector_fits_and_is_saved(keras, layers, tmp_path, monkeypatch):
    monkeypatch.setenv("REGIONOPS_BACKEND", "kernel")  # TensorFlow would take seconds to trace the portable path too
    model, inputs = detector(keras, layers), [MAPS, BOXES, COUNTS]
    before = model.get_weights()
    model.compile(keras.optimizers.SGD(0.02), "mse")
    losses = model.fit(inputs, -np.ones((2, 3, 1, 2, 8), "float32"), epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    unchanged = [new.path for new, old in zip(model.weights, before, strict=True) if np.array_equal(host(new), old)]
    assert unchanged == ["given/bias"], "its constraint holds it at zero"
    assert len(model.losses) == 1

    model.save(tmp_path / "detector.keras")
    loaded = keras.saving.load_model(tmp_path / "detector.keras")
    assert_close([loaded.predict(inputs, verbose=0)], [host(model(inputs))])


@pytest.mark.slow
def test_a_subclassed_model_is_built_without_values(keras, layers):
    class Head(keras.Model):
        def __init__(self):
            super().__init__()
            self.convolve, self.propose = layers.SelfDeformConv2D(5, 3, 2, "same"), layers.Proposal(2, 4, 1)
            self.pool = layers.RoIPool(2)

        def call(self, images):
            maps = self.convolve(images)
            found = self.propose(maps[..., :1], maps[..., 1:])
            return self.pool(maps, found.boxes, counts=found.counts)

    assert Head()(any_size(keras, 8)).shape == (None, 300, 2, 2, 5)


def test_same_padding_of_unknown_sizes_with_a_stride_beyond_the_kernel(keras, layers):
    class Head(keras.Model):
        def __init__(self):
            super().__init__()
            self.convolve = layers.SelfDeformConv2D(5, (3, 2), (4, 3), "same")

        def call(self, images):
            return self.convolve(images)

    assert Head()(any_size(keras, 8)).shape == (None, None, None, 5)


def test_mixed_precision_rounds_no_coordinate(keras, layers, monkeypatch):
    """What the operators are given shows this exactly, and needs no kernels for another type."""
    given = {}

    def watch(module, name, result):
        def operator(*arguments, **options):
            given[name] = arguments
            return result(*arguments)

        monkeypatch.setattr(module, name, operator)

    def types(name, *places):
        return [keras.backend.standardize_dtype(given[name][place].dtype) for place in places]

    watch(layers._pooling, "deform_ps_roi_pool", lambda maps, rois, offset, *_: offset)
    watch(layers._convolution, "deform_conv2d", lambda maps, *_: maps)
    keras.config.set_dtype_policy("mixed_bfloat16")
    half, full, fine = "bfloat16", "float32", np.float32(1 + 2**-12)

    inputs = any_size(keras, 8), keras.Input((3, 4)), keras.Input((3, 1, 1, 2))
    model = keras.Model(inputs, layers.DeformPSRoIPool(1)(*inputs))
    assert model.output.dtype == half
    assert (host(model((MAPS, BOXES, np.full((2, 3, 1, 1, 2), fine)))) == fine).all()
    assert types("deform_ps_roi_pool", 0) == [half]
    np.testing.assert_array_equal(host(given["deform_ps_roi_pool"][1]), regionops.to_rois(BOXES))

    layers.DeformConv2D(8, 1)(MAPS, MAPS[..., :2], MAPS[..., :1])
    assert types("deform_conv2d", 0, 1, 2, 3, 7) == [half, full, half, half, full]
    layer = layers.SelfDeformConv2D(8, 1)
    layer.build(MAPS.shape)
    layer.offset_bias.assign(np.full(3, fine))
    layer(MAPS)
    assert (host(given["deform_conv2d"][1]) == fine).all()

    found = layers.Proposal(4, 4096, 1)(MAPS[..., :1], np.zeros((2, 6, 7, 4), full), np.float32([[601, 803]] * 2))
    assert host(found.boxes)[0, 0].tolist() == [0, 0, 803, 601]

    inputs = keras.Input((2, 4)), keras.Input((2,))
    model = keras.Model(inputs, layers.NonMaxSuppression(0.5, 2)(*inputs)[:2])
    boxes, scores = np.float32([[[513, 0, 514, 1], [514, 0, 515, 1]]]), np.float32([[1, fine]])
    for got, wanted in zip(model((boxes, scores)), (boxes, scores), strict=True):
        np.testing.assert_array_equal(host(got), wanted[:, ::-1], strict=True)


@each_format
def test_the_precise_stand_in_gives_the_originals_results(keras, precise, data_format, tmp_path):
    record = np.load(DATA / "prroi_fractional.npz")
    features, expected = (arranged(np.moveaxis(record[name], 1, -1), data_format) for name in ("features", "output"))
    options = json.loads(str(record["params"]))
    layer = precise(**options) if data_format == "channels_first" else precise(**options, data_format=data_format)
    inputs = [keras.Input(features.shape[1:]), keras.Input((5,))]
    keras.Model(inputs, layer(inputs)).save(tmp_path / "precise.keras")
    model = keras.saving.load_model(tmp_path / "precise.keras")
    assert model.output.shape == (None, *expected.shape[1:])
    assert_close([host(model([features, record["rois"] + np.float32([0.5, 0, 0, 0, 0])]))], [expected])


def test_what_saved_files_hold_stays_the_same(keras, layers, precise, tmp_path):
    """Users' files must open in every later release. A new key needs a default, and nothing here may change."""
    import h5py

    convolution = (
        "filters kernel_size strides padding dilation_rate groups activation use_bias kernel_initializer "
        "bias_initializer kernel_regularizer bias_regularizer activity_regularizer kernel_constraint bias_constraint"
    )
    keys = {
        layers.RoIAlign(2): "output_size spatial_scale sampling_ratio aligned box_grad",
        layers.MultiScaleRoIAlign(2, [1, 0.5]): "output_size spatial_scales sampling_ratio aligned canonical_scale "
        "canonical_level",
        layers.RoIPool(2): "output_size spatial_scale",
        layers.PrRoIPool(2): "output_size spatial_scale",
        layers.PSRoIPool(2): "output_size spatial_scale",
        layers.PSRoIAlign(2): "output_size spatial_scale sampling_ratio",
        layers.DeformPSRoIPool(2): "output_size spatial_scale group_size part_size sample_per_part trans_std",
        layers.DeformConv2D(4, 1): convolution,
        layers.SelfDeformConv2D(4, 1): f"{convolution} offset_groups modulated",
        layers.Proposal(16, 32): "strides sizes aspect_ratios pre_nms_top_n post_nms_top_n iou_threshold min_size "
        "score_threshold max_log_scale pixel_offset",
        layers.NonMaxSuppression(0.5, 9): "iou_threshold max_output score_threshold pixel_offset",
        layers.RoIAlignRotated(2): "output_size spatial_scale sampling_ratio aligned degrees clockwise",
        layers.NonMaxSuppressionRotated(0.5, 9): "iou_threshold max_output score_threshold degrees clockwise",
        layers.MSDeformAttn(): "num_levels num_heads num_points",
        precise(2, 2, 1): "pooled_height pooled_width spatial_scale",
    }
    assert {type(layer).__name__ for layer in keys} == {*layers.__all__, "PreciseRoIPooling"}
    for layer, names in keys.items():
        saved = json.loads(json.dumps(keras.saving.serialize_keras_object(layer)))
        assert saved["registered_name"] == f"regionops>{type(layer).__name__}"
        assert saved["module"] == ("regionops.compat.prroi_pool" if type(layer) is precise else "regionops.keras")
        for_maps = [] if type(layer).__name__.startswith(("NonMaxSuppression", "MSDeformAttn")) else ["data_format"]
        assert set(saved["config"]) == {"name", "trainable", "dtype", *for_maps, *names.split()}
        assert keras.saving.deserialize_keras_object(saved).get_config() == layer.get_config()

    maps, first, second = any_size(keras, 8), layers.SelfDeformConv2D(2, 3), layers.DeformConv2D(4, 1)
    keras.Model(maps, second(*[first(maps)] * 2)).save(tmp_path / "weights.keras")
    assert [weight.name for weight in first.weights] == ["kernel", "bias", "offset_kernel", "offset_bias"]
    assert [weight.name for weight in second.weights] == ["kernel", "bias"]
    with zipfile.ZipFile(tmp_path / "weights.keras") as archive:
        stored = h5py.File(io.BytesIO(archive.read("model.weights.h5")))["layers"]
    assert {name: [array.shape for array in layer["vars"].values()] for name, layer in stored.items()} == {
        "input_layer": [],
        "self_deform_conv2d": [(3, 3, 8, 2), (2,), (3, 3, 8, 27), (27,)],
        "deform_conv2d": [(1, 1, 2, 4), (4,)],
    }


@pytest.mark.parametrize(
    ("name", "arguments", "options", "message"),
    [
        ("RoIPool", [0], {}, "RoIPool: output_size must be between 1 and"),
        ("RoIPool", [2], {"data_format": "NHWC"}, "RoIPool: data_format must be 'channels_last', .* got 'NHWC'"),
        ("DeformConv2D", [4, 3], {"padding": 1}, "DeformConv2D: padding must be 'valid' or 'same', got 1"),
        ("DeformConv2D", [4, 3], {"groups": 3}, "groups must divide the 4 filters, got 3"),
        ("DeformConv2D", [4, (3, 0)], {}, "kernel_size must be positive, got 0"),
        ("SelfDeformConv2D", [4, 3, 2], {"dilation_rate": 2}, "strides or dilation_rate must be 1"),
        ("Proposal", [[4, 8], [32, 64, 128]], {}, "sizes must have an entry for each of the 2 strides"),
        ("MSDeformAttn", [4, 0], {}, "MSDeformAttn: num_heads must be positive, got 0"),
        ("NonMaxSuppression", [0.5, -1], {}, "NonMaxSuppression: max_output must be between 0 and"),
        ("NonMaxSuppression", [0.5, 9], {"pixel_offset": 2}, "NonMaxSuppression: pixel_offset must be 0 or 1, got 2"),
    ],
)
def test_wrong_settings_are_named(layers, name, arguments, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(layers, name)(*arguments, **options)


@pytest.mark.parametrize("symbolic", [True, False])
@pytest.mark.parametrize(
    ("name", "arguments", "shapes", "message"),
    [
        ("RoIPool", [2], {"boxes": (3, 4)}, r"RoIPool: boxes must have shape \(2, n, 4\), or \(K, 5\).* got \(3, 4\)"),
        ("RoIPool", [2], {"boxes": (1, 3, 4)}, r"boxes must have shape \(2, n, 4\)"),
        ("RoIPool", [2], {"boxes": (3, 5), "counts": (2,)}, "counts goes with boxes of shape"),
        ("RoIPool", [2], {"boxes": (2, 3, 4), "counts": (2, 1)}, r"counts must have shape \(2,\), got \(2, 1\)"),
        ("RoIAlign", [2, -1], {"boxes": (3, 5)}, "spatial_scale must be positive"),
        ("PSRoIPool", [3], {"boxes": (3, 5)}, "C a multiple of 9"),
        ("DeformPSRoIPool", [2], {"boxes": (2, 3, 4), "offset": (6, 2, 2, 2)}, r"\(2, 3, 2, 2, 2 \* classes\)"),
        ("DeformPSRoIPool", [2], {"boxes": (3, 5), "offset": (3, 2, 2, 6)}, "share the 8 output channels evenly"),
        ("DeformConv2D", [4, 3], {"offset": (2, 6, 7, 18)}, r"offset must have shape \(2, 4, 5, 18 × offset groups\)"),
        ("DeformConv2D", [4, 1], {"offset": (2, 6, 7, 2), "mask": (2, 6, 7, 2)}, r"mask must have shape \(2, 6, 7, 1"),
        ("SelfDeformConv2D", [3, 3, 1, "same", None, 1, 3], {}, "groups must divide the 8 channels of inputs, got 3"),
        ("SelfDeformConv2D", [4, 7], {}, "inputs must cover the kernel's 7×7 pixels"),
        ("Proposal", [4, 8], {"deltas": (2, 6, 7, 12)}, "scores must have 3 channels for 3 aspect ratios and 1 sizes"),
        ("Proposal", [[4, 8], [8, 16]], {"deltas": (2, 6, 7, 32)}, "a tensor for each of the 2 strides, got 1 and 1"),
        ("Proposal", [4, range(1, 9), 1], {"deltas": (2, 6, 7, 8)}, r"must have shape \(2, 6, 7, 32\)"),
    ],
)
def test_wrong_inputs_are_named(keras, layers, name, arguments, shapes, message, symbolic):
    make = keras.KerasTensor if symbolic else keras.ops.zeros
    with pytest.raises(ValueError, match=message):
        getattr(layers, name)(*arguments)(make(MAPS.shape), **{key: make(shape) for key, shape in shapes.items()})


@pytest.mark.parametrize("symbolic", [True, False])
@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"boxes": (3, 4)}, r"boxes must have shape \(N, n, 4\), got \(3, 4\)"),
        ({"scores": (2, 3, 5)}, r"scores must have shape \(2, 3\), got \(2, 3, 5\)"),
        ({"classes": (2, 4)}, r"classes must have shape \(2, 3\), got \(2, 4\)"),
        ({"counts": (2, 1)}, r"counts must have shape \(2,\), got \(2, 1\)"),
    ],
)
def test_wrong_inputs_of_suppression_are_named(keras, layers, shapes, message, symbolic):
    make, shapes = keras.KerasTensor if symbolic else keras.ops.zeros, {"boxes": (2, 3, 4), "scores": (2, 3)} | shapes
    with pytest.raises(ValueError, match=f"NonMaxSuppression: {message}"):
        layers.NonMaxSuppression(0.5, 9)(**{key: make(shape) for key, shape in shapes.items()})


def test_other_mistakes_are_named(keras, layers, precise):
    with pytest.raises(TypeError, match="NonMaxSuppression: boxes must be one tensor, got list"):
        layers.NonMaxSuppression(0.5, 9)(list(BOXES), BOXES[..., 0])
    with pytest.raises(TypeError, match="boxes must be one tensor, got a list"):
        layers.RoIPool(2)(MAPS, list(BOXES))
    with pytest.raises(ValueError, match="inputs must have a known number of channels"):
        layers.SelfDeformConv2D(4, 3)(any_size(keras, None))
    with pytest.raises(TypeError, match="conv must be a plain"):
        layers.SelfDeformConv2D.from_conv(keras.layers.Conv2DTranspose(4, 3))
    with pytest.raises(ValueError, match=r"list of two tensors, \[features, rois\]"):
        precise(2, 2, 1)(MAPS)
