"""Keras's `MSDeformAttn`, on the backend that `KERAS_BACKEND` names. `test_keras_backends.py` runs the others."""

import io
import zipfile

import numpy as np
import pytest

from tests.frameworks.keras_inputs import host, normal
from tests.ops.ms_deform_attn import reference as attention
from tests.support.tolerances import assert_close

pytest_plugins = ["tests.frameworks.keras_fixtures"]
pytestmark = [pytest.mark.keras, pytest.mark.tensorflow]

SHAPES, PROJECTIONS = [(3, 5), (4, 2)], ("sampling_offsets", "attention_weights", "value_proj", "output_proj")


def attention_inputs(numbers=2):
    """The query, reference points, value and padding mask."""
    return normal(2, 5, 8), 0.5 + 0.2 * normal(2, 5, 2, numbers), normal(2, 23, 8), normal(2, 23) > 0.5


@pytest.mark.parametrize("numbers", [2, 4], ids=["points", "boxes"])
def test_attention_is_the_papers_module(layers, numbers):
    layer, (*arrays, mask) = layers.MSDeformAttn(2, 2, 3), attention_inputs(numbers)
    layer.build(arrays[0].shape)
    offsets = np.multiply.outer([1, -1], [[[1, 0], [2, 0], [3, 0]]] * 2)
    assert host(layer.sampling_offsets.bias).tolist() == offsets.ravel().tolist()
    assert [weight.any() for weight in layer.get_weights()] == [False, True, False, False, True, False, True, False]

    random = np.random.default_rng(0)
    layer.set_weights([0.3 * random.normal(size=weight.shape) for weight in layer.weights])
    state = {f"{name}.weight": host(getattr(layer, name).kernel).T for name in PROJECTIONS}
    state |= {f"{name}.bias": host(getattr(layer, name).bias) for name in PROJECTIONS}
    assert_close([host(layer(*arrays, spatial_shapes=SHAPES))], [attention.module(state, 2, *arrays, SHAPES)])
    assert_close([host(layer(*arrays, np.array(SHAPES), mask))], [attention.module(state, 2, *arrays, SHAPES, mask)])


def test_attention_fits_and_is_saved(keras, layers, tmp_path, monkeypatch):
    import h5py

    monkeypatch.setenv("REGIONOPS_BACKEND", "kernel")
    arrays = list(attention_inputs())
    inputs = [keras.Input((None, *array.shape[2:]), dtype=array.dtype.name) for array in arrays]
    output = layers.MSDeformAttn(2, 2, 3)(*inputs[:3], spatial_shapes=SHAPES, padding_mask=inputs[3])
    assert output.shape == (None, None, 8)
    model = keras.Model(inputs, output)
    before = model.get_weights()
    model.compile(keras.optimizers.SGD(0.1), "mse")
    losses = model.fit(arrays, np.ones((2, 5, 8), "float32"), epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0] and not any(map(np.array_equal, model.get_weights(), before))

    model.save(tmp_path / "attention.keras")
    assert_close([host(keras.saving.load_model(tmp_path / "attention.keras")(arrays))], [host(model(arrays))])
    with zipfile.ZipFile(tmp_path / "attention.keras") as archive:
        stored = h5py.File(io.BytesIO(archive.read("model.weights.h5")))
    assert set(stored["layers/ms_deform_attn"]) == {*PROJECTIONS, "vars"}


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "float16"])
def test_attention_rounds_no_location(keras, layers, monkeypatch, policy):
    given = []

    def operator(framework, options, value, shapes, locations, weights, backend):
        given.append((value, locations, weights))
        return keras.ops.zeros((2, 5, 8), value.dtype)

    monkeypatch.setattr("regionops.ops.ms_deform_attn.api.apply", operator)
    for each in policy, "float32":
        layer = layers.MSDeformAttn(2, 2, 3, dtype=each)
        layer.build((2, 5, 8))
        layer.sampling_offsets.set_weights([normal(8, 24), normal(24)])
        output = layer(*attention_inputs()[:3], spatial_shapes=SHAPES)
        types = [keras.backend.standardize_dtype(tensor.dtype) for tensor in (output, *given[-1])]
        assert types == [layer.compute_dtype, layer.compute_dtype, "float32", "float32"]
    np.testing.assert_array_equal(host(given[0][1]), host(given[-1][1]))


@pytest.mark.parametrize("symbolic", [True, False])
@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"query": (2, 5, 7)}, r"query must have shape \(N, Q, C\), with C a known multiple of the 2 heads"),
        ({"value": (2, 23, 4)}, r"value must have shape \(2, S, 8\), got \(2, 23, 4\)"),
        ({"reference_points": (2, 5, 3, 2)}, r"reference_points must have shape \(N, Q, 2, 2 or 4\)"),
        ({"padding_mask": (2, 5)}, r"padding_mask must have shape \(2, 23\), got \(2, 5\)"),
    ],
)
def test_wrong_inputs_of_attention_are_named(keras, layers, shapes, message, symbolic):
    make = keras.KerasTensor if symbolic else keras.ops.zeros
    shapes = {"query": (2, 5, 8), "reference_points": (2, 5, 2, 2), "value": (2, 23, 8)} | shapes
    with pytest.raises(ValueError, match=f"MSDeformAttn: {message}"):
        layers.MSDeformAttn(2, 2)(**{key: make(shape) for key, shape in shapes.items()}, spatial_shapes=SHAPES)


@pytest.mark.parametrize("form", [list, np.array], ids=["list", "numpy"])
@pytest.mark.parametrize(
    ("shapes", "message"),
    [([(3, 5), (3, 2)], "value must have the 21 pixels"), ([(23, 1)], r"spatial_shapes must have shape \(2, 2\)")],
)
def test_wrong_levels_are_refused_while_a_model_is_built(keras, layers, form, shapes, message):
    inputs = [keras.Input(array.shape[1:]) for array in attention_inputs()[:3]]
    assert layers.MSDeformAttn(2, 2)(*inputs, spatial_shapes=form(SHAPES)).shape == (None, 5, 8)
    with pytest.raises(ValueError, match=f"MSDeformAttn: {message}"):
        layers.MSDeformAttn(2, 2)(*inputs, spatial_shapes=form(shapes))


def test_attention_that_is_frozen_before_it_is_built(layers):
    layer = layers.MSDeformAttn(2, 2, trainable=False)
    layer.build((2, 5, 8))
    assert not layer.trainable_weights and not any(weight.trainable for weight in layer.weights)
    layer.trainable = True
    assert len(layer.trainable_weights) == 8
