"""Keeping TensorFlow's threads out of Python once the program ends.

Python ends any thread that asks for the GIL while it shuts down, and a dataset's iterator would wait for that one for
ever. So every way from a graph into Python is closed first.
"""

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator

# For a thread that has just found its way open to reach its callback, or for one to get out of Python afterwards.
_SECONDS_TO_SETTLE = 0.02

_closers: list[Callable[[], None]] = []
_threads_in_callbacks: set[int] = set()


def close_at_exit(close: Callable[[], None]) -> None:
    """After `close()`, graphs must begin no further callback."""
    if not _closers:
        atexit.register(id, _AfterExitHandlers())
    _closers.append(close)


@contextlib.contextmanager
def in_callback() -> Iterator[None]:
    """The program does not end during this block."""
    _threads_in_callbacks.add(threading.get_ident())
    try:
        yield
    finally:
        _threads_in_callbacks.discard(threading.get_ident())


class _AfterExitHandlers:
    """`atexit` frees its handlers' arguments when all have run. Until then, the program's own may run a model."""

    def __del__(self) -> None:
        for close in _closers:
            close()
        is_busy = True
        while is_busy:
            is_busy = bool(_threads_in_callbacks)
            time.sleep(_SECONDS_TO_SETTLE)
            is_busy |= bool(_threads_in_callbacks)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_threads_in_callbacks.clear)
