"""The way to run deformable attention on any engine."""

from unittest import mock

import numpy as np
import torch

from regionops.frameworks import framework_of
from regionops.frameworks.base import Framework
from tests.support import drawing
from tests.support.tolerances import assert_close


def run(engine, problem):
    """What `Problem.expected` gives, or from an engine with no gradients the output alone."""
    return drawing.run(
        engine, lambda *arrays: (problem.call(*arrays, backend=engine.backend),), problem.arrays, problem.gradient
    )


def run_unchecked(engine, problem, shapes):
    """With an array of shapes that the call cannot read, as on a GPU."""

    def function(value, *samples):
        if torch.is_tensor(value):
            array = torch.tensor(shapes, device=value.device)
        else:
            array = framework_of("ms_deform_attn", "value", value).adopt(shapes)
        return (problem.call(value, *samples, backend=engine.backend, shapes=array),)

    with mock.patch.object(Framework, "peek_list", return_value=None):
        return drawing.run(engine, function, problem.arrays, problem.gradient)


def assert_as_the_reference(engine, problem):
    results = run(engine, problem)
    types = [np.dtype(array.dtype) for array in (problem.value, *problem.arrays)]
    assert [result.dtype for result in results] == types[: 4 if engine.has_gradients else 1]
    assert_close(results, problem.expected())
    return results
