"""Graphs that were traced with callbacks, and are then saved, frozen, converted, compiled or left running at exit."""

import gc

import numpy as np
import pytest

import regionops
from tests.ops.common.pooling import problem
from tests.ops.ms_deform_attn.cases import problem as attention_problem
from tests.ops.roi_pool.cases import MAXIMUM
from tests.support.marks import on_posix, only
from tests.support.tolerances import assert_close

pytestmark = pytest.mark.tensorflow

MAPS, BOXES, GRADIENT = problem(0, (2, 3, 6, 7), (3, 5), 1.0)
EXPECTED = MAXIMUM.expected(MAPS, BOXES, GRADIENT, 1.0)


def pool(maps, **keywords):
    return MAXIMUM(maps, BOXES, (3, 5), **keywords)


def align(maps):
    return regionops.roi_align(maps, BOXES, 2, sampling_ratio=2)


def with_gradient(tf, function, maps):
    with tf.GradientTape() as tape:
        tape.watch(maps)
        output = function(maps)
    return output, tape.gradient(output, maps, tf.constant(GRADIENT))


def check(results):
    assert_close([np.asarray(result) for result in results], EXPECTED)


@pytest.mark.parametrize("place", ["top", "branch", "loop"])
@only(place=["branch"])
def test_a_concrete_function_is_saved_without_its_callback(tf, kernels_run, tmp_path, place):
    def function(maps):
        if place == "branch":
            return tf.cond(maps[0, 0, 0, 0] < 9, lambda: pool(maps), lambda: tf.zeros(GRADIENT.shape))
        return tf.map_fn(pool, maps[None])[0] if place == "loop" else pool(maps)

    maps, concrete = tf.constant(MAPS), tf.function(function).get_concrete_function(tf.TensorSpec(MAPS.shape))
    tf.saved_model.save(tf.Module(), tmp_path, signatures=concrete)
    assert b"PyFunc" not in (tmp_path / "saved_model.pb").read_bytes()
    loaded = tf.saved_model.load(tmp_path)
    check(with_gradient(tf, lambda maps: loaded.signatures["serving_default"](maps)["output_0"], maps))
    assert kernels_run == []
    check([concrete(maps)])
    assert kernels_run == ["roi_pool"]


def test_kernels_that_were_asked_for_by_name_refuse_to_be_saved(tf, tmp_path):
    concrete = tf.function(lambda: pool(tf.constant(MAPS), backend="kernel")).get_concrete_function()
    with pytest.raises(RuntimeError, match="roi_pool: backend 'kernel' cannot run: a SavedModel"):
        tf.saved_model.save(tf.Module(), tmp_path, signatures=concrete)
    check([concrete()])


def test_a_saved_model_loads_without_a_warning_and_has_second_derivatives(tf, tmp_path, caplog):
    module, maps = tf.Module(), tf.constant(MAPS)
    module.align = tf.function(align, [tf.TensorSpec(MAPS.shape)])
    tf.saved_model.save(module, tmp_path)
    caplog.clear()
    loaded = tf.saved_model.load(tmp_path)
    assert "gradient" not in caplog.text

    def second_derivative(function):
        with tf.GradientTape() as outer:
            outer.watch(maps)
            with tf.GradientTape() as inner:
                inner.watch(maps)
                loss = tf.nn.l2_loss(function(maps))
            gradient = inner.gradient(loss, maps)
        return outer.gradient(gradient, maps).numpy()

    assert_close([second_derivative(loaded.align)], [second_derivative(align)])


@pytest.mark.parametrize("jit_compile", [False, True], ids=["graph", "xla"])
def test_a_graph_keeps_its_kernels_once_a_copy_has_been_frozen(tf, kernels_run, jit_compile):
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    concrete = tf.function(pool, jit_compile=jit_compile).get_concrete_function(tf.TensorSpec(MAPS.shape))
    frozen = convert_variables_to_constants_v2(concrete)
    assert b"XlaCallModule" not in frozen.graph.as_graph_def().SerializeToString()
    check(frozen(tf.constant(MAPS)))
    kernels_run.clear()
    gc.collect()
    check([concrete(tf.constant(MAPS))])
    assert kernels_run == ["roi_pool"]


def test_a_graph_can_be_wrapped_and_imported_in_its_own_process(tf, kernels_run):
    wrapped = tf.compat.v1.wrap_function(lambda maps: pool(maps), [tf.TensorSpec(MAPS.shape)])
    definition, names = wrapped.graph.as_graph_def(), (wrapped.inputs[0].name, wrapped.outputs[0].name)
    imported = tf.compat.v1.wrap_function(lambda: tf.import_graph_def(definition, name=""), []).prune(*names)
    for function in wrapped, imported:
        check([function(tf.constant(MAPS))])
    assert kernels_run == ["roi_pool"] * 2


