"""Whole pooling calls in NHWC, forward and backward, from each framework."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

import regionops
from benchmarks import report, steps
from benchmarks.measure import relative_difference, wall_times
from benchmarks.steps import Step, Work
from benchmarks.workloads import WORKLOADS, Workload

WORKLOAD = WORKLOADS["box"]


def align_work(backend: str | None) -> Work:
    align = partial(regionops.roi_align, sampling_ratio=WORKLOAD.sampling_ratio, aligned=True, backend=backend)
    return _work(align, WORKLOAD)


def _work(operator: Callable[..., Any], workload: Workload) -> Work:
    maps, boxes = workload.maps(torch.float32, True, "cpu").permute(0, 2, 3, 1).numpy(), workload.boxes("cpu").numpy()
    size = workload.output_size
    gradient = np.random.default_rng(0).standard_normal((len(boxes), size, size, maps.shape[3]), np.float32)
    pool = partial(operator, output_size=size, spatial_scale=1 / workload.stride, layout="NHWC")
    return Work(pool, (maps, boxes), 1, gradient)


def tables(device: str) -> Iterator[report.Table]:
    makers, (unit, scale) = steps.available(device), report.UNITS[device]
    works = {
        "roi_align on box": align_work(None),
        "roi_pool on vgg": _work(regionops.roi_pool, WORKLOADS["vgg"]),
        "prroi_pool on box": _work(regionops.prroi_pool, WORKLOAD)._replace(variables=2),
    }
    columns = [_times(_same_steps(work, makers, device), device) for work in works.values()]
    rows = [[name, *(f"{time * scale:.0f}" for time in times)] for name, *times in zip(makers, *columns, strict=True)]
    if in_a_graph := makers.get("TensorFlow, graph"):
        (time,) = _times([in_a_graph(align_work(None)._replace(function=_crop_and_pool), device)], device)
        rows.append(["tf.image.crop_and_resize, graph", f"{time * scale:.0f}", "", ""])
    yield report.Table("frameworks", ["Called from", *(f"{work} ({unit})" for work in works)], rows)


def _same_steps(work: Work, makers: dict[str, Callable[[Work, str], Step]], device: str) -> list[Step]:
    """A step from each framework, once it has given the bits that PyTorch gives."""
    made = {name: make(work, device) for name, make in makers.items()}
    expected = [tensor.cpu() for tensor in made["PyTorch"].call()]
    for name, step in made.items():
        found = [each.cpu() if name == "PyTorch" else torch.tensor(np.asarray(each)) for each in step.call()]
        if max(map(relative_difference, found, expected)):
            raise AssertionError(f"the result from {name} is not what it is from PyTorch")
    return [*made.values()]


def _times(made: list[Step], device: str) -> list[float]:
    repeats = 50 if device == "cuda" else 1  # on a GPU, Python runs ahead as it does in a model
    return [seconds / repeats for seconds in wall_times([partial(run, step, repeats) for step in made])]


def run(step: Step, repeats: int) -> None:
    for _ in range(repeats - 1):
        step.call()
    step.wait(step.call())


def _crop_and_pool(maps: Any, boxes: Any) -> Any:
    """What TensorFlow's detectors do: the same samples, but for those beyond the map's outermost pixels."""
    import tensorflow as tf

    samples, (height, width) = WORKLOAD.output_size * WORKLOAD.sampling_ratio, maps.shape[1:3]
    start, end = (tf.reverse(corner, [1]) / WORKLOAD.stride - 0.5 for corner in (boxes[:, 1:3], boxes[:, 3:]))
    inset, last = (end - start) / samples / 2, tf.constant([height - 1, width - 1], tf.float32)
    corners = tf.concat([(start + inset) / last, (end - inset) / last], 1)
    crops = tf.image.crop_and_resize(maps, corners, tf.cast(boxes[:, 0], tf.int32), (samples, samples))
    return tf.nn.avg_pool2d(crops, WORKLOAD.sampling_ratio, WORKLOAD.sampling_ratio, "VALID")
