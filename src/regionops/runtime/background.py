"""Threads for the native stages of Triton's compiler, which may outlast the call that started them.

A forked child would inherit LLVM's locks, and LLVM crashes if the program ends underneath it. So both wait for the jobs
that are running. Jobs that have not begun are left out in the child, and at the program's end.

The threads never end. One that did would take more of those locks to free its thread-local caches, and would do so
after Python had counted it as finished.
"""

import atexit
import contextlib
import os
import signal
import threading
from collections.abc import Callable
from queue import Queue

from regionops.runtime.cpu import threads

_jobs: "Queue[Callable[[], None]]"
_unstarted_threads: int
_gate: threading.Lock
"""No job begins while this is held."""
_running: list[threading.Lock] = []
"""Each is held by a job until it ends."""


def submit(job: Callable[[], None]) -> None:
    """The job must not raise. It may never run, so whoever needs its result must be ready to do the work."""
    global _unstarted_threads
    _jobs.put(job)
    if _unstarted_threads > 0:
        with contextlib.suppress(RuntimeError):  # no thread can start
            threading.Thread(target=_serve, name="regionops-compiler", daemon=True).start()
            _unstarted_threads -= 1


def _serve() -> None:
    while True:
        job = _jobs.get()
        with (lock := threading.Lock()):
            with _gate:
                _running.append(lock)
            if threading.main_thread().is_alive():
                job()
        _jobs.task_done()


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
    _wait()
    _gate.release()


def _reset() -> None:
    global _jobs, _unstarted_threads, _gate
    _jobs, _unstarted_threads, _gate = Queue(), max(threads.default_count() - 1, 1), threading.Lock()


_reset()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=lambda: _gate.release(), after_in_child=_reset)
