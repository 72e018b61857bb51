"""`regionops.compat.roi_pooling_layer`."""

import numpy as np
import pytest

from tests.ops.common.pooling import problem
from tests.ops.roi_pool import reference
from tests.ops.roi_pool.cases import MAXIMUM
from tests.support.tolerances import assert_close

pytestmark = pytest.mark.tensorflow

SETTINGS = 3, 5, 0.5


def channels_last(array):
    return array.transpose(0, 2, 3, 1).copy()


def case():
    """Maps, boxes and a gradient, and then the output, argmax and maps' gradient that they should give."""
    maps, boxes, gradient = problem(0, (2, 9, 6, 7), SETTINGS[:2], SETTINGS[2], awkward=True)
    output, map_gradient = MAXIMUM.expected(maps, boxes, gradient, SETTINGS[2])[:2]
    pixels = channels_last(reference.roi_pool_with_indices(maps, boxes, SETTINGS[:2], SETTINGS[2])[1])
    argmax = np.where(pixels < 0, -1, pixels * 9 + np.arange(9))
    boxes[:, 0] += 0.5  # the original truncates
    inputs = channels_last(maps), boxes, channels_last(gradient)
    return inputs, (channels_last(output), argmax, channels_last(map_gradient))


INPUTS, (OUTPUT, ARGMAX, MAP_GRADIENT) = case()
MAPS, BOXES, GRADIENT = INPUTS


@pytest.fixture
def op():
    from regionops.compat.roi_pooling_layer import roi_pooling_op

    return roi_pooling_op


def check(output, argmax, *map_gradients):
    assert argmax.dtype == np.int32
    np.testing.assert_array_equal(argmax, ARGMAX)
    for map_gradient in map_gradients:
        assert_close([output, map_gradient], [OUTPUT, MAP_GRADIENT])


@pytest.mark.parametrize("mode", ["eager", "function"])
def test_output_argmax_and_both_gradients(tf, op, mode):
    def step(maps, boxes, gradient):
        with tf.GradientTape() as tape:
            tape.watch(maps)
            output, argmax = op.roi_pool(maps, boxes, *SETTINGS)
        explicit = op.roi_pool_grad(maps, boxes, argmax, gradient, *SETTINGS)
        return output, argmax, tape.gradient(output, maps, gradient), explicit

    if mode == "function":
        step = tf.function(step, [tf.TensorSpec(None), tf.TensorSpec(None), tf.TensorSpec([None] * 4)])
    check(*(result.numpy() for result in step(*map(tf.constant, INPUTS))))


def run_session():
    """A graph as Faster-RCNN_TF builds it."""
    import tensorflow.compat.v1 as tf

    import regionops.compat.roi_pooling_layer.roi_pooling_op as op
    import regionops.compat.roi_pooling_layer.roi_pooling_op_grad  # noqa: F401

    with tf.Graph().as_default(), tf.Session() as session:
        data, given = tf.placeholder(tf.float32, [None, None, None, 9]), tf.placeholder(tf.float32, [None, 5])
        gain = tf.get_variable("gain", initializer=1.0)
        maps, boxes = data * gain, tf.py_func(lambda boxes: boxes, [given], tf.float32)
        output, argmax = op.roi_pool(maps, boxes, *SETTINGS, name="pool_5")
        assert output.name == "pool_5:0"
        assert output.shape.as_list() == argmax.shape.as_list() == [None, 3, 5, 9]
        to_data, to_gain, to_boxes = tf.gradients(output, [data, gain, boxes], GRADIENT)
        assert to_boxes is None
        explicit = op.roi_pool_grad(maps, boxes, argmax, GRADIENT, *SETTINGS)
        session.run(tf.global_variables_initializer())
        *results, slope = session.run([output, argmax, to_data, explicit, to_gain], {data: MAPS, given: BOXES})
        check(*results)
        np.testing.assert_allclose(slope, (MAPS * MAP_GRADIENT).sum(), rtol=1e-4)
        assert session.run(output, {data: MAPS[:1, :4], given: BOXES[:0]}).shape == (0, 3, 5, 9)


@pytest.mark.parametrize("backend", ["", "portable"], ids=["on-the-cpu", "as-on-a-gpu"])
def test_a_session_with_placeholders_of_unknown_size(monkeypatch, backend):
    monkeypatch.setenv("REGIONOPS_BACKEND", backend)
    run_session()


@pytest.mark.slow
def test_a_session_with_all_of_version_1s_behaviour(fresh_process):
    script = f"""
        import tensorflow.compat.v1 as tf
        from {__name__} import run_session

        tf.disable_v2_behavior()
        run_session()
        print(type(tf.TensorShape([1])[0]).__name__)
    """
    assert fresh_process(script) == "Dimension"


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_the_gradient_follows_any_argmax(op, dtype):
    argmax = np.random.default_rng(0).integers(-9, MAPS[0].size + 9, ARGMAX.shape, np.int32)
    argmax[:, 0, 0, :4] = -(2**31), 2**31 - 1, MAPS[0].size, -1
    boxes, gradient = BOXES.copy(), GRADIENT.astype(dtype)
    boxes[:5, 0] = -1, 2, 1e30, np.nan, -np.inf
    expected = np.zeros((2, MAPS[0].size))
    for image, elements, values in zip(boxes[5:, 0].astype(int), argmax[5:], gradient[5:], strict=True):
        inside = (elements >= 0) & (elements < MAPS[0].size)
        np.add.at(expected[image], elements[inside], values[inside])
    result = op.roi_pool_grad(MAPS.astype(dtype), boxes, argmax, gradient, *SETTINGS).numpy()
    assert result.dtype == dtype
    assert_close([result], [expected.reshape(MAPS.shape)])


def test_mistakes_are_named(tf, op):
    with pytest.raises(ValueError, match=r"roi_pool: bottom_rois must have shape \(K, 5\), got \(14, 4\)"):
        op.roi_pool(MAPS, BOXES[:, 1:], *SETTINGS)
    with pytest.raises(ValueError, match=r"roi_pool: bottom_data must have shape \(N, H, W, C\)"):
        op.roi_pool(MAPS[0], BOXES, *SETTINGS)
    with pytest.raises(ValueError, match="must be the index of one of the 1 images"):
        op.roi_pool(MAPS[:1], BOXES, *SETTINGS)
    with pytest.raises(ValueError, match=r"roi_pool_grad: argmax must have shape \(14, 3, 5, 9\)"):
        op.roi_pool_grad(MAPS, BOXES, ARGMAX[1:], GRADIENT, *SETTINGS)
    with pytest.raises(TypeError, match="argmax must hold integers"):
        op.roi_pool_grad(MAPS, BOXES, GRADIENT, GRADIENT, *SETTINGS)
    with tf.Graph().as_default(), pytest.raises(ValueError, match="an int32 argmax can number"):
        op.roi_pool(tf.compat.v1.placeholder(tf.float32, [1, 2048, 2048, 512]), BOXES, *SETTINGS)


def test_a_pixel_at_the_lowest_float32_never_wins_in_tensorflows_roi_pooling_layer():
    from regionops.compat.roi_pooling_layer.roi_pooling_op import roi_pool

    lowest = float(np.finfo(np.float32).min)
    output, argmax = roi_pool(np.float64([[[[lowest, 2 * lowest, lowest / 2]]]]), np.zeros((1, 5)), 1, 1, 1.0)
    assert (np.ravel(output).tolist(), np.ravel(argmax).tolist()) == ([lowest, lowest, lowest / 2], [-1, -1, 2])
