"""A thread pool for kernels that release the GIL.

Numba's own threading layers will not do: OpenMP kills forked children, and the work queue aborts when two
threads call into it at once.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import pairwise

Turns = Iterator[tuple[int, int]]
"""Ranges of job numbers, each handed to the first thread that asks."""

# Waking a thread takes about 45 µs, in which a kernel moves about this many elements.
_ELEMENTS_PER_THREAD = 200_000
# Several turns a thread even out jobs of unequal size. Each turn takes the GIL once.
_TURNS_PER_THREAD = 8

_pool: ThreadPoolExecutor


def default_count() -> int:
    """`OMP_NUM_THREADS`, which NumPy's libraries follow too, or else the cores this process may use."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and int(asked) > 0:
        return int(asked)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def worth_using(threads: int, elements: int) -> int:
    """How many of `threads` pay for themselves on work that reads and writes this many elements."""
    return max(1, min(threads, elements // _ELEMENTS_PER_THREAD))


def share(worker: Callable[[Turns], None], jobs: int, threads: int) -> None:
    """Call `worker` on up to `threads` threads, this one included, which between them get every job once."""
    threads = min(threads, jobs)
    if threads <= 1:
        worker(iter([(0, jobs)]))
        return
    count = min(jobs, threads * _TURNS_PER_THREAD)
    turns = iter(list(pairwise(jobs * turn // count for turn in range(count + 1))))
    helpers: list[Future[None]] = []
    try:
        # No thread can be started while the interpreter shuts down; this one then does all the work.
        with contextlib.suppress(RuntimeError):
            for _ in range(threads - 1):
                helpers.append(_pool.submit(worker, turns))
        worker(turns)
    finally:
        # After an error or Ctrl-C, no helper may go on writing to memory that the caller is about to free.
        for _ in turns:
            pass
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)
    for helper in started:
        helper.result()


def _start_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(os.cpu_count(), "regionops")


_start_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_pool)
