"""Time and memory of the portable path. Each figure has a process of its own, since a peak cannot be reset."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

import regionops
from benchmarks import report, steps
from benchmarks.convolution import LAYERS
from benchmarks.frameworks import align_work, run
from benchmarks.measure import wall_times
from benchmarks.selection import THRESHOLD, boxes_and_scores
from benchmarks.steps import Work
from benchmarks.workloads import WORKLOADS


def _pool() -> Work:
    workload = WORKLOADS["vgg"]
    arrays = workload.maps(torch.float32, True, "cpu").permute(0, 2, 3, 1).numpy(), workload.boxes("cpu").numpy()
    options = {"return_indices": True, "layout": "NHWC", "backend": "portable"}
    return Work(
        lambda *arrays: regionops.roi_pool(*arrays, workload.output_size, 1 / workload.stride, **options), arrays
    )


def _convolution() -> Work:
    (images, channels, *sides), outputs, *_ = LAYERS["res3"]
    normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    maps, offset, mask, gradient = (normal((images, *sides, depth)) for depth in (channels, 18, 9, outputs))

    def convolve(maps, offset, weight, mask):
        return regionops.deform_conv2d(maps, offset, weight, padding=1, mask=mask, layout="NHWC", backend="portable")

    return Work(convolve, (maps, 2 * offset, normal((outputs, channels, 3, 3)), mask), 4, gradient)


def _nms() -> Work:
    arrays = [array[None].numpy() for array in boxes_and_scores("clusters", 12_000, "cpu")]
    return Work(partial(regionops.padded_nms, iou_threshold=THRESHOLD, max_output=12_000, backend="portable"), arrays)


WORK = {
    "roi_align on box, forward and backward": partial(align_work, "portable"),
    "roi_pool with indices on vgg": _pool,
    "deform_conv2d on res3, forward and backward": _convolution,
    "padded_nms of 12,000 clusters": _nms,
}


def tables(device: str) -> Iterator[report.Table]:
    frameworks = [name for name in steps.available(device) if "eager" not in name]

    def row(work: str, framework: str) -> list[str]:
        command = [sys.executable, "-m", __name__, work, framework, device, str(torch.get_num_threads())]
        environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        seconds, peak = json.loads(subprocess.check_output(command, env=environment))
        return [work, framework, report.figure(seconds, 1e3), f"{peak / 1e9:.2f}"]

    rows = [row(work, framework) for work in WORK for framework in frameworks]
    yield report.Table("portable", ["Work", "Called from", "Time (ms)", "Peak (GB)"], rows)


def _measure(work: str, framework: str, device: str, threads: str) -> tuple[float, int]:
    """Seconds, and the peak in bytes: of the whole process on the CPU, and of the framework's arrays on a GPU."""
    torch.set_num_threads(int(threads))
    step = steps.available(device)[framework](WORK[work](), device)
    run(step, 1)
    (seconds,) = wall_times([partial(run, step, 1)])
    if device == "cpu":
        # getrusage would report the parent's peak, if that is higher.
        return seconds, 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    if framework == "PyTorch":
        return seconds, torch.cuda.max_memory_allocated()
    if framework.startswith("TensorFlow"):
        return seconds, sys.modules["tensorflow"].config.experimental.get_memory_info("GPU:0")["peak"]
    return seconds, sys.modules["jax"].devices()[0].memory_stats()["peak_bytes_in_use"]


if __name__ == "__main__":
    print(json.dumps(_measure(*sys.argv[1:])))
