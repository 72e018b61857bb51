"""Running out of memory, and not running out of it."""

import gc
import sys
from unittest import mock

import numpy as np
import pytest
import torch

import regionops
from regionops.frameworks.torch import execution
from tests.support.every_step import CALLS_IN_A_STEP, step, tensors
from tests.support.isolation import isolated, mapped_and_resident_bytes, memory_cap
from tests.support.marks import on_linux

pytestmark = on_linux

ROOM = 256 << 20
POOLINGS = [
    regionops.roi_align,
    regionops.roi_pool,
    regionops.prroi_pool,
    regionops.ps_roi_pool,
    regionops.ps_roi_align,
    lambda maps, boxes, size: regionops.deform_ps_roi_pool(maps, boxes, None, size),
    lambda maps, boxes, size: regionops.multiscale_roi_align([maps, maps], boxes, size, (1, 0.5), -1),
]


def calls_with_huge_results(device):
    def ones(*shape):
        return torch.ones(1, device=device).expand(shape)

    boxes = torch.zeros(2**16, 5, device=device)
    for pooling in POOLINGS:
        yield lambda pooling=pooling: pooling(ones(1, 4096, 8, 8), boxes, 2)
    yield lambda: regionops.deform_conv2d(ones(16, 8, 1024, 1024), ones(16, 2, 1024, 1024), ones(32, 8, 1, 1))
    yield lambda: regionops.padded_nms(ones(2, 3, 4), ones(2, 3), 0.5, 2**26)
    yield lambda: regionops.soft_nms(ones(2**26, 4), ones(2**26), max_output=1)
    yield lambda: regionops.proposal(ones(1, 1, 2, 2), ones(1, 4, 2, 2), ones(2, 2, 1, 4), (8, 8), post_nms_top_n=2**26)


def calls_with_huge_scratch():
    """On the CPU. Some fail in the caller's thread, and some in those that help it."""

    def ones(*shape):
        return torch.ones(1).expand(shape)

    boxes = torch.tensor([[0.0, 0, 0, 2**15, 2**15], [1, 0, 0, 2**15, 2**15]])
    for pooling in POOLINGS:
        yield lambda pooling=pooling: pooling(ones(2, 32, 2**15, 2**15), boxes, 2)
    yield lambda: regionops.deform_conv2d(ones(1, 8, 2**15, 2**15), ones(1, 2, 1, 1), ones(4, 8, 1, 1), stride=2**15)
    yield lambda: regionops.padded_nms(ones(2, 2**26, 4), ones(2, 2**26), 0.5, 1)
    yield lambda: regionops.proposal(ones(2, 1, 8192, 8192), ones(2, 4, 8192, 8192), ones(8192, 8192, 1, 4), (8, 8))


@isolated
def test_running_out_of_memory_raises_and_the_next_call_works():
    given = tensors(0, height=60, width=70, count=200)
    expected = step(given)
    with memory_cap(ROOM):
        for call in *calls_with_huge_results("cpu"), *calls_with_huge_scratch():
            with pytest.raises((MemoryError, RuntimeError), match=r"Unable to allocate|can't allocate memory"):
                call()
        assert torch.equal(step(given), expected)


@pytest.mark.gpu
@isolated
def test_running_out_of_gpu_memory_raises_and_the_next_call_works():
    given = tensors(0, "cuda")
    expected = step(given)
    torch.cuda.set_per_process_memory_fraction(ROOM / torch.cuda.get_device_properties(0).total_memory)
    for call in calls_with_huge_results("cuda"):
        with pytest.raises(torch.OutOfMemoryError):
            call()
        assert torch.equal(step(given), expected)


@isolated
def test_ten_thousand_calls_of_changing_shapes_compile_nothing_and_keep_nothing(device):
    random = np.random.default_rng(0)

    def held_after(calls):
        for seed in range(-(-calls // CALLS_IN_A_STEP)):
            images, height, width, count = random.integers((1, 3, 3, 1), (4, 24, 24, 40)).tolist()
            step(tensors(seed, device, images=images, height=height, width=width, count=count))
            assert max(len(execution.plans), len(execution._host_plans)) <= execution._MAX_PLANS
        execution.plans.clear()
        execution._host_plans.clear()
        gc.collect()
        return np.array([mapped_and_resident_bytes()[1], sys.getallocatedblocks(), torch.cuda.memory_allocated()])

    step(tensors(0, device))
    # A kernel that is not yet in memory is first looked for on disk.
    with mock.patch("regionops.runtime.cache.load", side_effect=AssertionError("a new kernel is needed")):
        before = held_after(1500)
        host_bytes, objects, device_bytes = held_after(10_000) - before
    # One object that each call kept would be five times as many. CUDA loads PyTorch's kernels as shapes ask for them.
    assert objects < 2000 and device_bytes == 0, (objects, device_bytes)
    assert host_bytes < (64 if device == "cuda" else 16) << 20, host_bytes
