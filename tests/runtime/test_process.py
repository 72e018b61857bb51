"""Threads, forks and Ctrl-C while kernels load or operators are registered."""

import pytest

from tests.support.marks import on_linux


@pytest.mark.triton
def test_first_calls_from_several_threads_import_one_after_the_other(fresh_process):
    script = """
        import itertools, sys, threading
        from regionops.ops.nms.op import UPRIGHT
        from regionops.ops.roi_pool.op import ROI_POOL

        importers = []
        sys.addaudithook(lambda event, _: event == "import" and importers.append(threading.current_thread().name))
        loads = (UPRIGHT.plain, "_cpu"), (ROI_POOL.forward, "_cuda"), (ROI_POOL.forward, "_portable")
        threads = [threading.Thread(target=getattr, args=load) for load in loads]
        for act in threading.Thread.start, threading.Thread.join:
            list(map(act, threads))
        print(len(list(itertools.groupby(importers))))
    """
    assert fresh_process(script) == "3"


@on_linux
def test_a_child_that_is_forked_while_another_thread_compiles_can_compile(fresh_process):
    script = """
        import os, signal, threading, time
        from regionops.runtime.loading import compile_lock

        def compile_slowly():
            with compile_lock():
                started.set()
                time.sleep(0.3)

        started = threading.Event()
        threading.Thread(target=compile_slowly).start()
        started.wait()
        if not os.fork():
            signal.alarm(20)
            with compile_lock():
                os._exit(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert fresh_process(script) == "7"


@on_linux
def test_a_fork_waits_for_a_compilation_that_logs(fresh_process):
    script = """
        import os, signal, threading, time
        from regionops.runtime.loading import compile_lock
        import logging

        def compile_slowly():
            with compile_lock():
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


@on_linux
def test_a_child_that_is_forked_while_another_thread_waits_for_a_kernel_can_load_it(fresh_process):
    script = """
        import os, signal, threading, time
        from regionops.ops.roi_pool.op import ROI_POOL
        from regionops.runtime.loading import compile_lock

        with compile_lock():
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


@on_linux
def test_a_child_that_is_forked_during_the_first_call_of_pytorch_can_call(fresh_process):
    script = """
        import contextlib, os, signal, threading, time, torch, regionops

        def register_slowly(*arguments, **keywords):
            torch.library.register_vmap = register
            started.set()
            time.sleep(0.3)
            return register(*arguments, **keywords)

        def load_the_adapter():  # and no more: a fork during PyTorch's own first use of an operation hangs the child
            with contextlib.suppress(ValueError):
                regionops.to_rois(boxes[0, 0])

        boxes, started = torch.ones(1, 7, 4), threading.Event()
        register, torch.library.register_vmap = torch.library.register_vmap, register_slowly
        threading.Thread(target=load_the_adapter).start()
        started.wait()
        if not os.fork():
            signal.alarm(20)
            os._exit(len(regionops.to_rois(boxes)))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert fresh_process(script) == "7"