@pytest.mark.slow
def test_the_kernels_run_with_deterministic_operations_and_auto_clustering(fresh_process):
    script = """
        import tensorflow as tf, regionops
        from regionops.core.primitive import Primitive

        tf.config.set_visible_devices([], "GPU")
        tf.config.experimental.enable_op_determinism()
        run, Primitive.run_cpu = Primitive.run_cpu, lambda *a: print(a[0].operator) or run(*a)
        total = tf.function(lambda maps: tf.reduce_sum(regionops.roi_pool(2 * maps, tf.zeros([1, 5]), 1)))
        print([int(total(tf.ones([1, 3, 4, 4]))) for _ in range(3)])
    """
    printed = fresh_process(script, TF_XLA_FLAGS="--tf_xla_auto_jit=2 --tf_xla_cpu_global_jit")
    assert printed.splitlines() == [*["roi_pool"] * 3, "[6, 6, 6]"]


def test_xla_compiles_a_concrete_function_of_unknown_sizes(tf):
    concrete = tf.function(lambda maps: with_gradient(tf, pool, maps)).get_concrete_function(tf.TensorSpec([None] * 4))
    check(tf.function(lambda maps: concrete(maps), jit_compile=True)(MAPS))


def test_a_concrete_function_converts_to_tflite_even_after_it_was_frozen(tf):
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    concrete = tf.function(align).get_concrete_function(tf.TensorSpec(MAPS.shape))
    assert_close([convert_variables_to_constants_v2(concrete)(tf.constant(MAPS))[0].numpy()], [align(MAPS)])
    interpreter = tf.lite.Interpreter(
        model_content=tf.lite.TFLiteConverter.from_concrete_functions([concrete]).convert()
    )
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], MAPS)
    interpreter.invoke()
    assert_close([interpreter.get_tensor(interpreter.get_output_details()[0]["index"])], [align(MAPS)])


@pytest.mark.parametrize("jit_compile", [False, True], ids=["graph", "xla"])
def test_vectorized_map_with_gradients(tf, jit_compile):
    """The forward kernel has two outputs."""

    @tf.function(jit_compile=jit_compile)
    def function(batch):
        return tf.vectorized_map(lambda maps: with_gradient(tf, pool, maps), batch)

    outputs, gradients = function(tf.stack([MAPS, 2 * MAPS]))
    check([outputs[0], gradients[0]])
    check([outputs[1] / 2, gradients[1]])


def test_the_jacobians_of_several_inputs(tf):
    case = attention_problem(images=1, queries=1)
    with tf.GradientTape() as tape:
        tape.watch(tensors := [*map(tf.constant, case.arrays)])
        output = case.call(*tensors)
    products = [np.tensordot(case.gradient, jacobian, 3) for jacobian in tape.jacobian(output, tensors)]
    assert_close(products, case.expected()[1:])


def run_elsewhere(folder):
    """Returns an iterator that is still prefetching."""
    import tensorflow as tf

    maps, boxes = tf.ones([1, 64, 50, 50]), np.float32([[0, 0, 0, 40, 40]] * 300)
    dataset = tf.data.Dataset.range(10**9).map(lambda step: MAXIMUM(maps + float(step), boxes, 7)[0, 0, 0, 0], 2)
    iterator = iter(dataset.ignore_errors().prefetch(10**6))
    assert next(iterator) == 1

    def run(name):
        graph = tf.compat.v1.GraphDef.FromString((folder / name).read_bytes())
        # As can happen by chance, the file's callback has the number of this process's first.
        for node in (node for function in graph.library.function for node in function.node_def):
            if "token" in node.attr:
                node.attr["token"].s = b"pyfunc_0"
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            return session.run(tf.import_graph_def(graph, return_elements=["pooled:0"]), {"import/maps:0": MAPS})

    check(run("default"))
    with pytest.raises(tf.errors.InvalidArgumentError, match="cannot run: the graph was traced by another process"):
        run("kernel")
    return iterator


@on_posix
@pytest.mark.slow
def test_a_frozen_session_runs_in_a_process_that_exits_while_prefetching(tf, kernels_run, tmp_path, fresh_process):
    v1 = tf.compat.v1
    for name, backend in ("default", None), ("kernel", "kernel"):
        with tf.Graph().as_default(), v1.Session() as session:
            maps = v1.placeholder(tf.float32, [None, 3, None, None], "maps")
            pooled = tf.identity(pool(maps * v1.get_variable("gain", initializer=1.0), backend=backend), "pooled")
            session.run(v1.global_variables_initializer())
            check([session.run(pooled, {maps: MAPS})])
            frozen = v1.graph_util.convert_variables_to_constants(session, session.graph_def, ["pooled"])
        (tmp_path / name).write_bytes(frozen.SerializeToString())
    assert kernels_run == ["roi_pool"] * 2
    fresh_process(f"""
        import pathlib, signal
        from {__name__} import run_elsewhere

        signal.alarm(180)  # ends an exit that hangs
        iterator = run_elsewhere(pathlib.Path({str(tmp_path)!r}))
    """)
