"""Sharing out a crowded image by class. Classes do not meet, so each share can have a thread and stay in its cache."""

import numpy as np

from regionops.ops.nms.cpu.greedy import as_labels, suppress
from regionops.ops.nms.shapes import NmsOptions
from regionops.runtime.cpu import threads
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.spec import next_power_of_two

# With 80 classes, 24,000 boxes took as long either way on one thread, and 120,000 a quarter less time in shares. Shares
# of 4,096 to 16,384 boxes were equally quick.
FEWEST_TO_SHARE = 20_000
_BOXES_PER_SHARE = 8192
_MOST_SHARES = 256  # NumPy sorts bytes by radix


def suppress_by_class(
    options: NmsOptions,
    thread_count: int,
    boxes: HostArray,
    classes: HostArray,
    order: HostArray,
    indices: HostArray,
    count: HostArray,
) -> None:
    """`suppress` for one image, with no limit on what is kept and no -1 in the `order`."""
    share_count = min(next_power_of_two(len(order) // _BOXES_PER_SHARE + 1), _MOST_SHARES)
    classes = as_labels(classes)
    shares = (classes.astype(np.uint8) & share_count - 1).take(order)
    regrouped = order.take(shares.argsort(kind="stable"))
    starts = [0, *np.bincount(shares, minlength=share_count).cumsum().tolist()]
    is_kept = np.zeros(len(boxes), bool)

    def worker(turns: threads.Turns) -> None:
        kept_count = np.empty(1, np.int64)
        for first, last in turns:
            for share in range(first, last):
                own = np.s_[None, starts[share] : starts[share + 1]]
                suppress(options, boxes[None], classes[None], regrouped[own], indices[own], kept_count)
                is_kept[indices[own][0, : kept_count[0]]] = True

    threads.parallel_for(worker, share_count, thread_count)
    kept = order[is_kept.take(order)]
    indices[: len(kept)], indices[len(kept) :], count[...] = kept, -1, len(kept)
