"""NMS on several threads.

Whether a box is kept depends on all boxes before it, so the work splits only where boxes cannot suppress each other:
between the images of a batch, and between the classes of one image.
"""

from collections.abc import Callable

import numpy as np

from regionops.ops.nms.cpu.greedy import as_labels, suppress
from regionops.ops.nms.shapes import GreedyOptions, Outputs
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.threads import JobRanges, parallel_for, useful_count
from regionops.runtime.spec import ceil_divide, next_power_of_two

_ELEMENTS_PER_BOX = 50  # a box takes as long as copying this many elements
_BOXES_PER_JOB = 2**16  # enough to outweigh the Python around the kernels, and few enough to stay in cache
_BOXES_PER_PARTITION = 8192  # few enough to stay in cache; 4,096 to 16,384 were equally fast
_MAX_PARTITIONS = 256  # so that a partition's number is a byte, which NumPy sorts by radix


def parallel_for_images(run: Callable[[slice], None], num_images: int, boxes_per_image: int, threads: int) -> None:
    """Call `run` on slices of the batch that cover every image once."""
    threads = useful_count(threads, _ELEMENTS_PER_BOX * num_images * boxes_per_image)
    jobs = min(num_images, threads * ceil_divide(num_images * boxes_per_image + 1, threads * _BOXES_PER_JOB))

    def worker(turns: JobRanges) -> None:
        for first, stop in turns:
            for job in range(first, stop):
                run(slice(num_images * job // jobs, num_images * (job + 1) // jobs))

    parallel_for(worker, jobs, threads)


def suppress_by_class(
    options: GreedyOptions,
    threads: int,
    boxes: HostArray,
    classes: HostArray,
    order: HostArray,
    out: Outputs[HostArray],
) -> None:
    """`suppress` for one image, with no limit on what is kept and no -1 in the `order`.

    A job takes one partition: the boxes whose labels have the same lowest bits.
    """
    num_partitions = min(next_power_of_two(len(order) // _BOXES_PER_PARTITION + 1), _MAX_PARTITIONS)
    labels = as_labels(classes)
    partitions = (labels.astype(np.uint8) & (num_partitions - 1)).take(order)
    grouped_order = order.take(partitions.argsort(kind="stable"))
    starts = [0, *np.bincount(partitions, minlength=num_partitions).cumsum().tolist()]
    is_kept = np.zeros(len(boxes), bool)

    def worker(turns: JobRanges) -> None:
        num_kept = np.empty(1, np.int64)
        for first, stop in turns:
            for partition in range(first, stop):
                own = np.s_[None, starts[partition] : starts[partition + 1]]
                suppress(options, boxes[None], labels[None], grouped_order[own], out.indices[own], num_kept)
                is_kept[out.indices[own][0, : num_kept[0]]] = True

    parallel_for(worker, num_partitions, threads)
    kept = order[is_kept.take(order)]
    out.indices[: len(kept)], out.indices[len(kept) :] = kept, -1
    out.counts[...] = len(kept)
