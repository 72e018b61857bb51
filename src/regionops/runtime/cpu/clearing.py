"""Zeroing an output on several threads."""

import numpy as np

from regionops.runtime.cpu import simd, threads
from regionops.runtime.cpu.copies import STREAMED_BYTES
from regionops.runtime.cpu.jit import kernel
from regionops.runtime.cpu.memory import CACHE_LINE, HostArray
from regionops.runtime.cpu.moves import stream_line
from regionops.runtime.cpu.simd import address, advance
from regionops.runtime.spec import ceil_divide

_JOB_BYTES = 2 << 20


def clear(output: HostArray, thread_count: int) -> None:
    """Zero a dense float32 or float64 array, whose axes may lie in any order."""
    values, job_size = output.ravel("K").view(np.float32), _JOB_BYTES // 4

    def worker(jobs: threads.JobRanges) -> None:
        for first, last in jobs:
            _zero_kernel(values[first * job_size : last * job_size], output.nbytes >= STREAMED_BYTES)

    threads.parallel_for(worker, ceil_divide(len(values), job_size), thread_count)


@kernel
def _zero_kernel(values: HostArray, is_streamed: bool) -> None:
    """Zero one job's `(n,)` values. With `is_streamed`, whole cache lines get non-temporal stores."""
    start, count = address(values), len(values)
    line, zeros = simd.line_length(start), simd.on_stack(start, CACHE_LINE)
    head = min(simd.rest_of_line(start), count) if is_streamed else count
    tail = count - (count - head) % line
    for pointer, length in (zeros, line), (start, head), (advance(start, tail), count - tail):
        for offset in range(length):
            pointer[offset] = 0
    for offset in range(head, tail, line):
        stream_line(zeros, advance(start, offset))
