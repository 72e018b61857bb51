"""Tensors for the tests of several pooling families in PyTorch."""

from tests.ops.common.pooling import problem
from tests.support.engines import to_torch


def tensors(device, dtype="float32", map_shape=(2, 3, 6, 7), count=4):
    maps, boxes, gradient = (to_torch(array, device) for array in problem(0, map_shape, (3, 2), 0.5, dtype, count))
    return maps.requires_grad_(), boxes, gradient
