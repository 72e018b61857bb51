"""A call beyond a limit is refused before it has cost any time or memory."""

from types import SimpleNamespace

import numpy as np
import pytest

import regionops
from tests.support.case import collect
from tests.support.isolation import isolated, memory_cap, time_cap
from tests.support.marks import on_linux

pytestmark = on_linux
LIMITS = collect("LIMITS")


def assert_all_refused(call):
    """`call(function, specs)` calls it on arrays that take no memory."""

    def specs(shapes):
        return [
            SimpleNamespace(shape=each.shape, dtype=each.dtype.name)
            if isinstance(each, np.ndarray)
            else SimpleNamespace(shape=each, dtype="float32")
            for each in shapes
        ]

    # The framework loads what it needs, and starts its threads.
    call(lambda maps, boxes: regionops.roi_pool(maps, boxes, 1, backend="portable"), specs([(1, 1, 1, 1), (1, 5)]))
    with memory_cap(128 << 20), time_cap(20):
        for function, shapes, message in LIMITS:
            with pytest.raises(ValueError, match=message):
                call(function, specs(shapes))


@isolated
def test_numpy_and_pytorch_refuse_at_once():
    import torch

    def in_numpy(function, specs):
        function(*(np.broadcast_to(np.zeros((), spec.dtype), spec.shape) for spec in specs))

    def in_pytorch(function, specs):
        function(*(torch.zeros((), dtype=getattr(torch, spec.dtype)).expand(spec.shape) for spec in specs))

    for call in in_numpy, in_pytorch:
        assert_all_refused(call)


@pytest.mark.jax
@isolated
def test_jax_refuses_at_once():
    import jax

    def in_jax(function, specs):
        jax.eval_shape(function, *(jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in specs))

    assert_all_refused(in_jax)


@pytest.mark.tensorflow
@pytest.mark.slow
@isolated
def test_tensorflow_refuses_at_once():
    import tensorflow as tf

    def trace(function, specs):
        traced = tf.function(lambda *arrays: function(*arrays))
        traced.get_concrete_function(*(tf.TensorSpec(spec.shape, spec.dtype) for spec in specs))

    assert_all_refused(trace)
