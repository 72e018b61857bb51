"""How a row of the benchmark is measured."""

import statistics
import time
import tracemalloc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

Call = Callable[[], Any]


def relative_difference(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float((found.double() - expected.double()).norm() / expected.double().norm())


@dataclass
class Row:
    """One public call, with the peers that compute the same thing."""

    operator: str
    workload: str
    variant: str
    passes: str
    ours: Call
    moved_bytes: int
    """What must be read and written at the least."""
    peers: dict[str, list[Call]] = field(default_factory=dict)
    """Each peer in every memory layout that it takes. Its fastest counts."""
    expected: Call | None = None
    """What ours and the peers must return, unless they work in a half type."""
    host_time: bool = False
    """Whether to time how long the call keeps Python busy, rather than the device."""
    floor: Call | None = None
    """Work that ours cannot do without. It takes the place of `moved_bytes`."""
    compare: Callable[[torch.Tensor, torch.Tensor], float] = relative_difference
    tolerance: float = 2e-5
    peer_tolerance: float = 0
    """For a peer that is less accurate than `tolerance`."""
    half_tolerance: float = 3e-4
    """Ours must be this close in a half type. The default allows for rounding the result, and no more."""


@dataclass
class Result:
    operator: str
    workload: str
    variant: str
    passes: str
    seconds: float
    peer_seconds: dict[str, float]
    floor_seconds: float
    scratch_bytes: int
    peak_bytes: tuple[int, int] | None
    """On the GPU, the most that ours and the first peer hold at a time, results included."""
    error: float | None
    """What the row's `compare` makes of our result."""


def measure(row: Row, device: str, bandwidth: float) -> Result:
    peer_calls = [call for calls in row.peers.values() for call in calls]
    error = _check(row, peer_calls)
    timer = _host_times if row.host_time else device_times if device == "cuda" else wall_times
    ours, *others = timer([row.ours, *peer_calls, *([row.floor] if row.floor else [])])
    remaining = iter(others)
    peers = {name: min(next(remaining) for _ in calls) for name, calls in row.peers.items()}
    labels = row.operator, row.workload, row.variant, row.passes
    floor = next(remaining, row.moved_bytes / bandwidth)
    peaks = (peak_device_bytes(row.ours), peak_device_bytes(peer_calls[0])) if device == "cuda" and peer_calls else None
    return Result(*labels, ours, peers, floor, _scratch_bytes(row.ours, device), peaks, error)


def variant_name(dtype: torch.dtype, channels_last: bool) -> str:
    return f"{str(dtype).removeprefix('torch.')}{', channels-last' if channels_last else ''}"


def copy_bandwidth(device: str) -> float:
    """Bytes read plus bytes written in a second, in a copy far larger than any cache."""
    source = torch.rand(2**26, device=device)
    target = torch.empty_like(source)
    (seconds,) = (device_times if device == "cuda" else wall_times)([lambda: target.copy_(source)])
    return 2 * source.nbytes / seconds


def _check(row: Row, peer_calls: Sequence[Call]) -> float | None:
    if row.expected is None:
        return None
    expected = _tensors(row.expected())

    def error_of(call: Call) -> float:
        pairs = zip(_tensors(call()), expected, strict=True)
        return max(row.compare(found, wanted) for found, wanted in pairs)

    is_half = _tensors(row.ours())[0].element_size() == 2
    calls = [row.ours] if is_half else [row.ours, *peer_calls]
    errors = [*map(error_of, calls)]
    for call, error in zip(calls, errors, strict=True):
        tolerance = row.half_tolerance if is_half else row.tolerance
        if not error <= (tolerance if call is row.ours else max(tolerance, row.peer_tolerance)):
            whose = "our" if call is row.ours else "a peer's"
            raise AssertionError(f"{row.operator} on {row.workload}: {whose} result is off by {error:.1e}")
    return errors[0]


def _tensors(result: Any) -> list[torch.Tensor]:
    return [torch.as_tensor(part).detach() for part in (result if isinstance(result, (tuple, list)) else [result])]


def wall_times(calls: Sequence[Call]) -> list[float]:
    """Medians over five rounds, in each of which every call repeats for half a second, or five seconds in all.

    A virtual machine may hand memory back after a few idle seconds, and then takes ten times as long to touch it.
    Strict alternation would charge that to whoever follows a slow peer.
    """
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(5):
        for call, own in zip(calls, times, strict=True):
            deadline = time.perf_counter() + 0.5
            spent = sum(own)
            while (start := time.perf_counter()) < deadline and spent < 5:
                call()
                own.append(time.perf_counter() - start)
    return [*map(statistics.median, times)]


def device_times(calls: Sequence[Call], rounds: int = 40) -> list[float]:
    """Medians of interleaved runs between CUDA events, each after flushing L2.

    A pause of about two milliseconds lets Python stay ahead of the GPU, as it does inside a model.
    """
    flush = torch.empty(2**28, dtype=torch.int8, device="cuda")
    events = [[(torch.cuda.Event(True), torch.cuda.Event(True)) for _ in calls] for _ in range(rounds)]
    for pairs in events:
        for call, (start, stop) in zip(calls, pairs, strict=True):
            torch.cuda._sleep(4_000_000)
            flush.zero_()
            start.record()
            call()
            stop.record()
    torch.cuda.synchronize()
    return [
        statistics.median(start.elapsed_time(stop) for start, stop in own) / 1e3 for own in zip(*events, strict=True)
    ]


def _host_times(calls: Sequence[Call]) -> list[float]:
    repeats = 200

    def repeated(call: Call) -> Call:
        def run() -> None:
            for _ in range(repeats):
                call()
            torch.cuda.synchronize()

        return run

    return [seconds / repeats for seconds in wall_times([*map(repeated, calls)])]


def peak_device_bytes(call: Call) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def _scratch_bytes(call: Call, device: str) -> int:
    """Peak memory beyond the call's results. On the CPU those are PyTorch's, and all scratch is NumPy's."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        _results = call()
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    tracemalloc.start()
    call()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak
