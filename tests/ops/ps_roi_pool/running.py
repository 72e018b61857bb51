"""Ways to run position-sensitive pooling that its tests share."""

import pytest
import torch

from tests.support.engines import name_of, to_torch
from tests.support.tolerances import assert_close


def cases(*chosen):
    return pytest.mark.parametrize("case", chosen, ids=name_of)


def check(engine, case, arrays, gradient):
    assert_close(case.run(engine, arrays, gradient), case.expected(arrays, gradient))


def tensors(case, device, seed=0, **keywords):
    """The operator's arrays, of which all but the boxes want a gradient, and an upstream gradient."""
    arrays, gradient = case.problem(seed, **keywords)
    return [to_torch(array, device).requires_grad_(array.ndim == 4) for array in arrays], to_torch(gradient, device)


def step(case, arrays, gradient):
    arrays = [array.detach().requires_grad_(array.ndim == 4) for array in arrays]
    output = case(*arrays)
    return output.detach(), *torch.autograd.grad(output, arrays[::2], gradient)
