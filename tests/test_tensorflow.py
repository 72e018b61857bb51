"""What is particular to TensorFlow."""

import functools

import every_operator
import numpy as np
import pytest
from cases import ALIGN, MAXIMUM, POOLINGS, PRECISE, assert_close, problem
from engines import name_of

import regionops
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


@pytest.mark.parametrize(
    ("pooling", "mode"), [(ALIGN, "xla"), (MAXIMUM, "graph"), (PRECISE, "eager")], ids=["xla", "graph", "eager"]
)
def test_a_variable_whose_every_size_is_unknown(tf, pooling, mode):
    def function(maps, boxes):
        return step(tf, lambda *arrays: pooling(*arrays, (3, 5)), maps, boxes)

    if mode != "eager":
        signature = tf.TensorSpec([None] * 4), tf.TensorSpec([None, 5])
        function = tf.function(function, signature, jit_compile=mode == "xla")
    results = function(tf.Variable(MAPS), tf.constant(BOXES))
    assert_close([result.numpy() for result in results], pooling.expected(MAPS, BOXES, GRADIENT, 1.0))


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


def all_results(tf):
    """With the number of images, their size and the number of boxes unknown."""
    given = every_operator.arrays(0)
    known_axes = 1, 1, 3, 1, 1, 4
    signature = [
        tf.TensorSpec([None] * (array.ndim - count) + [*array.shape[-count:]])
        for array, count in zip(given, known_axes, strict=True)
    ]
    return lambda *arrays: every_operator.results(arrays, tf.reshape, tf.shape), signature


def with_gradients(tf, function, *arrays):
    with tf.GradientTape() as tape:
        tape.watch(arrays)
        outputs = function(*arrays)
        loss = every_operator.loss(outputs, tf.reduce_sum)
    return outputs, [*map(tf.convert_to_tensor, tape.gradient(loss, arrays))]


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_every_operator_takes_the_kernels_except_under_xla(tf, monkeypatch, mode):
    ran, run = [], NUMPY.run
    monkeypatch.setattr(NUMPY, "run", lambda kernel, *a, **k: ran.append(kernel.operator) or run(kernel, *a, **k))
    function, signature = all_results(tf)
    step = functools.partial(with_gradients, tf, function)
    if mode != "eager":
        step = tf.function(step, signature, autograph=False, jit_compile=mode == "xla")
    outputs, gradients = step(*map(tf.constant, every_operator.arrays(0)))
    every_operator.assert_as_in_pytorch(outputs, gradients, 0)
    assert set(ran) == (set() if mode == "xla" else set(outputs))
    assert mode == "xla" or all(ran.count(name) >= 2 for name in every_operator.DIFFERENTIABLE)


def test_in_a_parallel_dataset_of_images_of_many_sizes(tf):
    def examples():
        for count in range(1, 9):
            yield MAPS[:, :, :count], BOXES[:count]

    def pool(maps, boxes):
        return ALIGN(maps, boxes, (3, 5)), regionops.nms(boxes[:, 1:], boxes[:, 3], 0.1)

    signature = tf.TensorSpec([2, 9, None, 7]), tf.TensorSpec([None, 5])
    dataset = tf.data.Dataset.from_generator(examples, output_signature=signature).map(pool, num_parallel_calls=4)
    for found, example in zip(dataset, examples(), strict=True):
        assert all(map(np.array_equal, found, pool(*example)))


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_the_kernels_read_nhwc_maps_where_they_lie(tf, monkeypatch, mode):
    seen, run = [], NUMPY.run
    monkeypatch.setattr(NUMPY, "run", lambda *a, **k: seen.append(a[2].ctypes.data) or run(*a, **k))
    maps, function = tf.ones((2, 6, 7, 9)), lambda maps: ALIGN(maps, BOXES, (3, 5), layout="NHWC")
    (function if mode == "eager" else tf.function(function, autograph=False))(maps)
    assert seen == [np.from_dlpack(maps).ctypes.data]


def test_errors_are_readable_while_tracing_and_while_running(tf):
    def pool(boxes):
        return ALIGN(tf.constant(MAPS), boxes, 2)

    message = r"roi_align: boxes must have shape \(K, 5\), got \(3, 4\)"
    with pytest.raises(ValueError, match=message):
        tf.function(pool)(tf.ones((3, 4)))
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        tf.function(pool, [tf.TensorSpec([None, None])])(tf.ones((3, 4)))


def test_a_saved_model_differentiates_without_regionops(tf, tmp_path, fresh_process):
    module = tf.Module()
    module.everything = tf.function(*all_results(tf), autograph=False)
    tf.saved_model.save(module, tmp_path)
    np.savez(tmp_path / "given.npz", *every_operator.arrays(1, 3, 5, 8, 2))
    fresh_process(f"""
        import sys
        sys.modules["regionops"] = None
        import numpy as np, tensorflow as tf

        arrays = [*map(tf.constant, np.load("{tmp_path}/given.npz").values())]
        model = tf.saved_model.load("{tmp_path}")
        with tf.GradientTape() as tape:
            tape.watch(arrays)
            outputs = model.everything(*arrays)
            loss = sum(tf.nn.l2_loss(outputs[name]) for name in {every_operator.DIFFERENTIABLE})
        np.savez("{tmp_path}/found.npz", *map(tf.convert_to_tensor, tape.gradient(loss, arrays)), **outputs)
    """)
    found = np.load(tmp_path / "found.npz")
    every_operator.assert_as_in_pytorch(found, [found[f"arr_{number}"] for number in range(6)], 1, 3, 5, 8, 2)
