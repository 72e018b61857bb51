"""Ctrl-C stops every CPU kernel that can run for long."""

import signal
import threading
from unittest import mock

import pytest
import torch

import regionops
from regionops.runtime.cpu.jit import kernel
from tests.support.every_step import step, tensors
from tests.support.isolation import isolated
from tests.support.marks import on_linux

CALL = kernel.__call__.__code__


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
