"""`jax.export`, and the exporters that are built on it."""

import functools
import pickle

import numpy as np
import pytest

import regionops
from tests.support import every_operator
from tests.support.marks import only
from tests.support.tolerances import assert_close

pytestmark = pytest.mark.jax

# A machine without JAX must still be able to collect the tests.
jax, export = pytest.importorskip("jax"), pytest.importorskip("jax.export")
from tests.frameworks.test_jax import BOXES, MAPS, callbacks, gradients_and_results, pool  # noqa: E402

NAMES = [case.name for case in every_operator.TRACEABLE]


def arrays_of(name, **sizes):
    return every_operator.arrays(0, [every_operator.CASES[name]], **sizes)


def symbolic_specs(name):
    """The sizes that change with the number of images, the number of boxes and the maps' sides become symbols."""
    sizes, scope = {"images": 5, "count": 13, "height": 22, "width": 34}, export.SymbolicScope()

    def spec(array, usual):
        pairs = zip(array.shape, usual.shape, strict=True)
        shape = ", ".join(str(size) if size == other else f"size{size}" for size, other in pairs)
        return jax.ShapeDtypeStruct(
            export.symbolic_shape(shape, scope=scope), jax.dtypes.canonicalize_dtype(array.dtype)
        )

    return every_operator.map_arrays(spec, arrays_of(name, **sizes), arrays_of(name))


@pytest.mark.parametrize("shapes", ["fixed", "symbolic"])
@pytest.mark.parametrize("name", NAMES)
@only(shapes=["symbolic"], name=["roi_pool", "anchor_grid", "to_rois"])
def test_every_operator_is_exported_with_its_gradients(name, shapes):
    given = arrays_of(name)
    specs = symbolic_specs(name) if shapes == "symbolic" else given
    exported = export.export(jax.jit(every_operator.results))(specs)
    loaded = export.deserialize(exported.serialize(vjp_order=1))
    for arrays in [given, arrays_of(name, images=3, count=2, height=9)] if shapes == "symbolic" else [given]:
        if name in every_operator.DIFFERENTIABLE:
            gradients, outputs = jax.jit(functools.partial(gradients_and_results, results=loaded.call))(arrays)
        else:
            gradients, outputs = jax.tree.map(np.zeros_like, arrays), loaded.call(arrays)
        every_operator.assert_as_in_pytorch(outputs, gradients, arrays)


def test_maps_may_have_the_symbolic_sides_that_a_strided_convolution_leaves():
    def loss(maps):
        shortcut = jax.lax.conv(jax.lax.stop_gradient(maps), np.ones((18, 9, 3, 3), np.float32) / 81, (2, 2), "VALID")
        summed = shortcut[:, :2] + regionops.deform_conv2d(maps, shortcut, MAPS[:, :, :3, :3], stride=2)
        return (pool(summed) ** 2).sum()

    step = jax.jit(jax.value_and_grad(loss))
    exported = export.export(step)(jax.ShapeDtypeStruct(export.symbolic_shape("n, 9, h, w"), "float32"))
    assert_close(jax.device_get(exported.call(MAPS)), step(MAPS))


def test_constant_boxes_go_with_a_symbolic_batch():
    function = jax.jit(functools.partial(regionops.roi_pool, boxes=jax.device_put(BOXES), output_size=2))
    exported = export.export(function)(jax.ShapeDtypeStruct(export.symbolic_shape("n, c, h, w"), "float32"))
    np.testing.assert_array_equal(exported.call(MAPS), pool(MAPS))


def test_a_function_keeps_its_kernels_before_and_after_an_export():
    function = jax.jit(pool)
    expected = function(MAPS)
    exported = export.export(function)(MAPS)
    assert "custom_call" not in exported.mlir_module()
    np.testing.assert_array_equal(exported.call(MAPS), expected)
    assert "xla_buffer_python" in function.lower(MAPS).as_text()
    assert callbacks(lambda maps: 2 * function(maps), MAPS) == 1


def test_an_export_for_several_platforms_runs_without_regionops(fresh_process, tmp_path):
    exported = export.export(jax.jit(pool), platforms=["tpu", "cuda", "rocm", "cpu"])(MAPS)
    (tmp_path / "saved").write_bytes(pickle.dumps((exported.serialize(vjp_order=1), MAPS)))
    script = f"""
        import pathlib, pickle, sys
        sys.modules["regionops"] = None
        import jax, jax.export

        serialized, maps = pickle.loads(pathlib.Path({str(tmp_path / "saved")!r}).read_bytes())
        output, pull_back = jax.vjp(jax.export.deserialize(serialized).call, maps)
        print([output.tolist(), pull_back(output * 0 + 1)[0].tolist()])
    """
    assert fresh_process(script) == str([pool(MAPS).tolist(), jax.grad(lambda maps: pool(maps).sum())(MAPS).tolist()])


def test_named_kernels_cannot_be_exported():
    with pytest.raises(RuntimeError, match=r"^roi_pool: backend 'kernel' cannot run: an exported program cannot hold"):
        export.export(jax.jit(functools.partial(pool, backend="kernel")))(MAPS)


@pytest.mark.tensorflow
@pytest.mark.slow
def test_jax2tf_converts_a_function_and_its_gradient(tf):
    from jax.experimental import jax2tf

    converted = tf.function(jax2tf.convert(pool, polymorphic_shapes=["n, c, h, w"]), autograph=False)
    maps = tf.constant(MAPS)
    with tf.GradientTape() as tape:
        tape.watch(maps)
        output = converted(maps)
    expected = pool(MAPS), jax.grad(lambda maps: pool(maps).sum())(MAPS)
    assert_close([output.numpy(), tape.gradient(output, maps).numpy()], expected)


@pytest.mark.tensorflow
@pytest.mark.keras
@pytest.mark.slow
def test_keras_exports_a_model_that_runs_without_regionops(fresh_process, tmp_path):
    exporting = f"""
        import keras, numpy as np
        from regionops.keras import Proposal, RoIAlign, SelfDeformConv2D

        keras.utils.set_random_seed(0)
        images = keras.Input((None, None, 3))
        maps = SelfDeformConv2D(4, 3, padding="same")(images)
        scores, deltas = keras.layers.Conv2D(3, 1)(maps), keras.layers.Conv2D(12, 1)(maps)
        found = Proposal(4, sizes=8, post_nms_top_n=5)(scores, deltas)
        model = keras.Model(images, RoIAlign(2, 1 / 4)(maps, found.boxes, counts=found.counts))
        batch = np.random.default_rng(0).normal(size=(3, 6, 7, 3)).astype("float32")
        np.savez({str(tmp_path / "arrays")!r}, batch=batch, expected=model.predict(batch, verbose=0))
        model.export({str(tmp_path / "model")!r})
    """
    loading = f"""
        import sys
        sys.modules["regionops"] = None
        import numpy as np, tensorflow as tf

        batch = np.load({str(tmp_path / "arrays.npz")!r})["batch"]
        model = tf.saved_model.load({str(tmp_path / "model")!r})
        np.save({str(tmp_path / "found")!r}, model.serve(batch))
    """
    fresh_process(exporting, KERAS_BACKEND="jax", JAX_PLATFORMS="cpu")
    fresh_process(loading, CUDA_VISIBLE_DEVICES="")
    assert_close([np.load(tmp_path / "found.npy")], [np.load(tmp_path / "arrays.npz")["expected"]])
