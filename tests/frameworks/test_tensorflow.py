"""What is particular to TensorFlow."""

import functools
import itertools
import pickle
import signal

import numpy as np
import pytest

import regionops
from regionops.compat import mxnet
from regionops.core.primitive import Primitive
from tests.ops.common.cases import each_pooling
from tests.ops.common.pooling import problem
from tests.ops.roi_align.cases import ALIGN, PRECISE
from tests.ops.roi_pool.cases import MAXIMUM
from tests.support import every_operator
from tests.support.marks import only
from tests.support.tolerances import assert_close

pytestmark = pytest.mark.tensorflow

MAPS, BOXES, GRADIENT = problem(0, (2, 9, 6, 7), (3, 5), 1.0)


def step(tf, function, maps, boxes):
    with tf.GradientTape() as tape:
        tape.watch(maps)
        output = function(maps, boxes)
    return output, tape.gradient(output, maps, tf.constant(GRADIENT))


@pytest.mark.parametrize(
    ("pooling", "mode"), [(ALIGN, "xla"), (MAXIMUM, "graph"), (PRECISE, "eager")], ids=["xla", "graph", "eager"]
)
@only(mode=["graph", "eager"])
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


@pytest.mark.parametrize(("pooling", "mode"), [(ALIGN, "eager"), (MAXIMUM, "graph")], ids=["eager", "graph"])
def test_second_derivatives(tf, pooling, mode):
    maps, boxes = tf.constant(MAPS), tf.constant(BOXES)
    pool = functools.partial(pooling, output_size=(3, 5))
    if mode == "graph":
        pool = tf.function(pool, [tf.TensorSpec([None] * 4), tf.TensorSpec([None, 5])])
    with tf.GradientTape() as outer:
        outer.watch(maps)
        with tf.GradientTape() as inner:
            inner.watch(maps)
            loss = tf.reduce_sum(pool(maps, boxes) ** 2) / 2
        total = tf.reduce_sum(inner.gradient(loss, maps))
    pooled_ones = pooling.expected(np.ones_like(MAPS), BOXES, GRADIENT, 1.0)[0]
    assert_close([outer.gradient(total, maps).numpy()], [pooling.expected(MAPS, BOXES, pooled_ones, 1.0)[1]])


@each_pooling
@only(pooling=[MAXIMUM])
def test_forward_mode_with_numpy_boxes(tf, pooling):
    maps = tf.constant(MAPS)
    with tf.autodiff.ForwardAccumulator(maps, maps) as accumulator:
        output = pooling(maps, BOXES, (3, 5))
    assert_close([accumulator.jvp(output).numpy()], [output.numpy()])


@pytest.mark.parametrize("traced", ["operator", "accumulator"])
def test_forward_mode_through_a_graph_of_unknown_sizes(tf, traced):
    def pool(maps):
        return MAXIMUM(maps, BOXES, (3, 5))

    def slope(maps):
        with tf.autodiff.ForwardAccumulator(maps, 2 * maps) as accumulator:
            output = pool(maps)
        return accumulator.jvp(output)

    if traced == "operator":
        pool = tf.function(pool, [tf.TensorSpec([None] * 4)])
    else:
        slope = tf.function(slope, [tf.TensorSpec([None] * 4)])
    assert_close([slope(tf.constant(MAPS)).numpy() / 2], MAXIMUM.expected(MAPS, BOXES, GRADIENT, 1.0))


OTHER_SIZES = {"images": 3, "height": 3, "width": 9, "count": 2}


def signature_of_all(tf):
    """With the number of images, their size and the number of boxes unknown."""

    def spec(array, other):
        return tf.TensorSpec(
            [a if a == b else None for a, b in zip(array.shape, other.shape, strict=True)], array.dtype
        )

    return [every_operator.map_arrays(spec, every_operator.arrays(0), every_operator.arrays(0, **OTHER_SIZES))]


def with_gradients(tf, arrays):
    variables = every_operator.floats(arrays)
    with tf.GradientTape() as tape:
        tape.watch(variables)
        outputs = every_operator.results(arrays)
        loss = every_operator.loss(outputs, tf.reduce_sum)
    gradients = tape.gradient(loss, variables, unconnected_gradients="zero")
    return outputs, tf.nest.map_structure(tf.convert_to_tensor, gradients)


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
@only(mode=["eager"])
def test_every_operator_takes_the_kernels(tf, monkeypatch, kernels_run, mode):
    step, given = functools.partial(with_gradients, tf), every_operator.arrays(0)
    if mode != "eager":
        step = tf.function(step, signature_of_all(tf), jit_compile=mode == "xla")
    outputs, gradients = step(tf.nest.map_structure(tf.constant, given))
    monkeypatch.undo()  # the calls in PyTorch must not count
    every_operator.assert_as_in_pytorch(outputs, gradients, given)
    cases = [case for case in every_operator.TRACEABLE if case.has_kernel]
    assert set(kernels_run) == {case.name for case in cases}
    assert all(kernels_run.count(case.name) >= 2 for case in cases if case.variables)


