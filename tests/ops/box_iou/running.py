"""A way to run the two operators on any engine."""

import numpy as np
import pytest

from tests.support.drawing import run
from tests.support.engines import ENGINES, NUMBA, TRITON, name_of

PORTABLE = next(engine for engine in ENGINES if engine.name == "torch-portable")
each_implementation = pytest.mark.parametrize("engine", [NUMBA, TRITON, PORTABLE], ids=name_of)


def overlaps(engine, operator, boxes1, boxes2, grad_output=None, strides=None, **options):
    """The result, and with a `grad_output` both gradients."""
    arrays = [each if isinstance(each, np.ndarray) else np.float32(each) for each in (boxes1, boxes2)]
    grad_output = None if grad_output is None else np.asarray(grad_output, arrays[0].dtype)
    return run(engine, lambda *a: (operator(*a, backend=engine.backend, **options),), arrays, grad_output, strides)
