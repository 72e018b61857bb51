"""Fixtures for the tests that are parametrised over several pooling families."""

import numpy as np
import pytest
import torch

from tests.support.marks import needing


def _jax(array):
    import jax

    return jax.device_put(array, jax.devices("cpu")[0])


def _tensorflow(array):
    import tensorflow as tf

    return tf.constant(array)


FRAMEWORKS = {"numpy": np.asarray, "torch": torch.tensor, "jax": _jax, "tensorflow": _tensorflow}


@pytest.fixture(params=["numpy", "torch", needing("jax"), needing("tensorflow")])
def convert(request):
    return FRAMEWORKS[request.param]


@pytest.fixture(autouse=True)
def always_both_ways(both_ways):
    """See `tests/support/strategies.py`."""
