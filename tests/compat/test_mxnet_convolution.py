"""The stand-in for MXNet's modulated deformable convolution."""

import json
from dataclasses import replace

import numpy as np
import pytest

from regionops.compat.mxnet import ModulatedDeformableConvolution
from tests.ops.deform_conv.cases import PLAIN, problem
from tests.ops.deform_conv.running import assert_close
from tests.support.engines import to_torch
from tests.support.paths import DATA


@pytest.mark.parametrize("name", ["basic", "batch", "groups"])
def test_mxnets_convolution_by_its_own_name(device, name):
    record = np.load(DATA / f"mxnet_modulated_conv_{name}.npz")
    arrays = {key: record[key] for key in ("data", "offset", "mask", "weight", "bias") if key in record}
    if device == "cuda":
        arrays = {key: to_torch(array, device) for key, array in arrays.items()}
    assert_close({"output": ModulatedDeformableConvolution(**arrays, **json.loads(str(record["params"])))}, record)


MXNET_KEYWORDS = {"kernel": (2, 3), "pad": (1, 1), "stride": (), "num_filter": 10, "num_deformable_group": 2}


def test_mxnets_convolution_has_gradients_and_no_slope_at_minus_one():
    case = replace(problem(PLAIN), slope_at_border=False)
    case.offset[:] = 0
    tensors = {name: to_torch(array).requires_grad_() for name, array in case.arrays().items()}
    others = {name: tensor for name, tensor in tensors.items() if name != "input"}
    output = ModulatedDeformableConvolution(tensors["input"], **others, **MXNET_KEYWORDS)
    output.backward(to_torch(case.gradient))
    assert_close({"output": output, **{name: tensor.grad for name, tensor in tensors.items()}}, case.expected())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"num_filter": 5}, ValueError, r"weight must have shape \(5, 6, 2, 3\), got \(10, 6, 2, 3\)"),
        ({"num_group": 2}, ValueError, r"weight must have shape \(10, 3, 2, 3\)"),
        ({"num_group": 4}, ValueError, "num_group must be a positive divisor of the 6 channels, got 4"),
        ({"num_deformable_group": 1}, ValueError, r"offset must have shape \(N, 12, H', W'\)"),
        ({"kernel": None}, TypeError, "kernel must be an integer, got None"),
        ({"bias": None}, TypeError, "bias must be an array unless no_bias is set"),
        ({"mask": None}, TypeError, "mask must be an array"),
        ({"layout": "NHWC"}, ValueError, "layout must be None or 'NCHW'"),
    ],
)
def test_mxnets_convolution_checks_its_keywords_against_the_arrays(change, error, message):
    arrays = problem(PLAIN).arrays()
    with pytest.raises(error, match=f"ModulatedDeformableConvolution: {message}"):
        ModulatedDeformableConvolution(arrays.pop("input"), **arrays | MXNET_KEYWORDS | change)
