"""Threads for the native stages of Triton's compiler, which may outlast the call that started them.

A forked child would inherit LLVM's locks, and LLVM crashes if the program ends underneath it. So both wait for the jobs
that are running. Jobs that have not begun are left out in the child, and at the program's end.
"""

import atexit
import contextlib
import os
import signal
import threading
from collections.abc import Callable

from regionops.runtime.cpu import threads

THREAD_NAME = "regionops-compiler"

_spare_cores: threading.Semaphore
_gate: threading.Lock
"""No job begins while this is held."""
_running: list[threading.Lock] = []
"""Each is held by a job until it ends."""


def submit(job: Callable[[], None]) -> None:
    """The job may never run, so whoever needs its result must be ready to do the work."""
    with contextlib.suppress(RuntimeError):  # no thread can start
        threading.Thread(target=_run, args=(job,), name=THREAD_NAME, daemon=False).start()


def _run(job: Callable[[], None]) -> None:
    with _spare_cores, (lock := threading.Lock()):
        with _gate:
            _running.append(lock)
        if threading.main_thread().is_alive():
            job()


def _wait() -> bool:
    """Close the gate and wait for the running jobs. Returns whether Ctrl-C was pressed meanwhile."""
    was_pressed = False
    _gate.acquire()
    while _running:
        try:
            with _running[-1]:
                _running.pop()
        except KeyboardInterrupt:
            was_pressed = True
    return was_pressed


def _before_fork() -> None:
    if _wait():  # Python ignores what a fork's hooks raise, so press it again once they have returned
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()


@atexit.register
def _at_exit() -> None:
    """Python has waited for the threads by now, unless Ctrl-C cut that short."""
    _wait()
    _gate.release()


def _reset() -> None:
    global _spare_cores, _gate
    _spare_cores, _gate = threading.Semaphore(max(threads.default_count() - 1, 1)), threading.Lock()


_reset()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=lambda: _gate.release(), after_in_child=_reset)
