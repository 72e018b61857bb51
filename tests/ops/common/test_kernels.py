"""The Numba and Triton kernels at the sizes where they change how they cut up their work."""

import numpy as np
import pytest
import torch

import regionops
from tests.ops.common.cases import POOLINGS, each_pooling
from tests.ops.common.pooling import problem
from tests.ops.roi_pool.cases import MAXIMUM
from tests.support.boxes import random_boxes
from tests.support.engines import NUMBA, TRITON, each_kernel, from_torch, name_of, to_torch
from tests.support.marks import only, slow_in_the_interpreter
from tests.support.strides import REARRANGEMENTS
from tests.support.tolerances import assert_close


@each_kernel
@each_pooling
@pytest.mark.parametrize(
    ("map_shape", "output_size"),
    [((1, 1, 1, 1), (2, 2)), ((3, 3, 1, 17), (1, 1)), ((1, 2, 9, 1), (35, 2)), ((1, 141, 5, 6), (9, 8))],
    ids=str,
)
@only("triton-interpreter", map_shape=[(1, 1, 1, 1)])
@only("triton-interpreter", map_shape=[(3, 3, 1, 17)], pooling=[MAXIMUM])
def test_odd_shapes(engine, pooling, map_shape, output_size):
    maps, boxes, gradient = problem(0, map_shape, output_size, 0.5, count=3)
    results = engine(pooling, maps, boxes, output_size, 0.5, gradient=gradient)
    assert_close(results[: 2 if 1 in map_shape[2:] else 3], pooling.expected(maps, boxes, gradient, 0.5))


@each_kernel
@pytest.mark.parametrize("pooling", [POOLINGS[0], MAXIMUM], ids=name_of)
@slow_in_the_interpreter
def test_a_tile_finds_its_boxes_among_many(engine, pooling, monkeypatch):
    """More boxes than a Triton program looks through at once, and more bins on one tile than its queue holds."""
    if engine is TRITON:
        monkeypatch.setattr("regionops.ops.common.cuda.tile_index._MIN_BINS_PER_SPLIT", 10**6)
    maps, boxes, gradient = problem(1, (2, 3, 4, 4), (3, 5), 1.0, count=270)
    if "interpreter" in engine.name:
        if pooling is not MAXIMUM:
            pytest.skip("takes a minute in the interpreter, and finds its bins with the same code")
        boxes[20:240, 0] = -1
    results = engine(
        pooling, maps, boxes, (3, 5), gradient=gradient, **({} if pooling is MAXIMUM else {"box_grad": False})
    )
    assert_close(results[:2], pooling.expected(maps, boxes, gradient, 1.0))


@each_pooling
@pytest.mark.parametrize(("channels", "count"), [(1, 400), (5, 3), (70, 300)])
@only(channels=[1, 5])
@only(pooling=[MAXIMUM])
def test_maps_larger_than_a_slab(device, pooling, channels, count):
    random = np.random.default_rng(2)
    maps, _, gradient = problem(2, (2, channels, 150, 260), (3, 5), 1.0, count=count)
    boxes = random_boxes(random, count, (2, channels, 20, 20), 1.0)
    boxes[:, 1:] += np.tile(random.uniform(0, 1, (count, 2)) * (250, 140), 2)
    results = (NUMBA if device == "cpu" else TRITON)(pooling, maps, boxes, (3, 5), gradient=gradient)
    assert_close(results, pooling.expected(maps, boxes, gradient, 1.0))


@each_pooling
@pytest.mark.parametrize("channels", [3, 130])
def test_results_repeat_bit_for_bit_whatever_the_thread_count(device, pooling, channels, thread_count):
    maps, boxes, gradient = problem(3, (1, channels, 90, 70), (7, 7), 1.0, count=900)
    runs = []
    for threads in 1, 2, 7:
        thread_count(threads)
        results = (NUMBA if device == "cpu" else TRITON)(pooling, maps, boxes, 7, gradient=gradient)
        runs.append([result.tobytes() for result in results])
    assert runs[0] == runs[1] == runs[2]


@each_kernel
@each_pooling
@pytest.mark.parametrize("rearrangement", REARRANGEMENTS)
@only("triton-interpreter", rearrangement=["sliced"], pooling=["align-2-aligned", "maximum"])
def test_any_strides(engine, pooling, rearrangement):
    arrays = problem(5, (2, 16, 6, 9), (3, 5), 1.0)
    maps, boxes, gradient = (REARRANGEMENTS[rearrangement](to_torch(array, engine.device)) for array in arrays)
    before = [from_torch(tensor).copy() for tensor in (maps, boxes, gradient)]
    with engine.context():
        output = pooling(maps.requires_grad_(), boxes.requires_grad_(), (3, 5), backend="kernel")
        gradients = torch.autograd.grad(output, (maps, boxes), gradient, materialize_grads=True)
    assert output.is_contiguous()
    assert_close([*map(from_torch, (output, *gradients))], pooling.expected(*before, 1.0))
    for tensor, original in zip((maps, boxes, gradient), before, strict=True):
        np.testing.assert_array_equal(from_torch(tensor), original)


@pytest.mark.parametrize("operator", [regionops.roi_align, regionops.prroi_pool, regionops.ps_roi_align])
def test_the_mean_of_a_million_pixels_keeps_its_digits(device, operator):
    maps, boxes = torch.ones(1, 1, 1002, 1002, device=device), torch.tensor([[0.0, 1, 1, 1001, 1001]], device=device)
    # Each of the two sums has a thousand equal terms, whose roundings may all go one way.
    assert abs(operator(maps, boxes, 1).item() - 1) < 2 * 1000 * 2**-25
