"""Imports, caches, workers, threads and streams."""

import compileall
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import every_operator
import pytest
import torch
from every_step import step, tensors
from isolation import isolated

import regionops
from regionops.runtime import cache

on_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

# Enough for every operator on maps to use two threads.
LARGE = {"height": 80, "width": 90, "count": 1500}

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


def at_once(function, count):
    """`function(number)` on so many threads, which start together."""
    ready = threading.Barrier(count)

    def run(number):
        ready.wait(60)
        return function(number)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def test_first_calls_from_several_threads_import_one_after_the_other(fresh_process):
    script = """
        import itertools, sys, threading
        from regionops.ops.nms.kernels import NMS
        from regionops.ops.roi_pool.api import ROI_POOL

        importers = []
        sys.addaudithook(lambda event, _: event == "import" and importers.append(threading.current_thread().name))
        loads = (NMS, "cpu"), (ROI_POOL.forward, "cuda"), (ROI_POOL.forward, "portable")
        threads = [threading.Thread(target=getattr, args=load) for load in loads]
        for act in threading.Thread.start, threading.Thread.join:
            list(map(act, threads))
        print(len(list(itertools.groupby(importers))))
    """
    assert fresh_process(script) == "3"


def test_a_child_that_is_forked_while_another_thread_compiles_can_compile(fresh_process):
    script = """
        import os, signal, threading, time
        from regionops.runtime.loading import undisturbed

        def compile_slowly():
            with undisturbed():
                started.set()
                time.sleep(0.3)

        started = threading.Event()
        threading.Thread(target=compile_slowly).start()
        started.wait()
        if not os.fork():
            signal.alarm(20)
            with undisturbed():
                os._exit(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert fresh_process(script) == "7"


def test_a_fork_waits_for_a_compilation_that_logs(fresh_process):
    script = """
        import os, signal, threading, time
        from regionops.runtime.loading import undisturbed
        import logging

        def compile_slowly():
            with undisturbed():
                started.set()
                time.sleep(0.3)
                logging.getLogger("regionops.compile").info("compiling")

        signal.alarm(20)
        started = threading.Event()
        threading.Thread(target=compile_slowly).start()
        started.wait()
        if not os.fork():
            os._exit(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert fresh_process(script) == "7"


def test_a_child_that_is_forked_while_another_thread_waits_for_a_kernel_can_load_it(fresh_process):
    script = """
        import os, signal, threading, time
        from regionops.ops.roi_pool.api import ROI_POOL
        from regionops.runtime.loading import undisturbed

        with undisturbed():
            threading.Thread(target=lambda: ROI_POOL.forward.portable).start()
            time.sleep(0.3)
            child = os.fork()
        if not child:
            signal.alarm(20)
            os._exit(7 * callable(ROI_POOL.forward.portable))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert fresh_process(script) == "7"


def test_ctrl_c_while_the_operators_are_registered_breaks_no_later_call(fresh_process):
    script = """
        import signal, torch, regionops

        def press_ctrl_c(*arguments, **keywords):
            torch.library.register_vmap = register
            signal.raise_signal(signal.SIGINT)
            return register(*arguments, **keywords)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        register, torch.library.register_vmap = torch.library.register_vmap, press_ctrl_c
        maps, boxes = torch.ones(1, 4, 8, 8), torch.tensor([[0.0, 1, 1, 6, 6]])
        try:
            {}
        except KeyboardInterrupt:
            pooled = regionops.roi_pool(maps, boxes, 2)
            print(pooled.equal(torch.ops.regionops.roi_pool(maps, boxes, 2, 2, 1.0, "NCHW", "auto")))
    """
    for first in "regionops.roi_pool(maps, boxes, 2)", "import regionops.torch":
        assert fresh_process(script.format(first)) == "True"


def test_a_child_that_is_forked_during_the_first_call_of_pytorch_can_call(fresh_process):
    script = """
        import os, signal, threading, time, torch, regionops

        def register_slowly(*arguments, **keywords):
            torch.library.register_vmap = register
            started.set()
            time.sleep(0.3)
            return register(*arguments, **keywords)

        def call():
            return len(regionops.to_rois(torch.ones(1, 7, 4)))

        started = threading.Event()
        register, torch.library.register_vmap = torch.library.register_vmap, register_slowly
        threading.Thread(target=call).start()
        started.wait()
        if not os.fork():
            signal.alarm(20)
            os._exit(call())
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert fresh_process(script) == "7"


@pytest.mark.parametrize("form", ["bytecode", "archive"])
def test_releases_without_source_files_do_not_share_kernels(fresh_process, tmp_path, form):
    def fingerprint(name, change):
        package = Path(shutil.copytree(Path(regionops.__file__).parent, tmp_path / name / "regionops"))
        with (package / "ops/roi_pool/cpu/maxima.py").open("a") as source:
            source.write(change)
        if form == "archive":
            path = shutil.make_archive(tmp_path / name, "zip", package.parent)
        else:
            path = str(package.parent)
            compileall.compile_dir(package, ddir="regionops", legacy=True, quiet=1)
            for source in package.rglob("*.py"):
                source.unlink()
        return fresh_process("from regionops.runtime import cache; print(cache._fingerprint())", PYTHONPATH=path)

    assert fingerprint("old", "") == fingerprint("copy", "") != fingerprint("new", "CHANGED = 1")


def test_nothing_is_cached_where_the_modules_cannot_be_listed(monkeypatch, tmp_path):
    monkeypatch.setenv("REGIONOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("pkgutil.iter_modules", lambda *_: [])
    monkeypatch.setattr(cache, "_fingerprint", cache._fingerprint.__wrapped__)
    cache.save("kernel", "key", b"code")
    assert cache.load("kernel", "key") is None and not any(tmp_path.iterdir())


def test_processes_share_a_cold_cache_and_survive_a_damaged_one(fresh_process, tmp_path):
    cache = {"REGIONOPS_CACHE_DIR": str(tmp_path)}
    cold = at_once(lambda _: fresh_process(f"{CALL}\n    call(9, 3, np.asfortranarray)", **cache).splitlines(), 2)
    assert any("compiling take_maxima for the CPU" in lines for lines in cold)
    assert all(lines[-2:] == ["1.0", "1.0"] for lines in cold)
    assert fresh_process(CALL, **cache) == "1.0"
    (stored,) = tmp_path.glob("*/_fill_edges-*")
    stored.write_bytes(stored.read_bytes()[:-100])
    assert fresh_process(CALL, **cache).splitlines() == ["compiling _fill_edges for the CPU", "1.0"]


def test_threads_compile_once_even_if_the_cache_cannot_be_written(fresh_process):
    script = """
        import logging, sys
        from concurrent.futures import ThreadPoolExecutor
        from regionops.runtime.cpu.jit import kernel

        logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(message)s")

        @kernel
        def double(number):
            return 2 * number

        print(sum(ThreadPoolExecutor(8).map(double, range(8))))
    """
    assert fresh_process(script, REGIONOPS_CACHE_DIR="/dev/null/cache") == "compiling double for the CPU\n56"


@on_a_gpu
def test_processes_share_a_cold_gpu_cache_and_survive_a_damaged_one(fresh_process, tmp_path):
    script = """
        import torch, regionops
        maps, boxes = torch.ones(1, 4, 8, 8, device="cuda"), torch.tensor([[0.0, 1, 1, 6, 6]], device="cuda")
        print(regionops.roi_pool(maps, boxes, 2, backend="kernel").mean().item())
    """
    caches = {"REGIONOPS_CACHE_DIR": str(tmp_path / "ours"), "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    assert at_once(lambda _: fresh_process(script, **caches), 4) == ["1.0"] * 4
    for stored in filter(Path.is_file, tmp_path.rglob("*")):
        stored.write_bytes(stored.read_bytes()[: stored.stat().st_size // 2])
    assert fresh_process(script, **caches) == "1.0"


def step_in_worker(seeds):
    # A loader sets one thread, since PyTorch's own do not survive a fork. Ours must.
    with mock.patch.object(torch, "get_num_threads", lambda: 2):
        return step(tensors(seeds[0], **LARGE)).numpy().tobytes()


@isolated
def test_forked_and_spawned_data_loader_workers():
    torch.set_num_threads(1)
    # Start our threads, but not autograd's: beside a GPU, PyTorch would refuse a backward pass in the forked child.
    with mock.patch.object(torch, "get_num_threads", lambda: 2):
        every_operator.results(tensors(0, **LARGE), torch.reshape)
    found = []
    for method, workers in ("fork", 2), ("spawn", 1):
        options = {"num_workers": workers, "multiprocessing_context": method, "timeout": 120}
        found.append(list(torch.utils.data.DataLoader(range(3), collate_fn=step_in_worker, **options)))
    assert found[0] == found[1] == [step_in_worker([seed]) for seed in range(3)]


def test_eight_threads_at_once(device, thread_count):
    thread_count(2)
    inputs = [tensors(seed, device, **LARGE) for seed in range(2)]
    expected = [*map(step, inputs)]
    results = at_once(lambda number: [step(inputs[number % 2]) for _ in range(2)], 8)
    assert all(torch.equal(found, expected[number % 2]) for number, own in enumerate(results) for found in own)


@on_a_gpu
def test_every_operator_stays_on_its_side_cuda_stream():
    inputs = [tensors(seed, "cuda") for seed in range(8)]
    expected = [*map(step, inputs)]
    torch.cuda.synchronize()

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            late = [*map(torch.zeros_like, inputs[number])]
            torch.cuda._sleep(200_000_000)  # a kernel on any other stream would read the zeros
            for target, source in zip(late, inputs[number], strict=True):
                target.copy_(source)
            return torch.equal(step(late), expected[number])

    assert all(at_once(work, 8))
