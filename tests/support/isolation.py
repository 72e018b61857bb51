"""Tests that could crash, hang or exhaust their process, and so get one of their own."""

import contextlib
import functools
import inspect
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

if sys.platform == "linux":
    import resource


def isolated(test):
    """Run the test's body in a new interpreter. Its arguments must have a `repr` that Python reads."""
    signature = inspect.signature(test)

    @functools.wraps(test)
    def run(fresh_process, **arguments):
        script = f"""
            import faulthandler, {test.__module__}
            faulthandler.enable()
            {test.__module__}.{test.__name__}.__wrapped__(**{arguments!r})
        """
        fresh_process(script, OMP_NUM_THREADS="2")

    fixture = inspect.Parameter("fresh_process", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    run.__signature__ = signature.replace(parameters=[fixture, *signature.parameters.values()])
    return run


def mapped_and_resident_bytes():
    return [int(pages) * resource.getpagesize() for pages in Path("/proc/self/statm").read_text().split()[:2]]


def memory_cap(more_bytes):
    """Allocations fail once the process has mapped this much more."""
    return _capped(resource.RLIMIT_AS, mapped_and_resident_bytes()[0] + more_bytes)


def time_cap(more_seconds):
    """The process is killed once it has computed for this much longer, however busy the machine is."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return _capped(resource.RLIMIT_CPU, int(usage.ru_utime + usage.ru_stime) + 1 + more_seconds)


@contextlib.contextmanager
def _capped(kind, most):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def at_once(function, count):
    """`function(number)` on so many threads, which start together."""
    ready = threading.Barrier(count)

    def run(number):
        ready.wait(60)
        return function(number)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))
