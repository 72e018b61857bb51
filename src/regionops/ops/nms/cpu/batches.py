"""Sharing out a batch. An image is one thread's work, since each box depends on those before it."""

from collections.abc import Callable

from regionops.runtime.cpu import threads
from regionops.runtime.spec import ceil_divide

_ELEMENTS_PER_BOX = 50  # that could be moved in the time a box takes
_BOXES_PER_JOB = 2**16  # enough to outweigh the Python around the kernels, and few enough to stay in cache


def share_images(work: Callable[[slice], None], images: int, boxes: int, thread_count: int) -> None:
    """Call `work` on runs of images that have so many boxes each."""
    thread_count = threads.worth_using(thread_count, _ELEMENTS_PER_BOX * images * boxes)
    jobs = min(images, thread_count * ceil_divide(images * boxes + 1, thread_count * _BOXES_PER_JOB))

    def worker(turns: threads.Turns) -> None:
        for first, last in turns:
            for job in range(first, last):
                work(slice(images * job // jobs, images * (job + 1) // jobs))

    threads.parallel_for(worker, jobs, thread_count)
