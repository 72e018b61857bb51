"""A thread pool for kernels that release the GIL.

Numba's own threading layers will not do: OpenMP kills forked children, and the work queue aborts when two
threads call into it at once.
"""

import os
import threading
from collections.abc import Callable, Iterator
from itertools import pairwise
from queue import SimpleQueue

JobRanges = Iterator[tuple[int, int]]
"""Ranges of job numbers, each handed to the first thread that asks."""

# Waking a thread takes about 45 µs, in which a kernel moves about this many elements.
_ELEMENTS_PER_THREAD = 200_000
# Several ranges for each thread even out jobs of unequal size. Taking a range needs the GIL once.
_RANGES_PER_THREAD = 8

_pool: "_Pool"
_local = threading.local()


def default_count() -> int:
    """`OMP_NUM_THREADS`, which NumPy's libraries follow too, or else the cores this process may use."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and int(asked) > 0:
        return int(asked)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def useful_count(threads: int, elements: int) -> int:
    """How many of `threads` pay for themselves on work that reads and writes this many elements."""
    return max(1, min(threads, elements // _ELEMENTS_PER_THREAD))


def parallel_for(worker: Callable[[JobRanges], None], jobs: int, threads: int) -> None:
    """Call `worker` on up to `threads` threads, this one included, which between them get every job once."""
    threads = min(threads, jobs)
    if threads <= 1:
        worker(iter([(0, jobs)]))
        return
    task = _Task(worker, _job_ranges(jobs, min(jobs, threads * _RANGES_PER_THREAD)))
    try:
        for _ in range(threads - 1):
            _pool.offer(task)
        worker(task.ranges)
        task.close()
    except BaseException:
        # No pool thread may go on writing to memory that the caller is about to free, however often Ctrl-C is pressed.
        while True:
            try:
                task.abandon()
                task.close()
                break
            except KeyboardInterrupt:
                continue
        raise
    if task.errors:
        raise task.errors.pop()  # left in the task, it would form a cycle that keeps the arrays alive


def _job_ranges(jobs: int, count: int) -> JobRanges:
    """Cut the jobs into `count` ranges of falling length, so that no thread waits long for the last."""
    starts = [jobs - left - (jobs - count) * left**2 // count**2 for left in range(count, -1, -1)]
    return iter(list(pairwise(starts)))


def check_interrupt() -> None:
    """What a long kernel calls now and then. In the main thread, any Python function lets Ctrl-C through."""
    task = getattr(_local, "task", None)
    if task is not None and task.is_abandoned:
        raise InterruptedError("another thread has given up on this call")


class _Task:
    """One call's work. Pool threads register as they start, since one that was offered it may come late or never."""

    def __init__(self, worker: Callable[[JobRanges], None], ranges: JobRanges) -> None:
        self.ranges = ranges
        self.is_abandoned = False
        self.errors: list[BaseException] = []
        self._worker: Callable[[JobRanges], None] | None = worker
        self._running: list[threading.Lock] = []  # each is held by a pool thread while it works

    def run(self) -> None:
        with (lock := threading.Lock()):
            self._running.append(lock)
            self._work()

    def _work(self) -> None:
        """Its frame ends before the lock is released, so that the arrays' last reference is always the caller's."""
        try:
            if worker := self._worker:
                worker(self.ranges)
        except BaseException as error:
            if not self.is_abandoned:
                self.errors.append(error)
                self.abandon()

    def abandon(self) -> None:
        self.is_abandoned = True
        for _ in self.ranges:
            pass

    def close(self) -> None:
        """Turn away further pool threads, and wait for those that have started."""
        self._worker = None
        for lock in self._running:
            with lock:
                pass


class _Pool:
    """`ThreadPoolExecutor` will not do either: Ctrl-C can leave its locks held."""

    def __init__(self) -> None:
        self._tasks: SimpleQueue[_Task] = SimpleQueue()
        self._idle: list[None] = []  # a counter of idle threads, since `append` and `pop` are atomic
        self._unstarted = os.cpu_count() or 1

    def offer(self, task: _Task) -> None:
        try:
            self._idle.pop()
        except IndexError:
            if self._unstarted > 0:
                try:
                    threading.Thread(target=self._serve, name="regionops", daemon=True).start()
                except RuntimeError:  # out of memory or of threads, or shutting down: the caller does the work
                    return
                self._unstarted -= 1
        self._tasks.put(task)

    def _serve(self) -> None:
        while True:
            _local.task = self._tasks.get()
            _local.task.run()
            _local.task = None
            self._idle.append(None)


def _start_pool() -> None:
    global _pool
    _pool = _Pool()


_start_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_pool)
