"""What depends on Keras's backend, of which a process can have only one."""

from pathlib import Path

import pytest

from tests.frameworks.keras_inputs import BOXES, MAPS, any_size, host
from tests.support.tolerances import assert_close
from tests.support.versions import since

pytestmark = pytest.mark.keras

BACKENDS = {"jax", "tensorflow", "torch"}


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("jax", marks=[pytest.mark.jax, since("keras", "3.10", "`fit` with JAX 0.6")]),
        pytest.param("torch", marks=since("keras", "3.9", "the torch backend")),
    ],
)
@pytest.mark.slow
def test_the_layers_with_no_other_framework(fresh_process, backend):
    files = [
        str(Path(__file__).with_name(name))
        for name in ("test_keras.py", "test_keras_attention.py", "test_keras_rotated.py")
    ]
    arguments = [*files, "-q", "--noconftest", "-p", "no:cacheprovider"]
    script = f"""
        import contextlib, sys, pytest
        from importlib.machinery import PathFinder

        # As if not installed. Other packages trip over None in `sys.modules`.
        find = PathFinder.find_spec
        PathFinder.find_spec = lambda name, *rest: None if name in {BACKENDS - {backend}} else find(name, *rest)
        with contextlib.redirect_stdout(sys.stderr):
            status = pytest.main({[*arguments, "-x", "--tb=short", "--disable-warnings"]})
        assert status == 0
        print(*{BACKENDS} & set(sys.modules))
    """
    assert fresh_process(script, KERAS_BACKEND=backend, PYTEST_ADDOPTS="") == backend


@pytest.mark.tensorflow
@pytest.mark.slow
def test_an_export_for_tensorflow_holds_no_callback(tmp_path):
    import keras
    import tensorflow as tf

    import regionops.keras

    maps, boxes = any_size(keras, 8), keras.Input((None, 4))
    model = keras.Model([maps, boxes], regionops.keras.RoIPool(2, 0.5)(maps, boxes))
    model.export(str(tmp_path))
    assert b"PyFunc" not in (tmp_path / "saved_model.pb").read_bytes()
    assert_close([tf.saved_model.load(tmp_path).serve([MAPS, BOXES]).numpy()], [host(model([MAPS, BOXES]))])


@pytest.mark.tensorflow
def test_same_padding_in_a_tensorflow_graph_of_unknown_size(monkeypatch):
    import keras
    import tensorflow as tf

    import regionops.keras

    monkeypatch.setenv("REGIONOPS_BACKEND", "kernel")
    plain = keras.layers.Conv2D(4, (3, 2), (2, 4), "same")
    plain.build(MAPS.shape)
    layer = regionops.keras.SelfDeformConv2D.from_conv(plain)
    graph = tf.function(lambda maps: layer(maps), [tf.TensorSpec([None, None, None, 8])])
    for maps in MAPS, MAPS[:, :5, :5]:
        assert_close([graph(maps).numpy()], [host(plain(maps))])


def test_the_precise_stand_ins_load_a_framework_only_for_a_name(fresh_process):
    script = f"""
        import sys
        from regionops.compat import prroi_pool

        print(hasattr(prroi_pool, "nothing"), {BACKENDS | {"keras"}} & set(sys.modules))
    """
    assert fresh_process(script) == "False set()"
