"""Ctrl-C stops every CPU kernel that can run for long."""

import signal
import threading
from unittest import mock

import pytest
import torch

from regionops.runtime.cpu.jit import kernel
from tests.ops.roi_pool import cases as roi_pool
from tests.support.case import collect
from tests.support.every_operator import step, tensors
from tests.support.isolation import isolated
from tests.support.marks import on_linux

CALL = kernel.__call__.__code__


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
        if frame.f_back.f_code is CALL and frame.f_code.co_name in ("check_interrupt", "_numba_unpickle"):
            raise KeyboardInterrupt
        signal.setitimer(signal.ITIMER_REAL, 0.02)

    signal.signal(signal.SIGALRM, press_ctrl_c)
    expected = step(tensors(0))
    torch.set_num_threads(1)
    for names, call in collect("LONG_CALLS"):
        for name in names:
            assert [*map(type, interrupt(call, name, skipped=names))] == [KeyboardInterrupt], name
    torch.set_num_threads(2)
    (name,), call = roi_pool.LONG_CALLS[0]
    assert {*map(type, interrupt(call, name))} <= {KeyboardInterrupt, InterruptedError}
    assert torch.equal(step(tensors(0)), expected)
