"""Telling the user that kernels are being compiled."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Iterator

from regionops.runtime import cache

logger = logging.getLogger("regionops.compile")
"""Gets one INFO record before each kernel that has to be compiled. Above WARNING, its level silences the notice."""

_seconds_until_notice: float | None = 1.0
"""Of compiling, or `None` once there is to be no further notice."""


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Once such blocks have taken a second in all, print one line on a terminal. Enter it under the compile lock."""
    global _seconds_until_notice
    if _seconds_until_notice is None or not _is_wanted():
        yield
        return
    timer, start = threading.Timer(_seconds_until_notice, _print_notice), time.monotonic()
    with contextlib.suppress(RuntimeError):  # no thread can start, as while Python 3.12 shuts down
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if timer.is_alive():
            timer.join()
        if _seconds_until_notice is not None:
            _seconds_until_notice -= time.monotonic() - start


def silence() -> None:
    """For commands that report their progress themselves."""
    global _seconds_until_notice
    _seconds_until_notice = None


def _is_wanted() -> bool:
    try:
        return sys.stderr.isatty() and logger.isEnabledFor(logging.WARNING)
    except (AttributeError, ValueError):  # it is None, closed, or a program's own stream with `write` alone
        return False


def _print_notice() -> None:
    silence()
    print(
        f"regionops: compiling kernels for a first call. To spare later runs the wait, keep {cache.folder()} "
        "or fill it ahead of time with `regionops warmup`.",
        file=sys.stderr,
    )
