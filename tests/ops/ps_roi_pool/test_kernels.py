"""What the Numba and Triton kernels of position-sensitive pooling must both do."""

import dataclasses

import numpy as np
import pytest
import torch

import regionops
from tests.ops.ps_roi_pool.cases import ADAPTIVE, DEFORM, WIDE, PositionSensitive
from tests.ops.ps_roi_pool.running import cases, check
from tests.support.engines import HAS_GPU, NUMBA, TRITON, each_kernel, from_torch, to_torch
from tests.support.marks import only
from tests.support.strides import REARRANGEMENTS
from tests.support.tolerances import assert_close


@each_kernel
@pytest.mark.parametrize("rearrangement", REARRANGEMENTS)
@only("triton-interpreter", rearrangement=["sliced"])
def test_any_strides(engine, rearrangement):
    arrays, gradient = DEFORM.problem(5, images=1, sides=(3, 4), count=2)
    tensors = [REARRANGEMENTS[rearrangement](to_torch(array, engine.device)) for array in (*arrays, gradient)]
    before = [from_torch(tensor).copy() for tensor in tensors]
    with engine.context():
        output = DEFORM(*(tensor.requires_grad_() for tensor in tensors[:3]), backend="kernel")
        gradients = torch.autograd.grad(output, tensors[:3], tensors[3], materialize_grads=True)
    assert output.is_contiguous()
    assert_close([*map(from_torch, (output, *gradients))], DEFORM.expected(before[:3], before[3]))
    for tensor, original in zip(tensors, before, strict=True):
        np.testing.assert_array_equal(from_torch(tensor), original)


@each_kernel
def test_a_tile_finds_its_items_among_many(engine, monkeypatch):
    """Several splits, more words than a program looks through at once, and more items than one step takes."""
    case, count = WIDE, 400
    if engine is TRITON and not HAS_GPU:
        from regionops.ops.ps_roi_pool.cuda import backward_input

        # Smaller blocks bring the same about with as few items as the interpreter has time for.
        case, count = dataclasses.replace(WIDE, channels=3), 32
        monkeypatch.setattr(backward_input, "_MIN_ITEMS_PER_SPLIT", 96)
        monkeypatch.setitem(backward_input._CONFIGS, 4, backward_input._CONFIGS[4]._replace(words=2, items=16))
    check(engine, case, *case.problem(14, images=3, sides=(3, 4), count=count))


@each_kernel
@pytest.mark.parametrize("channels", [1, 3, 21, 40, 136])
def test_a_few_boxes_on_maps_of_several_tiles(engine, channels):
    """Each of these channel counts has its own tiling on the GPU. The CPU copies only the pixels that it reads."""
    case = PositionSensitive("", regionops.deform_ps_roi_pool, (2, 2), {"sample_per_part": 2}, channels)
    sides = (70, 90) if engine is NUMBA or HAS_GPU else (5, 17) if channels > 32 else (9, 66 if channels > 1 else 34)
    (maps, boxes), gradient = case.problem(15, images=1, sides=sides, count=8)
    boxes[:, 3:] = np.minimum(boxes[:, 3:], boxes[:, 1:3] + 7)
    boxes[0, 1:] = 2 * sides[1] - 9, 2 * sides[0] - 9, 2 * sides[1], 2 * sides[0]
    maps, grad_output = (np.moveaxis(array, 1, 3).copy() for array in (maps, gradient))
    results = case.run(engine, [maps, boxes], grad_output, layout="NHWC")[:2]
    expected = case.expected([np.moveaxis(maps, 3, 1), boxes], gradient)
    assert_close([np.moveaxis(result, 3, 1) for result in results], expected)


@cases(ADAPTIVE, DEFORM, WIDE)
def test_results_repeat_bit_for_bit_whatever_the_thread_count(device, case, thread_count):
    arrays, gradient = case.problem(16, images=1, sides=(90, 70), count=3000)
    runs = []
    for threads in 1, 2, 7:
        thread_count(threads)
        runs.append([result.tobytes() for result in case.run(NUMBA if device == "cpu" else TRITON, arrays, gradient)])
    assert runs[0] == runs[1] == runs[2]
