"""A search for cliffs: calls far from the tuned workloads, each beside torchvision."""

import itertools
import math
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torchvision
from torch import Tensor

import regionops
from benchmarks import report
from benchmarks.measure import Call, device_times, relative_difference
from benchmarks.selection import THRESHOLD, boxes_and_scores
from benchmarks.workloads import Workload

FORMS: list[dict[str, Any]] = [{"channels_last": True}, {"dtype": torch.float16}, {"dtype": torch.float64}]
SECONDS_EACH = {"cpu": 0.15, "cuda": 0.025}
TURNS = 5


class Pooling(NamedTuple):
    boxes: int = 300
    channels: int = 80
    """Of the result, but of the maps in position-sensitive pooling, where they are rounded up to whole positions."""
    output: tuple[int, int] = (7, 7)
    pixels: tuple[int, int] = (50, 76)
    sides: tuple[int, int] = (32, 512)
    """In image pixels, at 16 to a pixel of the map."""
    piled: bool = False
    channels_last: bool = False
    dtype: torch.dtype = torch.float32


class Convolution(NamedTuple):
    images: int = 2
    channels: int = 64
    outputs: int = 64
    side: int = 32
    kernel: int = 3
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    offset_groups: int = 1
    channels_last: bool = False
    dtype: torch.dtype = torch.float32


POOLINGS: list[dict[str, Any]] = [
    *({"boxes": count} for count in (1, 10, 100, 1000, 10_000)),
    *({"channels": count} for count in (1, 3, 10, 490, 2048)),
    *({"output": sides} for sides in ((1, 1), (2, 2), (14, 14), (28, 28), (4, 16))),
    *({"sides": sides} for sides in ((2, 16), (800, 1216))),
    {"piled": True},
    {"piled": True, "sides": (2, 16)},
    *({"pixels": (200, 304), "boxes": count} for count in (1, 10, 300, 10_000)),
    {"pixels": (200, 304), "piled": True, "sides": (2, 16)},
    {"pixels": (200, 304), "sides": (2000, 4000), "boxes": 10},
    {"pixels": (200, 304), "sides": (2000, 4000), "boxes": 10, "output": (1, 1)},
    {"pixels": (600, 800), "channels": 3, "sides": (800, 8000), "boxes": 30, "output": (28, 28)},
    {"boxes": 1, "channels": 2048},
    {"boxes": 10_000, "channels": 1},
    *FORMS,
]
CONVOLUTIONS: list[dict[str, Any]] = [
    *({"kernel": side} for side in (1, 3, 5, 7)),
    {"stride": 2},
    {"dilation": 4},
    *({"groups": count} for count in (4, 64)),
    *({"offset_groups": count} for count in (8, 64)),
    *({"channels": count} for count in (1, 3, 10)),
    *({"outputs": count} for count in (1, 3, 490)),
    {"channels": 2048, "outputs": 256, "side": 8, "images": 1},
    {"channels": 512, "outputs": 512, "side": 4, "images": 1},
    {"channels": 512, "outputs": 512, "side": 8, "images": 1, "kernel": 1},
    {"side": 7, "images": 100},
    {"channels": 3, "outputs": 3, "side": 256, "images": 1},
    *FORMS,
]


class Case(NamedTuple):
    operator: str
    label: str
    tensors: Sequence[Tensor]
    """Those of them that require a gradient get one."""
    options: tuple[Any, ...]


def tables(device: str) -> Iterator[report.Table]:
    """On a GPU, a slow host would hide slow kernels. So all is measured again with Python running ahead."""
    timers = {"the whole call": partial(_times, device=device)}
    if device == "cuda":
        timers["the GPU alone"] = partial(device_times, rounds=TURNS)
    unit, scale = report.UNITS[device]
    rows, speed_ups = [], defaultdict(list)
    for case in cases(device):
        for (passes, calls), (timed, timer) in itertools.product(checked_calls(case).items(), timers.items()):
            ours, theirs = timer(calls)
            speed_ups[timed, case.operator, passes].append(theirs / ours)
            figures = report.figure(ours, scale), report.figure(theirs, scale), f"{theirs / ours:.2f}"
            rows.append([timed, case.operator, passes, case.label, *figures])
            print(*rows[-1], sep=" | ", file=sys.stderr)
    labels = "Timed", "Operator", "Pass"
    yield report.Table("sweep", [*labels, "Change", f"regionops ({unit})", f"torchvision ({unit})", "Speed-up"], rows)
    header = *labels, "Cases", "Slower", "Slower by over 1.3×", "Least speed-up", "Median", "Most"
    yield report.Table("sweep-summary", header, [[*key, *_summary(speed_ups[key])] for key in sorted(speed_ups)])


