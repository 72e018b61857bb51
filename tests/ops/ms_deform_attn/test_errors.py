"""What deformable attention refuses."""

import numpy as np
import pytest
import torch

from regionops import ms_deform_attn
from tests.ops.ms_deform_attn.cases import SHAPES, problem

CASE = problem()
ARGUMENTS = {
    "value": CASE.value,
    "spatial_shapes": SHAPES,
    "sampling_locations": CASE.locations,
    "attention_weights": CASE.weights,
}


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"value": zeros(2, 23, 8)}, ValueError, r"value must have shape \(N, S, heads, channels\), got \(2, 23, 8\)"),
        ({"value": zeros(23)}, ValueError, "value must have shape"),
        (
            {"value": zeros(2, 24, 2, 4)},
            ValueError,
            "value must have the 23 pixels that spatial_shapes add up to, got 24",
        ),
        ({"value": zeros(2, 23, 2, 4, dtype="int32")}, TypeError, "value must be float32, .* got int32"),
        ({"value": [1.0]}, TypeError, "value must be a NumPy, PyTorch, JAX or TensorFlow array"),
        ({"spatial_shapes": np.array([(3, 5), (3, 2)])}, ValueError, "value must have the 21 pixels"),
        ({"spatial_shapes": [(-3, -5), (4, 2)]}, ValueError, r"each side .* between 1 and 1048576, got \[\(-3, -5\)"),
        ({"spatial_shapes": [(23, 1), (0, 2)]}, ValueError, "each side in spatial_shapes must be between 1"),
        ({"spatial_shapes": [(2**70, 1), (4, 2)]}, ValueError, "each side in spatial_shapes must be between 1"),
        ({"spatial_shapes": [(3.0, 5), (4, 2)]}, TypeError, "each side in spatial_shapes must be an integer, got 3.0"),
        (
            {"spatial_shapes": [(True, 15), (4, 2)]},
            TypeError,
            "each side in spatial_shapes must be an integer, got True",
        ),
        ({"spatial_shapes": np.float32(SHAPES)}, TypeError, "spatial_shapes must hold integers, got float32"),
        (
            {"spatial_shapes": np.array([23, 1])},
            ValueError,
            r"spatial_shapes must have shape \(levels, 2\), got \(2,\)",
        ),
        ({"spatial_shapes": zeros(2, 3, dtype=int)}, ValueError, r"spatial_shapes must have shape \(levels, 2\)"),
        (
            {"spatial_shapes": (23, 1)},
            TypeError,
            r"spatial_shapes must be a list of \(height, width\), .* got \(23, 1\)",
        ),
        ({"spatial_shapes": [(1, 3, 5), (1, 4, 2)]}, TypeError, "spatial_shapes must be a list of"),
        ({"spatial_shapes": []}, TypeError, "spatial_shapes must be a list of"),
        ({"spatial_shapes": None}, TypeError, "spatial_shapes must be a list of .* got None"),
        ({"spatial_shapes": [(23, 1)]}, ValueError, r"sampling_locations must have shape \(2, Q, 2, 1, 2, 2\)"),
        ({"sampling_locations": zeros(1, 3, 2, 2, 2, 2)}, ValueError, r"sampling_locations must have shape \(2, Q, 2,"),
        (
            {"sampling_locations": zeros(2, 3, 2, 2, 2, 3)},
            ValueError,
            r"sampling_locations .* got \(2, 3, 2, 2, 2, 3\)",
        ),
        ({"sampling_locations": zeros(2, 3, 2, 4, 2)}, ValueError, "sampling_locations .* unless points_per_level"),
        (
            {"sampling_locations": [0.5]},
            TypeError,
            "sampling_locations must be a .* array like value, got builtins.list",
        ),
        ({"attention_weights": zeros(2, 3, 2, 4)}, ValueError, r"attention_weights must have shape \(2, 3, 2, 2, 2\)"),
        ({"attention_weights": zeros(2, 3, 2, 2, 2, dtype="complex64")}, TypeError, "attention_weights must hold real"),
        ({"points_per_level": (2, 2)}, ValueError, r"sampling_locations must have shape \(2, Q, 2, 4, 2\)"),
        ({"points_per_level": (4,)}, ValueError, "points_per_level must have a count for each of the 2 levels"),
        ({"points_per_level": (5, -1)}, ValueError, r"points_per_level must not be negative, got \(5, -1\)"),
        ({"points_per_level": (2.0, 2)}, TypeError, "points_per_level must be an integer, got 2.0"),
        ({"points_per_level": 2}, TypeError, "points_per_level must list a count for each level, got 2"),
        ({"points_per_level": []}, TypeError, "points_per_level must list a count for each level"),
        ({"mode": "nearest"}, ValueError, "mode must be 'bilinear' or 'discrete', got 'nearest'"),
        ({"mode": None}, TypeError, "mode must be 'bilinear' or 'discrete', got None"),
        ({"backend": "fast"}, ValueError, "backend must be 'kernel' or 'portable'"),
    ],
)
def test_errors(convert, change, error, message):
    arguments = {
        name: convert(each) if isinstance(each, np.ndarray) else each for name, each in (ARGUMENTS | change).items()
    }
    with pytest.raises(error, match=f"^ms_deform_attn: {message}"):
        ms_deform_attn(**arguments)


@pytest.mark.parametrize("name", ["spatial_shapes", "sampling_locations", "attention_weights"])
def test_tensors_on_different_devices(name):
    tensors = {name: torch.tensor(each) for name, each in ARGUMENTS.items()}
    with pytest.raises(ValueError, match=f"{name} must be on the device of value, cpu, got meta"):
        ms_deform_attn(**tensors | {name: tensors[name].to("meta")})
