"""Guards for imports and compilations, which Ctrl-C, a fork or another thread could leave broken for good."""

import contextlib
import logging  # noqa: F401  (for the order of the fork handlers, below)
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar, cast

from regionops.runtime import background  # noqa: F401  (likewise)

Value = TypeVar("Value")

_lock = threading.RLock()


@contextlib.contextmanager
def compile_lock() -> Iterator[None]:
    """Defer Ctrl-C and admit one thread: two that import a package through different submodules can deadlock."""
    with ctrl_c_deferred(), _lock:
        yield


class loaded_once(Generic[Value]):
    """A cached property that imports. Python 3.11's holds a lock of its own, which a forked child could inherit."""

    def __init__(self, load: Callable[[Any], Value]) -> None:
        self._load, self.__doc__ = load, load.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> Value:
        if instance is None:
            return cast(Value, self)
        with compile_lock():
            value = vars(instance)[self._load.__name__] = self._load(instance)
        return value


@contextlib.contextmanager
def ctrl_c_deferred() -> Iterator[None]:
    """Ctrl-C takes effect at the end of the block. Pressed again, it does so at once."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    pressed = False

    def on_sigint(*_: object) -> None:
        nonlocal pressed
        pressed = True
        signal.signal(signal.SIGINT, handler)

    signal.signal(signal.SIGINT, on_sigint)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pressed:
            handler(signal.SIGINT, None)


@contextlib.contextmanager
def sigint_blocked() -> Iterator[None]:
    """Processes that this thread starts in the block inherit its signal mask, and so do not see Ctrl-C."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


if hasattr(os, "register_at_fork"):
    # A child forked in the meantime would inherit locks that nobody will ever release. The handler that is
    # registered last runs first, so a fork waits for this lock, then for the background, and only then takes
    # logging's lock. A compilation needs the other two.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
