"""Time every workload beside its peers and its floor, and write a table and a chart."""

import argparse
import contextlib
import importlib.metadata
import os
import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks import convolution, measure, pooling, position_sensitive, report, selection, stages

SUITES = (pooling, position_sensitive, convolution, selection)
FIRST_CALLS = {operator: arguments for suite in SUITES for operator, arguments in suite.FIRST_CALLS.items()}
PACKAGES = ("numba", "triton", "torch", "torchvision", "onnxruntime", "openvino")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, default=2, help="for everyone, on the CPU (default: 2)")
    parser.add_argument("--only", nargs="+", metavar="OPERATOR", help="measure these operators alone")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"), metavar="FOLDER")
    arguments = parser.parse_args()
    device = arguments.device
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no CUDA device")
    builders = [build for suite in SUITES for build in suite.rows(device)]
    known = [*dict.fromkeys(build.args[0] for build in builders)]
    operators = arguments.only or known
    if unknown := set(operators) - set(known):
        parser.error(f"no row measures {', '.join(sorted(unknown))}")
    builders = [build for build in builders if build.args[0] in operators]
    arguments.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(arguments.threads)
    torch.backends.cudnn.allow_tf32 = False  # float32 means float32 for the floor too

    bandwidth = measure.copy_bandwidth(device)
    results = []
    for number, build in enumerate(builders, 1):
        row = build()
        print(
            f"[{number}/{len(builders)}] {row.operator}, {row.workload}, {row.variant}, {row.passes}", file=sys.stderr
        )
        results.append(measure.measure(row, device, bandwidth))

    def first_call(operator: str) -> str:
        cold, warm = measure.first_calls(operator, FIRST_CALLS[operator], device)
        return f"| `{operator}` | {cold:.1f} | {warm:.1f} |"

    # Side by side, where each process can have two cores to itself.
    with ThreadPoolExecutor(max((os.cpu_count() or 1) // 2, 1)) as pool:
        first_calls = list(pool.map(first_call, [operator for operator in operators if operator in FIRST_CALLS]))

    hardware = torch.cuda.get_device_name() if device == "cuda" else f"{_processor()}, {arguments.threads} threads"
    text = "\n\n".join(
        [
            f"{hardware}; copies at {bandwidth / 1e9:.0f} GB/s; {_versions()}.",
            report.table(results, device),
            *([stages.table(device)] if "MultiProposal" in operators else []),
            "\n".join(["| First call | Empty cache (s) | Full cache (s) |", "| --- | --: | --: |", *first_calls]),
        ]
    )
    print(text)
    (arguments.out / f"{device}.md").write_text(text + "\n")
    report.chart(results, f"regionops on {hardware}", arguments.out / f"{device}.png")


def _processor() -> str:
    with contextlib.suppress(OSError, IndexError):
        return Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t :")
    return platform.machine()


def _versions() -> str:
    found = [f"Python {platform.python_version()}"]
    for package in PACKAGES:
        if package in sys.modules:
            found.append(f"{package} {importlib.metadata.version(package)}")
    return ", ".join(found)


if __name__ == "__main__":
    main()
