import gc
import os
import signal
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest
import torch

# These must be set before Triton, JAX and TensorFlow are imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    # Most programs run once, on tiny arrays. The JAX engines still optimise theirs: see `engines.jit`.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
for variable in "REGIONOPS_BACKEND", "REGIONOPS_CHECK":
    os.environ.pop(variable, None)

# Imports, tracers and compilers make millions of lasting objects, which the collector would search again and again.
GC_THRESHOLD = 100_000
gc.set_threshold(GC_THRESHOLD)

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]

pytest_plugins = ["guards"]


def pytest_addoption(parser):
    parser.addoption(
        "--every-combination", action="store_true", help="also run `long` tests, and what `only` leaves out"
    )
    parser.addoption("--examples", type=int, default=12, help="for each property test; slow engines run a part of them")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--every-combination"):
        config.hook.pytest_deselected(items=[item for item in items if not _is_chosen(item)])
        items[:] = filter(_is_chosen, items)


def _is_chosen(item):
    """An engine that a test's `only` marks name runs just the parameters that one of those marks gives."""
    if item.get_closest_marker("long"):
        return False
    choices = [mark.kwargs for mark in item.iter_markers("only") if item.callspec.params["engine"].name in mark.args]
    return not choices or any(
        all(item.callspec.params[name] in values for name, values in choice.items()) for choice in choices
    )


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.stats.get("passed", [])
    if count := sum(dict(report.user_properties).get("examples", 0) for report in reports):
        terminalreporter.write_line(f"{count} examples passed in the property tests")


@pytest.fixture
def for_all(request, engine):
    """Runs the function that it decorates, `check(draw)`, on the examples of this test and engine."""
    import drawing

    def run(check):
        # Hypothesis spends the first on the simplest values.
        examples = 1 + max(request.config.getoption("--examples") // drawing.cost_of(engine), 1)
        request.node.user_properties.append(("examples", drawing.run_examples(check, examples, request.node.name)))

    return run


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture
def thread_count():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def heeding_ctrl_c():
    """A script's background job ignores it, and so would the commands that such a job starts."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(autouse=True)
def poisoned_host_memory(monkeypatch):
    """Results start as NaN or a wrong index, so that a cell which no kernel writes shows."""
    from regionops.runtime.cpu import memory

    fault_in = memory.fault_in

    def poison(result, thread_count):
        fault_in(result, thread_count)
        memory.as_stored(result).fill(float("nan") if result.itemsize > 2 and result.dtype.kind == "f" else 0x7FFF)

    monkeypatch.setattr(memory, "fault_in", poison)


@pytest.fixture(autouse=True)
def both_ways(monkeypatch):
    """On the CPU small calls work on the maps in place and large ones use slabs. Here they do both, and must agree."""
    from regionops.ops.regions.cpu import in_place, ways
    from regionops.ops.roi_average.cpu import whole_cells
    from regionops.ops.roi_pool import cpu as roi_pool

    def twice(function, written, size_of):
        def run(*arguments):
            if size_of(*arguments) > 10**8:
                function(*arguments)
                return
            before, results = arguments[written].copy(), []
            for choice.is_sparse in True, False:
                arguments[written][...] = before
                function(*arguments)
                results.append(arguments[written].copy())
            del choice.is_sparse
            assert np.array_equal(*results, equal_nan=True)

        return run

    def size_of_averaging(threads, maps, pooled, reading, *_):
        return max(maps.size, reading.reads * pooled.shape[1])

    def size_of_rewarding(threads, maps, gradient, *_):
        return max(maps.size, gradient.size)

    def take_the_chosen(direct, through_slabs, is_sparse, tiles):
        take(direct, through_slabs, getattr(choice, "is_sparse", is_sparse), tiles)

    take, choice = ways.take_the_quicker, threading.local()
    monkeypatch.setattr(ways, "take_the_quicker", take_the_chosen)
    monkeypatch.setattr(in_place, "average", twice(in_place.average, 2, size_of_averaging))
    monkeypatch.setattr(whole_cells, "average", twice(whole_cells.average, 2, size_of_averaging))
    monkeypatch.setattr(in_place, "spread", twice(in_place.spread, 1, size_of_averaging))
    monkeypatch.setattr(roi_pool, "_reward", twice(roi_pool._reward, 1, size_of_rewarding))


@pytest.fixture
def fresh_process():
    """Runs a script in a new interpreter, and returns what it prints."""

    def run(script, **variables):
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [os.path.dirname(__file__), os.getenv("PYTHONPATH")]))
        # Frozen objects are spared the collections at exit.
        prelude = f"import atexit, gc; gc.set_threshold({GC_THRESHOLD}); atexit.register(gc.freeze)\n"
        command = [sys.executable, "-c", prelude + textwrap.dedent(script)]
        done = subprocess.run(command, env=environment | variables, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout.strip()

    return run
