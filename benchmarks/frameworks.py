"""`roi_align` on `box`, forward and backward, from each framework."""

from functools import partial
from typing import Any

import numpy as np
import torch

import regionops
from benchmarks import report, steps
from benchmarks.measure import relative_difference, wall_times
from benchmarks.steps import Step, Work
from benchmarks.workloads import WORKLOADS

WORKLOAD = WORKLOADS["box"]


def align_work(backend: str | None) -> Work:
    maps, boxes = WORKLOAD.maps(torch.float32, True, "cpu").permute(0, 2, 3, 1).numpy(), WORKLOAD.boxes("cpu").numpy()
    size = WORKLOAD.output_size
    gradient = np.random.default_rng(0).standard_normal((len(boxes), size, size, maps.shape[3]), np.float32)
    options = {"spatial_scale": 1 / WORKLOAD.stride, "sampling_ratio": WORKLOAD.sampling_ratio, "aligned": True}
    align = partial(regionops.roi_align, output_size=size, layout="NHWC", backend=backend, **options)
    return Work(align, (maps, boxes), 1, gradient)


def table(device: str) -> str:
    work, makers = align_work(None), steps.available(device)
    made = {name: make(work, device) for name, make in makers.items() if "XLA" not in name}
    expected = [tensor.cpu() for tensor in made["PyTorch"].call()]
    for name, step in made.items():
        found = [each.cpu() if name == "PyTorch" else torch.tensor(np.asarray(each)) for each in step.call()]
        if max(map(relative_difference, found, expected)):
            raise AssertionError(f"roi_align from {name} is not what it is from PyTorch")
    if in_a_graph := makers.get("TensorFlow, graph"):
        made["`tf.image.crop_and_resize`, graph"] = in_a_graph(work._replace(function=_crop_and_pool), device)

    # On a GPU, Python runs ahead as it does in a model.
    repeats = 50 if device == "cuda" else 1
    times = [seconds / repeats for seconds in wall_times([partial(run, step, repeats) for step in made.values()])]
    unit, scale = report.UNITS[device]
    rows = [[name, f"{time * scale:.0f}", f"{time / times[0]:.2f}"] for name, time in zip(made, times, strict=True)]
    return report.markdown(["Called from", f"Time ({unit})", "Over PyTorch's"], rows, labels=1)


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
