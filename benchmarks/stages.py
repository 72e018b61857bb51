"""Where `MultiProposal` spends its time."""

import contextlib
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch

from benchmarks import report
from benchmarks.measure import Call
from benchmarks.selection import RPN, RPN_MAPS, rpn_outputs
from regionops.compat.mxnet import MultiProposal

# Each stage's function on the CPU, and its kernels on the GPU.
STAGES = {
    "Decode, clip and demote": ("_decode_all", "mxnet_proposal_decode_kernel"),
    "Sort": ("topk_indices", "nms_sort_runs_kernel", "nms_merge_runs_kernel"),
    "NMS": ("suppress", "nms_gather_sorted_kernel", "nms_overlap_mask_kernel", "nms_decide_kernel"),
    "Write the rows": ("write_proposals", "proposal_write_kernel"),
}
REPEATS = 30


def tables(device: str) -> Iterator[report.Table]:
    unit, scale, profile = ("µs", 1e6, _on_gpu) if device == "cuda" else ("ms, one thread", 1e3, _on_cpu)
    columns = []
    for workload in RPN_MAPS:
        call = partial(MultiProposal, *rpn_outputs(workload, device), **RPN)
        call()
        columns.append(profile(call))
    rows = [
        [stage, *(f"{scale * sum(column[name] for name in names):.3g}" for column in columns)]
        for stage, names in STAGES.items()
    ]
    yield report.Table("stages", ["Stage of MultiProposal", *(f"{name} ({unit})" for name in RPN_MAPS)], rows)


def _on_cpu(call: Call) -> Counter[str]:
    from regionops.ops.proposal.cpu import mxnet

    def timed(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        start = time.perf_counter()
        result = function(*arguments)
        runs[-1][name] += time.perf_counter() - start
        return result

    runs: list[Counter[str]] = []
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        for name, *_ in STAGES.values():
            stack.enter_context(mock.patch.object(mxnet, name, partial(timed, name, getattr(mxnet, name))))
        for _ in range(REPEATS):
            runs.append(Counter())
            call()
    return Counter({name: statistics.median(run[name] for run in runs) for name in runs[0]})


def _on_gpu(call: Call) -> Counter[str]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(REPEATS):
            call()
        torch.cuda.synchronize()
    return Counter({event.key: event.device_time_total / REPEATS / 1e6 for event in profile.key_averages()})
