"""Models that each release saved still load, and give the numbers that they gave then."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import regionops.torch  # noqa: F401 (registers the operators that the saved programs call)
from tests.support.versions import since

STORED = Path(__file__).parents[1] / "data" / "stored"
ADDED_IN_0_2 = STORED / "0.2.0"

# These give the same bits on every CPU. The others add up terms, in an order that may depend on the vector width.
EXACT = {"RoIPool", "roi_pool", "nms", "batched_nms", "padded_nms", "soft_nms", "proposal", "Proposal", "MultiProposal"}


def recorded(group, folder=STORED):
    with np.load(folder / "recorded.npz") as arrays:
        return {key.removeprefix(f"{group}/"): arrays[key] for key in arrays if key.startswith(f"{group}/")}


def assert_as_recorded(outputs, group, folder=STORED):
    expected = recorded(group, folder)
    assert outputs.keys() == expected.keys()
    for name, output in outputs.items():
        tolerance = 0 if EXACT.intersection(name.split(".")) else 1e-5
        values = output.detach().numpy() if isinstance(output, torch.Tensor) else output
        assert (values.shape, values.dtype) == (expected[name].shape, expected[name].dtype), name
        np.testing.assert_allclose(values, expected[name], rtol=tolerance, atol=tolerance, err_msg=name)


@pytest.fixture(scope="module")
def models():
    """The definitions in the script that wrote the files."""
    return SimpleNamespace(**runpy.run_path(str(STORED / "write.py")))


@pytest.fixture
def inputs():
    return {name: torch.tensor(values) for name, values in recorded("inputs").items()}


def test_pickled_modules(models, inputs):
    modules = torch.load(STORED / "pickled.pt", weights_only=False)
    assert_as_recorded(models.run_modules(modules, inputs), "modules")
    # `repr` reads attributes that `forward` does not.
    assert repr(modules) == repr(models.make_modules())


def test_state_dict(models, inputs):
    modules = models.make_modules()
    modules.load_state_dict(torch.load(STORED / "state_dict.pt", weights_only=True))
    assert_as_recorded(models.run_modules(modules, inputs), "modules")


def test_pickled_fx_graph(inputs):
    assert_as_recorded(torch.load(STORED / "fx.pt", weights_only=False)(inputs), "stand_ins")


@since("torch", "2.14", "the format of this file")
def test_exported_program(inputs):
    assert_as_recorded(torch.export.load(STORED / "exported.pt2").module()(inputs), "operators")


def test_traced_torchscript(inputs):
    assert_as_recorded(torch.jit.load(STORED / "traced.pt")(inputs), "operators")


def test_scripted_torchscript(inputs):
    assert_as_recorded(torch.jit.load(STORED / "scripted.pt")(inputs), "stand_ins")


@pytest.mark.keras
@since("keras", "3.16", "the format of this file")
def test_keras_model(models):
    import keras

    # These imports register the layers with Keras.
    import regionops.keras  # noqa: F401
    from regionops.compat.prroi_pool import PreciseRoIPooling  # noqa: F401

    model = keras.saving.load_model(STORED / "layers.keras")
    assert_as_recorded(models.run_keras_model(model, recorded("inputs")), "keras")


@pytest.fixture(scope="module")
def additions():
    return SimpleNamespace(**runpy.run_path(str(ADDED_IN_0_2 / "write.py")))


@pytest.mark.parametrize(
    "file", ["pickled.pt", "state_dict.pt", pytest.param("exported.pt2", marks=since("torch", "2.14", "its format"))]
)
def test_the_modules_and_operators_added_in_0_2(additions, file):
    inputs = {name: torch.tensor(values) for name, values in recorded("inputs", ADDED_IN_0_2).items()}
    model = additions.Additions(additions.make_modules())
    if file == "pickled.pt":
        model.layers = torch.load(ADDED_IN_0_2 / file, weights_only=False)
        assert repr(model.layers) == repr(additions.make_modules())
    elif file == "state_dict.pt":
        model.layers.load_state_dict(torch.load(ADDED_IN_0_2 / file, weights_only=True))
    else:
        model = torch.export.load(ADDED_IN_0_2 / file).module()
    assert_as_recorded(model(inputs), "operators", ADDED_IN_0_2)


@pytest.mark.keras
@since("keras", "3.16", "the format of this file")
def test_the_keras_layers_added_in_0_2(additions):
    import keras

    import regionops.keras  # noqa: F401

    model = keras.saving.load_model(ADDED_IN_0_2 / "layers.keras")
    assert_as_recorded(additions.run_keras_model(model, recorded("inputs", ADDED_IN_0_2)), "keras", ADDED_IN_0_2)
