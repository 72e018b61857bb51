"""The families' cases, variants included, for tests of PyTorch's machinery. Importing this registers no operator."""

import numpy as np
import pytest
import torch

from tests.support.case import Inputs
from tests.support.every_operator import CASES

each_backend = pytest.mark.parametrize("backend", ["kernel", "portable"])


def each_case(condition=lambda case: True):
    chosen = {name: case for name, case in CASES.items() if condition(case)}
    return pytest.mark.parametrize("case", chosen.values(), ids=chosen)


def tensors(case, device, seed=0, dtype=torch.float32, **sizes):
    """The case's arrays. Those of floats want a gradient."""
    arrays = case.arrays(Inputs(seed, **sizes), dtype=np.float64)
    return {
        name: torch.tensor(array, dtype=dtype, device=device, requires_grad=True)
        if array.dtype.kind == "f"
        else torch.tensor(array, device=device)
        for name, array in arrays.items()
    }


def all_tensors(device, seed=0, **keywords):
    """For `Everything`."""
    return {name: tensors(case, device, seed, **keywords) for name, case in CASES.items()}


def gradients(case, given, results):
    if not case.variables:
        return ()
    variables = [given[name] for name in case.variables]
    return torch.autograd.grad(results[0], variables, results[0].detach().cos(), retain_graph=True)


def step(case, given):
    """Results and gradients."""
    results = case(given)
    return *(result.detach() for result in results), *gradients(case, given, results)


class Everything(torch.nn.Module):
    def forward(self, given):
        return tuple([case(given[name]) for name, case in CASES.items()])


def assert_as_eager(captured, given):
    """For `Everything`, once it is compiled, exported or traced."""
    for (name, case), results in zip(CASES.items(), captured(given), strict=True):
        found, expected = (*results, *gradients(case, given[name], results)), step(case, given[name])
        torch.testing.assert_close(found, expected, msg=lambda message, name=name: f"{name}: {message}")
