"""What only a real GPU can show."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cases import MAXIMUM, POOLINGS, assert_close, problem
from engines import TRITON, name_of, to_torch

import regionops
from regionops.frameworks import settings
from regionops.frameworks.torch import execution

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
each_pooling = pytest.mark.parametrize("pooling", POOLINGS, ids=name_of)


def tensors(seed, map_shape=(2, 64, 30, 40), count=50):
    return [to_torch(array, "cuda") for array in problem(seed, map_shape, (7, 7), 1.0, count=count)]


def step(pooling, maps, boxes, gradient):
    variables = maps.detach().requires_grad_(), boxes.detach().requires_grad_()
    output = pooling(*variables, 7)
    return output.detach(), *torch.autograd.grad(output, variables, gradient, materialize_grads=True)


@each_pooling
def test_threads_on_side_streams(pooling):
    inputs = [tensors(seed) for seed in range(4)]
    expected = [step(pooling, *each) for each in inputs]
    torch.cuda.synchronize()

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            maps, boxes, gradient = inputs[number]
            late = torch.zeros_like(maps)
            torch.cuda._sleep(20_000_000)  # a kernel on any other stream would read the zeros
            late.copy_(maps)
            return all(all(map(torch.equal, step(pooling, late, boxes, gradient), expected[number])) for _ in range(20))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


@each_pooling
def test_new_box_counts_and_image_sizes_load_no_new_kernel(pooling, caplog):
    from regionops.runtime.cuda import compiler

    step(pooling, *tensors(0))
    known = len(compiler._binaries)
    with caplog.at_level(logging.INFO, "regionops.compile"):
        for images, height, width, count in ((1, 16, 32, 1), (3, 17, 5, 2000), (2, 200, 304, 16), (1, 2, 2, 129)):
            step(pooling, *tensors(0, (images, 64, height, width), count))
    assert len(compiler._binaries) == known and not caplog.records


@pytest.mark.parametrize("pooling", [POOLINGS[0], MAXIMUM], ids=name_of)
@pytest.mark.parametrize("map_shape", [(2, 3, 30, 40), (2, 80, 30, 40), (2, 80, 200, 304)], ids=str)
def test_piles_of_boxes_repeat_their_bits(pooling, map_shape):
    """Which of a crowd's programs is the last to finish changes from run to run."""
    maps, boxes, gradient = problem(0, map_shape, (7, 7), 1.0, count=600)
    boxes[100:300], boxes[400:] = (0, 15, 3, 16.5, 4.5), (1, 0, 0, 0, 0)
    gradient /= 100
    first, *others = (TRITON(pooling, maps, boxes, 7, gradient=gradient)[1] for _ in range(10))
    assert_close([first], [pooling.expected(maps, boxes, gradient, 1.0)[1]])
    assert all(first.tobytes() == other.tobytes() for other in others)


def test_a_wrong_image_index_raises_only_on_request(monkeypatch):
    maps, boxes, _ = tensors(0)
    boxes[3, 0] = 7
    assert regionops.roi_align(maps, boxes, 7)[3].isnan().all()
    monkeypatch.setenv("REGIONOPS_CHECK", "1")
    with pytest.raises(ValueError, match=r"boxes\[3, 0\] must be the index of one of the 2 images"):
        regionops.roi_align(maps, boxes, 7)


def test_without_triton_the_portable_path_runs_with_a_warning(monkeypatch):
    maps, boxes, _ = tensors(0)
    expected = regionops.roi_pool(maps, boxes, 7)
    monkeypatch.setattr(execution, "plans", {})
    monkeypatch.setattr(execution, "gpu_obstacle", lambda index: "Triton is not installed")
    monkeypatch.setattr(settings, "_reasons_given", set())
    with pytest.warns(UserWarning, match="portable path: Triton is not installed"):
        assert torch.equal(regionops.roi_pool(maps, boxes, 7), expected)
    with pytest.raises(RuntimeError, match="backend 'kernel' cannot run: Triton is not installed"):
        regionops.roi_pool(maps, boxes, 7, backend="kernel")


def test_jax_needs_no_pytorch_and_no_c_compiler(fresh_process, tmp_path):
    script = """
        import sys
        sys.modules["torch"] = None
        import jax, jax.numpy as jnp, regionops

        def loss(maps):
            return regionops.roi_align(maps, jnp.array([[0.0, 1, 1, 6, 6]]), 2, backend="kernel").sum()

        gradient = jax.jit(jax.grad(loss))(jnp.ones((1, 4, 8, 8)))
        print(gradient.device.platform, round(float(gradient.sum()), 3))
    """
    caches = {"REGIONOPS_CACHE_DIR": str(tmp_path), "TRITON_CACHE_DIR": "/dev/null/triton"}
    assert fresh_process(script, CC="/nonexistent", **caches) == "gpu 16.0"
