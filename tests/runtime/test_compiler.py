"""Which GPU kernels a call waits for, and what becomes of the others."""

import threading
from types import SimpleNamespace

import pytest

from regionops.runtime import background
from regionops.runtime.cuda import compiler, targets, versions
from regionops.runtime.cuda.lowering import Binary, KernelError
from regionops.runtime.cuda.recipe import Launch
from tests.support.marks import on_posix
from tests.support.recording import wait_for_background

pytestmark = pytest.mark.triton

WAIT = 60  # seconds, for what takes a moment unless it never comes


def launch(name):
    return Launch(SimpleNamespace(__module__=__name__, __name__=name), 1, 4, (), (), (), False, 0)


def names(binaries):
    return [binary.name for binary in binaries]


@pytest.fixture
def triton(monkeypatch, tmp_path):
    """Lists the kernels that are compiled, and calls `during[name]` meanwhile."""

    def lowering(launch, capability):
        def finish():
            triton.compiled.append(name := launch.kernel.__name__)
            triton.during.get(name, lambda: None)()
            return Binary(name, b"", 128, 0, True)

        return SimpleNamespace(finish=finish)

    triton = SimpleNamespace(compiled=[], during={})
    monkeypatch.setenv("REGIONOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setattr(compiler, "_compilations", {})
    monkeypatch.setattr(compiler, "Lowering", lowering)
    yield triton
    wait_for_background()


def test_a_calls_kernels_are_compiled_side_by_side_and_once_each(triton):
    both = threading.Barrier(2, timeout=WAIT)
    triton.during = {"first": both.wait, "second": both.wait}
    assert names(compiler.build([*map(launch, ["first", "second", "first"])], 90)) == ["first", "second", "first"]
    assert sorted(triton.compiled) == ["first", "second"]


def test_a_call_does_not_wait_for_the_kernels_of_other_sizes(triton):
    has_returned, outcomes = threading.Event(), []
    triton.during["large"] = lambda: outcomes.append(has_returned.wait(WAIT))
    assert names(compiler.build([launch("small")], 90, other_sizes=[launch("large")])) == ["small"]
    has_returned.set()
    assert names(compiler.build([launch("large")], 90)) == ["large"]
    wait_for_background()
    assert outcomes == [True] and sorted(triton.compiled) == ["large", "small"]


def test_a_backward_pass_is_started_only_by_a_call_that_has_to_compile(triton):
    both, has_returned = threading.Barrier(2, timeout=WAIT), threading.Event()
    triton.during = {"forward": both.wait, "backward": lambda: (both.wait(), has_returned.wait(WAIT))}
    for name in "backward", "another backward":
        assert names(compiler.build([launch("forward")], 90, backward=lambda _, name=name: [launch(name)])) == [
            "forward"
        ]
    has_returned.set()
    assert names(compiler.build([launch("backward")], 90)) == ["backward"]
    assert sorted(triton.compiled) == ["backward", "forward"]


def test_kernels_from_the_background_are_on_the_disk_for_the_next_process(triton):
    compiler.build([launch("small")], 90, other_sizes=[launch("large")])
    wait_for_background()
    compiler._compilations.clear()
    assert names(compiler.build([launch("large"), launch("small")], 90)) == ["large", "small"]
    assert len(triton.compiled) == 2


def test_a_failure_counts_only_once_a_call_needs_the_kernel(triton):
    triton.during = dict.fromkeys(["unlucky", "broken"], lambda: 1 / 0)
    assert names(compiler.build([launch("small")], 90, other_sizes=map(launch, triton.during))) == ["small"]
    wait_for_background()
    del triton.during["unlucky"]
    assert names(compiler.build([launch("unlucky")], 90)) == ["unlucky"]
    attempts = []
    for _ in range(2):
        with pytest.raises(KernelError, match="cannot compile broken for sm_90: division by zero") as raised:
            compiler.build([launch("broken")], 90)
        attempts.append(len(triton.compiled))
    assert attempts[0] == attempts[1] and isinstance(raised.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize(("variable", "value"), [("DISABLE_PTXAS_OPT", "1"), ("TRITON_OVERRIDE_ARCH", "sm75")])
def test_kernels_from_a_debugging_run_are_kept_apart(triton, monkeypatch, variable, value):
    compiler.build([launch("small")], 90)
    compiler._compilations.clear()
    monkeypatch.setenv(variable, value)
    compiler.build([launch("small")], 90)
    assert triton.compiled == ["small", "small"]


def test_the_threads_of_the_background_outlive_their_jobs():
    """A fork that meets one as it ends leaves the child with a lock of MLIR's held, and it hangs at its exit."""
    workers = []
    for _ in range(3):
        background.submit(lambda: workers.append(threading.current_thread()))
    wait_for_background()
    workers[0].join(0.2)
    assert [worker.is_alive() for worker in workers] == [True] * 3


@on_posix
def test_ctrl_c_neither_cuts_a_forks_wait_short_nor_gets_lost(fresh_process):
    printed = fresh_process("""
        import os, signal, threading, time
        from regionops.runtime import background

        def job():
            has_begun.set()
            while not background._gate.locked():
                time.sleep(0.01)
            for _ in range(2):
                time.sleep(0.2)
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.2)
            has_ended.set()

        signal.signal(signal.SIGINT, signal.default_int_handler)
        has_begun, has_ended = threading.Event(), threading.Event()
        background.submit(job)
        has_begun.wait()
        try:
            if not os.fork():
                os._exit(0 if has_ended.is_set() else 1)
            time.sleep(60)
        except KeyboardInterrupt:
            print("interrupted", os.wait()[1])
    """)
    assert printed == "interrupted 0"


@on_posix
def test_a_process_may_fork_and_end_while_triton_works_in_the_background(fresh_process, tmp_path):
    script = """
        import os
        from regionops.ops.nms.op import UPRIGHT
        from regionops.ops.nms.shapes import NmsOptions
        from regionops.runtime.cuda import compiler
        from regionops.runtime.cuda.recipe import dense
        from regionops.runtime.spec import Spec

        options, arrays = NmsOptions(0.5, None, None, 0), [Spec((9, 4), "float32"), Spec((9,), "float32")]
        outputs = UPRIGHT.plain.output_specs(options, arrays)
        launches = UPRIGHT.plain.record(options, [*map(dense, arrays)], (), outputs).launches
        compiler.build(launches[:1], 90, other_sizes=launches[1:])
        if child := os.fork():
            print(os.waitpid(child, 0)[1])
            compiler.build([], 80, other_sizes=launches)
        else:
            print(all(binary.cubin for binary in compiler.build(launches, 90)))
    """
    assert fresh_process(script, REGIONOPS_CACHE_DIR=str(tmp_path)).split() == ["True", "0"]


def test_an_old_triton_is_named_with_what_to_install(monkeypatch):
    monkeypatch.setattr(versions, "installed", lambda: (3, 1))
    assert "is too old; install Triton 3.4 or later" in targets.unavailable_reason(90)


def test_a_triton_that_cannot_be_imported_is_named_too(fresh_process, tmp_path):
    """Old releases import setuptools, which an environment may lack."""
    (tmp_path / "triton.py").write_text("import a_missing_module")
    printed = fresh_process(f"""
        import sys
        from regionops.runtime.cuda import targets

        sys.path.insert(0, {str(tmp_path)!r})
        print(targets.unavailable_reason(90))
    """)
    assert printed.startswith("Triton cannot be imported (No module named 'a_missing_module'); install Triton 3.4")


def test_kernels_without_their_source_are_unavailable(fresh_process):
    """As in a frozen program."""
    printed = fresh_process("""
        import inspect, triton
        from unittest import mock
        from regionops.runtime.cuda import targets

        with mock.patch.object(inspect, "findsource", side_effect=OSError("could not get source code")):
            print(targets.unavailable_reason(90))
    """)
    assert printed.startswith("Triton cannot read the kernels' source")
