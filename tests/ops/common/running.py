"""Ways to run the pooling operators that tests of several families share."""

import functools

import pytest

from tests.ops.common.pooling import problem
from tests.support.engines import to_torch


def tensors(device, dtype="float32", map_shape=(2, 3, 6, 7), count=4):
    maps, boxes, gradient = (to_torch(array, device) for array in problem(0, map_shape, (3, 2), 0.5, dtype, count))
    return maps.requires_grad_(), boxes, gradient


# These two take seconds to compile each case, from the portable code that NumPy and PyTorch run on all cases.
# So they share out the cases of a test between them.
in_portable_jax = functools.partial(pytest.mark.only, "jax-portable")
in_tensorflow_xla = functools.partial(pytest.mark.only, "tensorflow-xla")