def test_eager_calls_of_new_sizes_use_no_new_kernel_of_tensorflows(tf):
    """It keeps one for good, of some 35 KB, for each operation and set of attributes."""
    from tensorflow.python.framework import op_callbacks

    def operations(**sizes):
        def note(kind, inputs, attributes, *_, **__):
            seen.add((kind, str(attributes)))

        seen, arrays = set(), tf.nest.map_structure(tf.constant, every_operator.arrays(0, **sizes))
        boxes, scores = arrays["padded_nms"]["boxes"][0], arrays["padded_nms"]["scores"][0]
        op_callbacks.add_op_callback(note)
        try:
            with_gradients(tf, arrays)
            for backend in "kernel", "portable":
                regionops.nms(boxes, scores, 0.5, backend=backend)
            regionops.batched_nms(boxes, scores, tf.zeros_like(scores, tf.int32), 0.5)
            regionops.soft_nms(boxes, scores)
        finally:
            op_callbacks.remove_op_callback(note)
        return seen

    before = operations()
    assert before and operations(images=3, height=5, width=8, count=4) - before == set()


@pytest.mark.parametrize("calls_before", [0, 1], ids=["forward", "backward"])
@pytest.mark.usefixtures("heeding_ctrl_c")
def test_ctrl_c_in_an_eager_call_arrives_as_itself(tf, monkeypatch, calls_before):
    def pressing(*arguments, **keywords):
        if next(calls) == calls_before:
            signal.raise_signal(signal.SIGINT)
        return run(*arguments, **keywords)

    calls, run = itertools.count(), Primitive.run_cpu
    monkeypatch.setattr(Primitive, "run_cpu", pressing)
    arguments = tf, lambda *arrays: MAXIMUM(*arrays, (3, 5)), tf.constant(MAPS), tf.constant(BOXES)
    with pytest.raises(KeyboardInterrupt):
        step(*arguments)
    assert_close([result.numpy() for result in step(*arguments)], MAXIMUM.expected(MAPS, BOXES, GRADIENT, 1.0))


@pytest.mark.keras
def test_autograph_leaves_every_public_function_alone(tf, monkeypatch):
    from tensorflow.python.autograph.impl import api

    import regionops.keras
    from regionops.compat.prroi_pool import PreciseRoIPooling

    def call():
        for function in functions:
            try:
                function()
            except TypeError:
                refused.append(function)

    functions = [getattr(module, name) for module in (regionops, mxnet) for name in module.__all__]
    functions += [getattr(regionops.keras, name).call for name in regionops.keras.__all__] + [PreciseRoIPooling.call]
    converted, refused, convert = [], [], api._convert_actual
    monkeypatch.setattr(api, "_convert_actual", lambda entity, *a: converted.append(entity) or convert(entity, *a))
    tf.function(call)()
    assert refused == functions and converted == [call]


@pytest.mark.slow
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
    seen, run = [], Primitive.run_cpu
    monkeypatch.setattr(Primitive, "run_cpu", lambda *a, **k: seen.append(a[3][0].ctypes.data) or run(*a, **k))
    maps, function = tf.ones((2, 6, 7, 9)), lambda maps: ALIGN(maps, BOXES, (3, 5), layout="NHWC")
    (function if mode == "eager" else tf.function(function))(maps)
    assert seen == [np.asarray(memoryview(maps)).ctypes.data]


def test_errors_are_readable_while_tracing_and_while_running(tf):
    def pool(boxes):
        return ALIGN(tf.constant(MAPS), boxes, 2)

    message = r"roi_align: boxes must have shape \(K, 5\), got \(3, 4\)"
    with pytest.raises(ValueError, match=message):
        tf.function(pool)(tf.ones((3, 4)))
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        tf.function(pool, [tf.TensorSpec([None, None])])(tf.ones((3, 4)))


@pytest.mark.slow
def test_a_model_traced_before_it_was_saved_differentiates_without_regionops(tf, tmp_path, fresh_process):
    module, given = tf.Module(), every_operator.arrays(1, **OTHER_SIZES)
    module.everything = tf.function(every_operator.results, signature_of_all(tf)).get_concrete_function()
    tf.saved_model.save(module, tmp_path)
    (tmp_path / "given").write_bytes(pickle.dumps(given))
    fresh_process(f"""
        import pathlib, pickle, sys
        sys.modules["regionops"] = None
        import numpy as np, tensorflow as tf

        folder = pathlib.Path({str(tmp_path)!r})
        arrays = tf.nest.map_structure(tf.constant, pickle.loads((folder / "given").read_bytes()))
        variables = {{case: {{k: v for k, v in own.items() if v.dtype.is_floating}} for case, own in arrays.items()}}
        model = tf.saved_model.load(folder)
        with tf.GradientTape() as tape:
            tape.watch(variables)
            outputs = model.everything(arrays)
            loss = sum(tf.nn.l2_loss(outputs[name]) for name in {every_operator.DIFFERENTIABLE})
        found = outputs, tape.gradient(loss, variables, unconnected_gradients="zero")
        found = tf.nest.map_structure(lambda each: tf.convert_to_tensor(each).numpy(), found)
        (folder / "found").write_bytes(pickle.dumps(found))
    """)
    every_operator.assert_as_in_pytorch(*pickle.loads((tmp_path / "found").read_bytes()), given)