def _summary(speed_ups: Sequence[float]) -> list[str]:
    counts = len(speed_ups), sum(each < 1 for each in speed_ups), sum(each < 1 / 1.3 for each in speed_ups)
    return [*map(str, counts), *(f"{pick(speed_ups):.2f}" for pick in (min, statistics.median, max))]


def cases(device: str) -> Iterator[Case]:
    for change in POOLINGS:
        for operator in "roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool":
            tensors, output = _pooling(Pooling(**change), operator, device), Pooling(**change).output
            for ratio in (2, -1) if operator.endswith("align") else (None,):
                options = {} if ratio is None else {"sampling_ratio": ratio}
                yield Case(operator, _label(change | options), tensors, (output, 1 / 16, *options.values()))
    for change in CONVOLUTIONS:
        layer = Convolution(**change)
        options = layer.stride, layer.dilation * (layer.kernel // 2), layer.dilation
        yield Case("deform_conv2d", _label(change), _convolution(layer, device), options)
    for count in 1, 20, 100, 300, 1000, 3000:
        boxes, scores = (each[:count] for each in boxes_and_scores("clusters", max(count, 20), device))
        yield Case("nms", f"boxes {count}", (boxes, scores), (THRESHOLD,))
        yield Case("batched_nms", f"boxes {count}", (boxes, scores, (1000 * scores).long() % 80), (THRESHOLD,))


def _label(change: dict[str, Any]) -> str:
    words = (name if value is True else f"{name} {value}" for name, value in change.items())
    return ", ".join(words).replace("torch.", "").replace("_", " ")


def _pooling(case: Pooling, operator: str, device: str) -> tuple[Tensor, Tensor]:
    positions = math.prod(case.output) if operator.startswith("ps_") else 1
    workload = Workload((1, -(-case.channels // positions) * positions, *case.pixels), 16, case.boxes, case.sides, 0)
    boxes = workload.boxes(device).to(case.dtype)
    boxes = boxes[:1].repeat(case.boxes, 1) if case.piled else boxes
    return workload.maps(case.dtype, case.channels_last, device).requires_grad_(), boxes


def _convolution(case: Convolution, device: str) -> list[Tensor]:
    generator, side = torch.Generator(device).manual_seed(0), (case.side - 1) // case.stride + 1
    shapes = [
        (case.images, case.channels, case.side, case.side),
        (case.images, 2 * case.offset_groups * case.kernel**2, side, side),
        (case.outputs, case.channels // case.groups, case.kernel, case.kernel),
    ]
    memory_format = torch.channels_last if case.channels_last else torch.contiguous_format
    tensors = [torch.randn(shape, generator=generator, device=device) for shape in shapes]
    tensors = [tensor.to(case.dtype, memory_format=memory_format) for tensor in tensors]
    return [tensor.requires_grad_() for tensor in (*tensors, tensors[2][:, 0, 0, 0].clone())]


def checked_calls(case: Case) -> dict[str, Sequence[Call]]:
    """Our call and torchvision's, for each pass."""
    functions = [getattr(library, case.operator) for library in (regionops, torchvision.ops)]
    constants = [tensor.detach() for tensor in case.tensors]
    ours, theirs = (function(*constants, *case.options) for function in functions)
    # In float16 torchvision rounds the geometry, and in `ps_roi_align` it makes NaN of a bin with no samples.
    if ours.dtype != torch.float16 and not (
        ours.equal(theirs) or relative_difference(ours, theirs.nan_to_num()) < 1e-4
    ):
        raise AssertionError(f"{case.operator} with {case.label} differs from torchvision")
    calls = {"forward": [partial(function, *constants, *case.options) for function in functions]}
    if variables := [tensor for tensor in case.tensors if tensor.requires_grad]:
        gradient = torch.rand_like(ours)

        def both(function: Callable[..., Tensor]) -> Call:
            return lambda: torch.autograd.grad(function(*case.tensors, *case.options), variables, gradient)

        calls["forward and backward"] = [*map(both, functions)]
    return calls


def _times(calls: Sequence[Call], device: str) -> list[float]:
    """Medians of alternating runs. On a GPU ten calls are queued at a time, so the slower of host and device counts."""
    wait, repeats = torch.get_device_module(device).synchronize, 10 if device == "cuda" else 1

    def once(call: Call) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        wait()
        return (time.perf_counter() - start) / repeats

    for call in calls:
        once(call)  # it may compile
    times: list[list[float]] = [[] for _ in calls]
    for turn in range(1, TURNS + 1):
        for call, own in zip(calls, times, strict=True):
            while sum(own) * repeats < SECONDS_EACH[device] * turn / TURNS:
                own.append(once(call))
    return [*map(statistics.median, times)]
