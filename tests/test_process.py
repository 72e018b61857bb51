"""Imports, caches, threads and forks."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cases import problem

import regionops
from regionops.runtime.cpu import threads

CALL = """
    import logging, sys
    import numpy as np, regionops

    logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(message)s")

    def call(height=8, count=1, form=np.asarray):
        maps, boxes = np.ones((1, 4, height, 8), "f4"), np.tile(np.float32([0, 1, 1, 6, 6]), (count, 1))
        print(regionops.roi_pool(form(maps), form(boxes), 2).mean())

    call()
"""


def test_importing_loads_no_framework_and_no_compiler(fresh_process):
    script = "import sys, regionops; print({'torch', 'jax', 'tensorflow', 'numba', 'triton'} & set(sys.modules))"
    assert fresh_process(script) == "set()"


def test_a_cpu_call_in_pytorch_loads_no_triton_and_no_dynamo(fresh_process):
    script = """
        import sys, torch, regionops
        regionops.roi_align(torch.ones(1, 4, 8, 8, requires_grad=True), torch.zeros(1, 5), 2).sum().backward()
        print({'jax', 'tensorflow', 'triton', 'torch._dynamo'} & set(sys.modules))
    """
    assert fresh_process(script) == "set()"


def test_kernels_compile_once_and_survive_a_damaged_cache(fresh_process, tmp_path):
    cache = {"REGIONOPS_CACHE_DIR": str(tmp_path)}
    cold = fresh_process(f"{CALL}\n    call(9, 3, np.asfortranarray)", **cache).splitlines()
    assert "compiling take_maxima for the CPU" in cold and cold[-2:] == ["1.0", "1.0"]
    assert fresh_process(CALL, **cache) == "1.0"
    (stored,) = tmp_path.glob("*/_fill_edges-*")
    stored.write_bytes(stored.read_bytes()[:-100])
    assert fresh_process(CALL, **cache).splitlines() == ["compiling _fill_edges for the CPU", "1.0"]


def test_a_cache_that_cannot_be_written_only_costs_time(fresh_process):
    assert fresh_process(CALL, REGIONOPS_CACHE_DIR="/dev/null/cache").endswith("1.0")


def test_forked_data_loader_workers(fresh_process):
    script = """
        import torch, regionops

        maps, boxes = torch.randn(1, 128, 64, 64), torch.tensor([[0.0, 1, 1, 60, 60]]).repeat(50, 1)

        def pool(_):
            return regionops.roi_align(maps.numpy(), boxes.numpy(), 7).tobytes()

        expected = pool(None)  # starts the parent's threads
        loader = torch.utils.data.DataLoader(
            range(4), collate_fn=pool, num_workers=2, multiprocessing_context="fork", timeout=120
        )
        print([result == expected for result in loader])
    """
    assert fresh_process(script, OMP_NUM_THREADS="2") == str([True] * 4)


def test_many_callers_at_once():
    inputs = [problem(seed, (1, 128, 40, 40), (7, 7), 1.0, count=100)[:2] for seed in range(8)]
    expected = [regionops.prroi_pool(*each, 7) for each in inputs]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda each: regionops.prroi_pool(*each, 7), inputs * 5))
    assert all(map(np.array_equal, results, expected * 5))


def test_shared_jobs_are_each_done_once_and_errors_come_back():
    done = []
    threads.share(lambda turns: done.extend(job for first, last in turns for job in range(first, last)), 101, 3)
    assert sorted(done) == list(range(101))
    with pytest.raises(ZeroDivisionError):
        threads.share(lambda turns: [1 / (first - 3) for first, _ in turns], 8, 3)
