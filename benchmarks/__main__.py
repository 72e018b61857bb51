"""Time every workload beside its peers and its floor, and write tables and charts."""

import argparse
import contextlib
import os
import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks import (
    attention,
    convolution,
    detectors,
    frameworks,
    growth,
    measure,
    overlap,
    pooling,
    portable,
    position_sensitive,
    report,
    selection,
    stages,
    sweep,
    transformers_models,
)

SUITES = (pooling, position_sensitive, convolution, attention, selection, overlap)
FIRST_CALLS = {operator: arguments for suite in SUITES for operator, arguments in suite.FIRST_CALLS.items()}
SECTIONS = {
    "frameworks": frameworks.table,
    "portable": portable.table,
    "detectors": detectors.table,
    "transformers": transformers_models.table,
    "growth": growth.table,
    "sweep": sweep.table,
    "stages": stages.table,  # last, since a profiler may leave later launches slower
}
PACKAGES = ("jax", "tensorflow", "numba", "triton", "torch", "torchvision", "transformers", "onnxruntime", "openvino")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, default=2, help="for everyone, on the CPU (default: 2)")
    parser.add_argument("--only", nargs="+", metavar="NAME", help=f"operators, or any of {', '.join(SECTIONS)}")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"), metavar="FOLDER")
    arguments = parser.parse_args()
    device = arguments.device
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no CUDA device")
    builders = [build for suite in SUITES for build in suite.rows(device)]
    known = [*dict.fromkeys(build.args[0] for build in builders), *SECTIONS]
    chosen = arguments.only or known
    if not set(chosen) <= set(known):
        parser.error(f"--only takes any of {', '.join(known)}")
    builders = [build for build in builders if build.args[0] in chosen]
    arguments.out.mkdir(parents=True, exist_ok=True)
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
    tables: list[str] = []

    def publish(table: str) -> None:
        """At once, so that a run that is cut short keeps what it has."""
        print(table, end="\n\n", flush=True)
        tables.append(table)
        heading = f"{hardware}; copies at {bandwidth / 1e9:.0f} GB/s; {_versions()}."
        (arguments.out / f"{device}.md").write_text("\n\n".join([heading, *tables]) + "\n")

    if results:
        publish(report.table(results, device))
        for name, charted in (device, results), (f"{device}-headline", [*filter(report.is_headline, results)]):
            report.chart(charted, f"regionops on {hardware}", arguments.out / f"{name}.png")
    if operators := [name for name in chosen if name in FIRST_CALLS]:
        publish(_first_calls(operators, device))
    for name in filter(SECTIONS.__contains__, chosen):
        publish(SECTIONS[name](device))


def _first_calls(operators: list[str], device: str) -> str:
    def row(operator: str) -> list[str]:
        times = measure.first_calls(operator, FIRST_CALLS[operator], device)
        return [f"`{operator}`", *(f"{seconds:.1f}" for seconds in times)]

    # Side by side, where each process can have eight cores to itself.
    with ThreadPoolExecutor(max((os.cpu_count() or 1) // 8, 1)) as pool:
        rows = list(pool.map(row, operators))
    return report.markdown(["First call", "Empty cache (s)", "Full cache (s)"], rows, labels=1)


def _processor() -> str:
    with contextlib.suppress(OSError, IndexError):
        return Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t :")
    return platform.machine()


def _versions() -> str:
    found = [f"Python {platform.python_version()}"]
    for package in PACKAGES:
        if package in sys.modules:
            found.append(f"{package} {sys.modules[package].__version__.split('-')[0].split('+')[0]}")
    return ", ".join(found)


if __name__ == "__main__":
    main()
