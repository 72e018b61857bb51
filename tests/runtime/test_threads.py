"""Ctrl-C, errors and missing threads in the thread pool and the compiler."""

import signal
import threading
from unittest import mock

import pytest

from regionops.runtime.cpu import threads
from regionops.runtime.cpu.jit import kernel

WAIT = 60  # seconds, for what takes a moment unless it never comes


@pytest.mark.parametrize(("presses", "compilations"), [(1, 1), (2, 2)])
@pytest.mark.usefixtures("heeding_ctrl_c")
def test_ctrl_c_waits_for_the_compiler_unless_pressed_twice(monkeypatch, tmp_path, presses, compilations):
    def press_ctrl_c(*_):
        for _ in range(presses if note.call_count == 1 else 0):
            signal.raise_signal(signal.SIGINT)

    double, note = kernel(lambda number: 2 * number), mock.Mock(side_effect=press_ctrl_c)
    monkeypatch.setenv("REGIONOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("regionops.runtime.notice.logger.info", note)
    with pytest.raises(KeyboardInterrupt):
        double(1)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert double(2) == 4 and note.call_count == compilations


def test_shared_jobs_are_each_done_once_and_errors_come_back():
    done = []
    threads.parallel_for(lambda turns: done.extend(job for first, last in turns for job in range(first, last)), 101, 3)
    assert sorted(done) == list(range(101))
    with pytest.raises(ZeroDivisionError):
        threads.parallel_for(lambda turns: [1 / (first - 3) for first, _ in turns], 8, 3)


def test_ctrl_c_while_waiting_for_a_helper_still_waits_for_it():
    joined, finished, close, presses = threading.Event(), threading.Event(), threads._Task.close, [1, 2]
    caller = threading.current_thread()

    def close_unless_pressed(task):
        if presses and presses.pop():
            raise KeyboardInterrupt
        close(task)

    def worker(turns):
        if threading.current_thread() is caller:
            assert joined.wait(WAIT)
            return
        joined.set()
        with pytest.raises(InterruptedError):
            for _ in range(100 * WAIT):
                finished.wait(0.01)
                threads.check_interrupt()
        finished.set()

    with mock.patch.object(threads._Task, "close", close_unless_pressed), pytest.raises(KeyboardInterrupt):
        threads.parallel_for(worker, 2, 2)
    assert finished.is_set()


def test_the_caller_does_all_the_work_if_no_thread_can_start(monkeypatch):
    monkeypatch.setattr(threads, "_pool", threads._Pool())
    monkeypatch.setattr(threading.Thread, "start", mock.Mock(side_effect=RuntimeError("can't start new thread")))
    done = []
    threads.parallel_for(lambda turns: done.extend(job for first, last in turns for job in range(first, last)), 101, 3)
    assert done == list(range(101))
