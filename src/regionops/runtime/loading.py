"""Imports and compilations, which Ctrl-C, a fork or another thread can leave broken for the rest of the process."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

_lock = threading.RLock()


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """One thread at a time: two that import a package by way of different submodules can deadlock."""
    with _ctrl_c_deferred(), _lock:
        yield


@contextlib.contextmanager
def _ctrl_c_deferred() -> Iterator[None]:
    """Ctrl-C takes effect at the end of the block. Pressed again, it does so at once."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    pressed = False

    def note(*_: object) -> None:
        nonlocal pressed
        pressed = True
        signal.signal(signal.SIGINT, handler)

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pressed:
            handler(signal.SIGINT, None)


if hasattr(os, "register_at_fork"):
    # A child forked in the meantime would inherit locks that nobody will ever release.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
