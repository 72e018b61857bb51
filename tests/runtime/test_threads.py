"""Ctrl-C, errors and missing threads in the middle of a call on the CPU."""

import signal
import threading
from unittest import mock

import pytest
import torch
from every_step import step, tensors
from isolation import isolated, on_linux

import regionops
from regionops.runtime.cpu import threads
from regionops.runtime.cpu.jit import kernel

CALL = kernel.__call__.__code__
WAIT = 60  # seconds, for what takes a moment unless it never comes


def long_calls():
    """By the kernels in which each spends ten seconds or more. The types and widths are those of `step`."""

    def ones(*shape):
        return torch.ones(1).expand(shape).requires_grad_()

    def whole(count):
        return torch.tensor([0.0, 0, 0, 999, 999]).repeat(count, 1)

    maps, near = ones(1, 8, 1000, 1000), torch.rand(400_000, 4) + torch.tensor([0, 0, 30, 30])
    shifts = torch.zeros(200_000, 2, 2, 2, requires_grad=True)
    return {
        ("_fill_taps",): lambda: regionops.roi_align(maps, whole(500_000), 2, sampling_ratio=1024),
        ("average_bins", "spread_bins", "weigh_slopes"): lambda: regionops.prroi_pool(
            maps, whole(4000).requires_grad_(), 2
        ),
        ("average_in_place", "spread_in_place"): lambda: regionops.prroi_pool(maps[:, :1], whole(40_000), 2),
        ("average_whole_cells",): lambda: regionops.prroi_pool(
            torch.ones(2**16).expand(1, 1000, 1000, -1), whole(4), (1, 1), layout="NHWC"
        ),
        ("_read_boxes",): lambda: regionops.ps_roi_align(maps, whole(500_000), 2, sampling_ratio=1024),
        ("take_maxima",): lambda: regionops.roi_pool(maps, whole(20_000), 2),
        ("average_items", "spread_items", "weigh_item_slopes"): lambda: regionops.deform_ps_roi_pool(
            maps, whole(200_000), shifts, 2, group_size=2, sample_per_part=200
        ),
        ("_convolve_tiles", "_pull_back_pieces"): lambda: regionops.deform_conv2d(
            maps, ones(1, 2 * 400, 981, 981).detach(), ones(4, 8, 20, 20)
        ),
        ("_suppress",): lambda: regionops.nms(near, near[:, 0], 0.9999),
    }


def interrupt(call, name, skipped=()):
    """Press Ctrl-C once the named kernel is running, and return what it raised in each thread that ran it."""
    run, started, raised = kernel.__call__, [], []

    def watched(self, *arguments):
        if self._function.__name__ != name:
            return None if self._function.__name__ in skipped else run(self, *arguments)
        if threading.current_thread() is threading.main_thread():
            signal.setitimer(signal.ITIMER_REAL, 0.02)
        started.append(name)
        try:
            return run(self, *arguments)
        except BaseException as error:
            raised.append(error)
            raise

    with mock.patch.object(kernel, "__call__", watched), pytest.raises(KeyboardInterrupt):
        output = call()
        output.backward(torch.ones(1).expand(output.shape))
    assert len(raised) == len(started), f"{name} is still running, or ran to its end"
    return raised


@on_linux
@isolated
def test_ctrl_c_stops_each_long_kernel_and_the_next_call_works():
    def press_ctrl_c(number, frame):
        """Only in what a running kernel calls, and not just before it starts or once it has finished."""
        if frame.f_back.f_code is CALL and frame.f_code.co_name in ("check_in", "_numba_unpickle"):
            raise KeyboardInterrupt
        signal.setitimer(signal.ITIMER_REAL, 0.02)

    signal.signal(signal.SIGALRM, press_ctrl_c)
    expected, calls = step(tensors(0)), long_calls()
    torch.set_num_threads(1)
    for names, call in calls.items():
        for name in names:
            assert [*map(type, interrupt(call, name, skipped=names))] == [KeyboardInterrupt], name
    torch.set_num_threads(2)
    assert {*map(type, interrupt(calls["take_maxima",], "take_maxima"))} <= {KeyboardInterrupt, InterruptedError}
    assert torch.equal(step(tensors(0)), expected)


@pytest.mark.parametrize(("presses", "compilations"), [(1, 1), (2, 2)])
@pytest.mark.usefixtures("heeding_ctrl_c")
def test_ctrl_c_waits_for_the_compiler_unless_pressed_twice(monkeypatch, tmp_path, presses, compilations):
    def press_ctrl_c(*_):
        for _ in range(presses if note.call_count == 1 else 0):
            signal.raise_signal(signal.SIGINT)

    double, note = kernel(lambda number: 2 * number), mock.Mock(side_effect=press_ctrl_c)
    monkeypatch.setenv("REGIONOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("regionops.runtime.cache.compilations.info", note)
    with pytest.raises(KeyboardInterrupt):
        double(1)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert double(2) == 4 and note.call_count == compilations


def test_shared_jobs_are_each_done_once_and_errors_come_back():
    done = []
    threads.share(lambda turns: done.extend(job for first, last in turns for job in range(first, last)), 101, 3)
    assert sorted(done) == list(range(101))
    with pytest.raises(ZeroDivisionError):
        threads.share(lambda turns: [1 / (first - 3) for first, _ in turns], 8, 3)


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
                threads.check_in()
        finished.set()

    with mock.patch.object(threads._Task, "close", close_unless_pressed), pytest.raises(KeyboardInterrupt):
        threads.share(worker, 2, 2)
    assert finished.is_set()


def test_the_caller_does_all_the_work_if_no_thread_can_start(monkeypatch):
    monkeypatch.setattr(threads, "_pool", threads._Pool())
    monkeypatch.setattr(threading.Thread, "start", mock.Mock(side_effect=RuntimeError("can't start new thread")))
    done = []
    threads.share(lambda turns: done.extend(job for first, last in turns for job in range(first, last)), 101, 3)
    assert done == list(range(101))
