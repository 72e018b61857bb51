"""What deformable convolution refuses."""

import numpy as np
import pytest
import torch

from regionops.ops.deform_conv.api import deform_conv2d
from tests.ops.deform_conv.cases import PLAIN, problem
from tests.support.engines import to_torch

CASE = problem(PLAIN)


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"stride": 0}, ValueError, r"stride must be between 1 and \d+ on both axes, got \(0, 0\)"),
        ({"padding": (1, -1)}, ValueError, r"padding must be between 0 and \d+ on both axes, got \(1, -1\)"),
        ({"dilation": 0}, ValueError, "dilation must be between 1"),
        ({"stride": (1, 1, 1)}, ValueError, r"stride must be an integer or \(height, width\)"),
        ({"stride": 1.0}, TypeError, "stride must be an integer, got 1.0"),
        ({"padding": "same"}, TypeError, "padding must be an integer, got 'same'"),
        ({"layout": "CHWN"}, ValueError, "layout must be 'NCHW' or 'NHWC'"),
        ({"backend": "fast"}, ValueError, "backend must be 'kernel' or 'portable'"),
        ({"input": zeros(6, 5, 6)}, ValueError, r"input must have shape \(N, C, H, W\), got \(6, 5, 6\)"),
        ({"dilation": 9}, ValueError, "input must .* cover the dilated 2×3 kernel"),
        ({"weight": zeros(10, 4, 2, 3)}, ValueError, r"weight .* groups divides both 6 and O, got \(10, 4, 2, 3\)"),
        ({"weight": zeros(10, 2, 2, 3)}, ValueError, "weight .* groups divides both 6 and O"),
        ({"weight": zeros(10, 6, 6)}, ValueError, "weight must have shape"),
        ({"bias": zeros(9)}, ValueError, r"bias must have shape \(10,\), got \(9,\)"),
        ({"bias": zeros(0)}, ValueError, "bias must be None if there is none"),
        ({"offset": zeros(2, 24, 5, 6)}, ValueError, r"offset must have shape \(2, 12 × offset groups, 6, 6\)"),
        ({"offset": zeros(1, 24, 6, 6)}, ValueError, r"offset must have shape \(2, 12 × offset groups, 6, 6\)"),
        ({"offset": zeros(2, 25, 6, 6)}, ValueError, r"offset must have shape .* got \(2, 25, 6, 6\)"),
        ({"offset": zeros(2, 48, 6, 6)}, ValueError, "offset .* offset groups divide the 6 channels"),
        ({"mask": zeros(2, 6, 6, 6)}, ValueError, r"mask must have shape \(2, 12, 6, 6\), got \(2, 6, 6, 6\)"),
        ({"input": zeros(2, 6, 5, 6, dtype="int32")}, TypeError, "input must be float32, .* got int32"),
        ({"weight": zeros(10, 6, 2, 3, dtype="float64")}, TypeError, "weight must be float32 like input, got float64"),
        ({"bias": zeros(10, dtype="float16")}, TypeError, "bias must be float32 like input, got float16"),
        ({"offset": zeros(2, 24, 6, 6, dtype="complex64")}, TypeError, "offset must hold real numbers"),
        ({"mask": [1.0]}, TypeError, "mask must be a .* array like input, got builtins.list"),
    ],
)
def test_errors(convert, change, error, message):
    arguments = CASE.arrays() | {"padding": 1} | change
    arguments = {name: convert(value) if isinstance(value, np.ndarray) else value for name, value in arguments.items()}
    with pytest.raises(error, match=f"^deform_conv2d: {message}"):
        deform_conv2d(**arguments)


def test_tensors_on_different_devices():
    tensors = CASE.map(to_torch).map(lambda tensor: tensor.to("meta"), ["weight"])
    with pytest.raises(ValueError, match="weight must be on the device of input, cpu, got meta"):
        CASE.call(**tensors.arrays())
