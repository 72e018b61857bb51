import gc
import os
import signal
import subprocess
import sys
import textwrap

import pytest
import torch

from tests.support.paths import ROOT
from tests.support.versions import is_older

HAS_GPU = torch.cuda.is_available()

# These must be set before Triton, JAX and TensorFlow are imported.
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    # Most programs run once, on tiny arrays. The JAX engines still optimise theirs: see `engines.jit`.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
for variable in "REGIONOPS_BACKEND", "REGIONOPS_CHECK":
    os.environ.pop(variable, None)

# Imports, tracers and compilers make millions of lasting objects, which the collector would search again and again.
GC_THRESHOLD = 100_000
gc.set_threshold(GC_THRESHOLD)

DEVICES = ["cpu", *([pytest.param("cuda", marks=pytest.mark.gpu)] if HAS_GPU else [])]

pytest_plugins = ["tests.support.guards", "tests.support.older_gpus", "tests.support.strategies"]


def pytest_addoption(parser):
    parser.addoption("--every-combination", action="store_true", help="also run the tests marked `slow`")
    parser.addoption("--examples", type=int, default=12, help="for each property test; slow engines run a part of them")


@pytest.hookimpl(tryfirst=True)  # before `-m` looks at the markers
def pytest_collection_modifyitems(config, items):
    for item in items:
        _mark(item)
    if not config.getoption("--every-combination") and "slow" not in config.getoption("markexpr"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def _mark(item):
    """Add the markers that follow from a test's parameters and from the machine."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    for name in getattr(parameters.get("engine"), "markers", ()):
        item.add_marker(name)
    if _is_left_out(list(item.iter_markers("only")), parameters):
        item.add_marker("slow")
    if HAS_GPU and item.get_closest_marker("triton"):
        item.add_marker("gpu")
    if not HAS_GPU and item.get_closest_marker("gpu"):
        item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


def _is_left_out(marks, parameters):
    """Whether a test's `only` marks leave these parameters to the slow run.

    `only("jax", dtype=[...])` gives the values that this engine runs by default, and `only(seed=[...])` those that
    any engine does. Several marks for the same engines add up. A value that has a name may be given by it.
    An engine that `is_slow` runs nothing by default unless a mark names it.
    """

    def allows(mark):
        chosen = ((parameters[name], values) for name, values in mark.kwargs.items())
        return all(value in values or getattr(value, "name", value) in values for value, values in chosen)

    for_this_engine = [mark for mark in marks if mark.args and parameters["engine"].name in mark.args]
    for_any_engine = [mark for mark in marks if not mark.args]
    if not for_this_engine and getattr(parameters.get("engine"), "is_slow", False):
        return True
    return any(group and not any(map(allows, group)) for group in (for_this_engine, for_any_engine))


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.stats.get("passed", [])
    if count := sum(dict(report.user_properties).get("examples", 0) for report in reports):
        terminalreporter.write_line(f"{count} examples passed in the property tests")


@pytest.fixture
def for_all(request, engine):
    """Runs the function that it decorates, `check(draw)`, on the examples of this test and engine."""
    from tests.support import drawing

    def run(check):
        # Hypothesis spends the first on the simplest values.
        examples = 1 + max(request.config.getoption("--examples") // drawing.cost_of(engine), 1)
        request.node.user_properties.append(("examples", drawing.run_examples(check, examples, request.node.name)))

    return run


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture
def tf():
    import tensorflow

    return tensorflow


@pytest.fixture
def kernels_run(monkeypatch):
    """Lists the operators whose Numba kernels run."""
    from regionops.core.primitive import Primitive

    ran, run = [], Primitive.run_cpu
    monkeypatch.setattr(Primitive, "run_cpu", lambda *a: ran.append(a[0].operator) or run(*a))
    return ran


@pytest.fixture
def thread_count():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def varying_lengths():
    """Lets a compiled graph hold lengths that depend on the data, as `fullgraph=True` does from PyTorch 2.10 on."""
    settings = ["capture_scalar_outputs", "capture_dynamic_output_shape_ops"] if is_older("torch", "2.10") else []
    with torch._dynamo.config.patch(dict.fromkeys(settings, True)):
        yield


@pytest.fixture
def heeding_ctrl_c():
    """A script's background job ignores it, and so would the commands that such a job starts."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(autouse=True)
def poisoned_host_memory(monkeypatch):
    """Results start as NaN or a wrong index, so that an element which no kernel writes shows."""
    from regionops.runtime.cpu import memory

    fault_in = memory.fault_in

    def poison(result, thread_count):
        fault_in(result, thread_count)
        memory.as_stored(result).fill(float("nan") if result.itemsize > 2 and result.dtype.kind == "f" else 0x7FFF)

    monkeypatch.setattr(memory, "fault_in", poison)


@pytest.fixture
def fresh_process():
    """Runs a script in a new interpreter, and returns what it prints."""

    def run(script, **variables):
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
        # Frozen objects are spared the collections at exit.
        prelude = f"import atexit, gc; gc.set_threshold({GC_THRESHOLD}); atexit.register(gc.freeze)\n"
        command = [sys.executable, "-c", prelude + textwrap.dedent(script)]
        done = subprocess.run(command, env=environment | variables, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout.strip()

    return run
