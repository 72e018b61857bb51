"""Time every workload beside its peers and its floor, and write the results as CSV and as a chart."""

import argparse
import contextlib
import os
import platform
import sys
from importlib import metadata
from pathlib import Path

import torch

from benchmarks import (
    chart,
    detectors,
    first_calls,
    frameworks,
    growth,
    measure,
    portable,
    report,
    stages,
    sweep,
    transformers_models,
)
from benchmarks.suites import SUITES

SECTIONS = {
    "first-calls": first_calls.tables,
    "frameworks": frameworks.tables,
    "portable": portable.tables,
    "detectors": detectors.tables,
    "transformers": transformers_models.tables,
    "growth": growth.tables,
    "sweep": sweep.tables,
    "stages": stages.tables,  # last, since a profiler may leave later launches slower
}
PACKAGES = (
    "numba",
    "triton",
    "torch",
    "torchvision",
    "jax",
    "tensorflow",
    "tensorflow-cpu",
    "transformers",
    "onnxruntime",
    "openvino",
)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, default=2, help="for everyone, on the CPU (default: 2)")
    parser.add_argument(
        "--only", nargs="+", metavar="NAME", help=f"operators, 'operators' for all, or any of {', '.join(SECTIONS)}"
    )
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"), metavar="FOLDER")
    arguments = parser.parse_args()
    device = arguments.device
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no CUDA device")
    builders = [build for suite in SUITES for build in suite.rows(device)]
    all_operators = [*dict.fromkeys(build.args[0] for build in builders)]
    known = ["operators", *all_operators, *SECTIONS]
    chosen = arguments.only or ["operators", *SECTIONS]
    if not set(chosen) <= set(known):
        parser.error(f"--only takes any of {', '.join(known)}")
    builders = [build for build in builders if build.args[0] in chosen or "operators" in chosen]
    folder = arguments.out / device
    folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(arguments.threads)
    os.environ["OMP_NUM_THREADS"] = str(arguments.threads)  # for the kernels under JAX
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    torch.backends.cudnn.allow_tf32 = False  # float32 means float32 for the floor too
    # A model hands its backward pass to the GPU's thread once, not once an operator. That can take a millisecond.
    torch.autograd.set_multithreading_enabled(False)

    bandwidth = measure.copy_bandwidth(device)
    results = []
    for number, build in enumerate(builders, 1):
        row = build()
        print(
            f"[{number}/{len(builders)}] {row.operator}, {row.workload}, {row.variant}, {row.passes}", file=sys.stderr
        )
        results.append(measure.measure(row, device, bandwidth))
    hardware = torch.cuda.get_device_name() if device == "cuda" else f"{_processor()}, {arguments.threads} threads"

    def publish(table: report.Table) -> None:
        """At once, so that a run that is cut short keeps what it has."""
        print(table.markdown(), end="\n\n", flush=True)
        table.save(folder)

    if results:
        publish(report.operator_table(results, device))
        (folder / "machine.txt").write_text(
            f"{hardware}\nCopies at {bandwidth / 1e9:.0f} GB/s\n{_versions()}\n", "utf-8"
        )
        chart.draw(arguments.out)
    for name in filter(SECTIONS.__contains__, chosen):
        for table in SECTIONS[name](device):
            publish(table)


def _processor() -> str:
    with contextlib.suppress(OSError, IndexError):
        return Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t :")
    return platform.machine()


def _versions() -> str:
    found = [f"Python {platform.python_version()}"]
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found.append(f"{package} {metadata.version(package).partition('+')[0]}")
    return ", ".join(found)


if __name__ == "__main__":
    main()
