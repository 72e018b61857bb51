"""Zeroing a result."""

import numpy as np

from regionops.runtime.cpu import simd, threads
from regionops.runtime.cpu.copies import STREAMED_BYTES
from regionops.runtime.cpu.jit import kernel
from regionops.runtime.cpu.memory import CACHE_LINE, HostArray
from regionops.runtime.cpu.moves import stream_line
from regionops.runtime.cpu.simd import address, advance
from regionops.runtime.spec import ceil_divide

_JOB_BYTES = 2 << 20


def clear(result: HostArray, thread_count: int) -> None:
    """Zero a dense float32 or float64 array, whose axes may lie in any order."""
    values, job = result.ravel("K").view(np.float32), _JOB_BYTES // 4

    def worker(turns: threads.Turns) -> None:
        for first, last in turns:
            _zero(values[first * job : last * job], result.nbytes >= STREAMED_BYTES)

    threads.parallel_for(worker, ceil_divide(len(values), job), thread_count)


@kernel
def _zero(values: HostArray, is_streamed: bool) -> None:
    start, count = address(values), len(values)
    line, zeros = simd.line_length(start), simd.on_stack(start, CACHE_LINE)
    head = min(simd.rest_of_line(start), count) if is_streamed else count
    tail = count - (count - head) % line
    for piece, length in (zeros, line), (start, head), (advance(start, tail), count - tail):
        for offset in range(length):
            piece[offset] = 0
    for offset in range(head, tail, line):
        stream_line(zeros, advance(start, offset))
