"""What is particular to TensorFlow."""

import numpy as np
import pytest
from cases import ALIGN, POOLINGS, assert_close, problem
from engines import name_of

from regionops.frameworks.numpy import NUMPY

MAPS, BOXES, GRADIENT = problem(0, (2, 9, 6, 7), (3, 5), 1.0)

each_pooling = pytest.mark.parametrize("pooling", POOLINGS, ids=name_of)


@pytest.fixture
def tf():
    import tensorflow

    return tensorflow


def step(tf, function, maps, boxes):
    with tf.GradientTape() as tape:
        tape.watch(maps)
        output = function(maps, boxes)
    return output, tape.gradient(output, maps, tf.constant(GRADIENT))


@each_pooling
@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_kernels_run_except_under_xla_with_every_size_unknown(tf, monkeypatch, pooling, mode):
    ran, run = [], NUMPY.run
    monkeypatch.setattr(NUMPY, "run", lambda kernel, *a, **k: ran.append(kernel.name) or run(kernel, *a, **k))

    def function(maps, boxes):
        return step(tf, lambda *arrays: pooling(*arrays, (3, 5)), maps, boxes)

    if mode != "eager":
        signature = tf.TensorSpec([None] * 4), tf.TensorSpec([None, 5])
        function = tf.function(function, signature, jit_compile=mode == "xla")
    results = function(tf.Variable(MAPS), tf.constant(BOXES))
    assert_close([result.numpy() for result in results], pooling.expected(MAPS, BOXES, GRADIENT, 1.0))
    if mode == "xla":
        assert not ran
    else:
        assert f"_{pooling.operator}_map_gradient" in ran


def test_eager_bfloat16(tf):
    maps = tf.cast(MAPS, tf.bfloat16)
    expected = ALIGN.expected(maps.numpy(), BOXES, GRADIENT, 1.0)
    assert_close([ALIGN(maps, tf.constant(BOXES), (3, 5)).numpy()], expected)


def test_second_derivatives(tf):
    maps, boxes = tf.constant(MAPS), tf.constant(BOXES)
    with tf.GradientTape() as outer:
        outer.watch(maps)
        with tf.GradientTape() as inner:
            inner.watch(maps)
            loss = tf.reduce_sum(ALIGN(maps, boxes, (3, 5)) ** 2) / 2
        total = tf.reduce_sum(inner.gradient(loss, maps))
    pooled_ones = ALIGN.expected(np.ones_like(MAPS), BOXES, GRADIENT, 1.0)[0]
    assert_close([outer.gradient(total, maps).numpy()], [ALIGN.expected(MAPS, BOXES, pooled_ones, 1.0)[1]])


@each_pooling
def test_forward_mode_with_numpy_boxes(tf, pooling):
    maps = tf.constant(MAPS)
    with tf.autodiff.ForwardAccumulator(maps, maps) as accumulator:
        output = pooling(maps, BOXES, (3, 5))
    assert_close([accumulator.jvp(output).numpy()], [output.numpy()])


def test_a_saved_model_holds_no_callback(tf, tmp_path):
    module = tf.Module()
    signature = tf.TensorSpec(MAPS.shape), tf.TensorSpec([None, 5])
    module.pool = tf.function(lambda maps, boxes: ALIGN(maps, boxes, (3, 5)), signature, autograph=False)
    tf.saved_model.save(module, str(tmp_path))
    assert b"PyFunc" not in (tmp_path / "saved_model.pb").read_bytes()
    results = step(tf, tf.saved_model.load(str(tmp_path)).pool, tf.constant(MAPS), tf.constant(BOXES))
    assert_close([result.numpy() for result in results], ALIGN.expected(MAPS, BOXES, GRADIENT, 1.0))
