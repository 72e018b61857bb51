"""Show versions, check each device and its backend, and say what `regionops run` would patch and what to mend."""

import os
import platform
import subprocess
import tempfile
from collections.abc import Iterator

from regionops import __version__
from regionops.cli import packages, patches, probe
from regionops.cli.errors import one_line
from regionops.cli.startup.libraries import LIBRARIES
from regionops.runtime import cache
from regionops.runtime.cpu import threads

_FRAMEWORKS = {"numpy": "NumPy", "torch": "PyTorch", "jax": "JAX", "tensorflow": "TensorFlow"}
_PACKAGES = {"numpy": "NumPy", "numba": "Numba", "triton": "Triton"} | _FRAMEWORKS

_HOW_TO_REACH_THE_GPU = {
    "torch": "install a CUDA build of torch that your driver supports",
    "jax": "install JAX's CUDA plug-in, with: pip install 'jax[cuda13]' (or cuda12, for an older driver)",
    "tensorflow": "install 'tensorflow[and-cuda]' in place of tensorflow-cpu",
}


def run() -> int:
    """Print the report. The exit status is 1 if a self-check failed or could not run."""
    _print_versions()
    cache_obstacle = _cache_obstacle()
    _print_settings(cache_obstacle)
    reports = _check_frameworks()
    _print_patches(reports)

    if advice := [*_advice(reports, cache_obstacle)]:
        print("\nTo mend")
        for line in advice:
            print(f"  - {line}")
    passed = all(map(_passed, reports.values()))
    print("\nAll self-checks passed." if passed else "\nA self-check FAILED.")
    return 0 if passed else 1


def _print_versions() -> None:
    print("Versions")
    _print_row("regionops", __version__)
    _print_row("Python", f"{platform.python_version()} ({platform.system()}, {platform.machine()})")
    for module, name in _PACKAGES.items():
        _print_row(name, packages.version(module))


def _print_settings(cache_obstacle: str | None) -> None:
    print("\nSettings")
    _print_row("Kernel cache", f"{cache.folder()} ({'not writable' if cache_obstacle else 'writable'})")
    _print_row("CPU threads", f"{threads.default_count()} (PyTorch and TensorFlow use their own settings)")
    backend = os.environ.get("REGIONOPS_BACKEND")
    _print_row("Backend", f"{backend}, set by REGIONOPS_BACKEND" if backend else "automatic")


def _check_frameworks() -> dict[str, probe.Report]:
    print("\nDevices (a first run compiles kernels, which takes some seconds)", flush=True)
    reports = {}
    for module in filter(packages.is_installed, _FRAMEWORKS):
        report = reports[module] = probe.examine(module)
        for finding in report.findings:
            verdict = f"FAILED: {finding.failure}" if finding.failure else "passed"
            _print_row(_FRAMEWORKS[module], f"{finding.device}: {finding.backend}, self-check {verdict}")
        if report.breakdown:
            _print_row(_FRAMEWORKS[module], f"FAILED: {report.breakdown}")
    return reports


def _print_patches(reports: dict[str, probe.Report]) -> None:
    print("\nUnder `regionops run`", flush=True)
    for library in LIBRARIES:
        if not packages.is_installed(library.name):
            _print_row(library.name, "not installed")
        elif obstacle := patches.obstacle(library):
            _print_row(library.name, f"{packages.version(library.name)} would be left as it is: {obstacle}")
        else:
            _print_row(library.name, f"{packages.version(library.name)} would be patched")
            for module, why in patches.modules_left_out(library).items():
                _print_row(library.name, f"{module} would be left as it is: {why}")
            for finding in reports[library.framework].findings if library.framework in reports else []:
                reason = (
                    "there are no kernels for Apple GPUs" if finding.device == "mps" else finding.unavailable_reason
                )
                if reason:
                    _print_row(library.name, f"keeps its own kernels on {finding.device}: {reason}")


def _print_row(label: str, text: str) -> None:
    print(f"  {label:<14}{text}", flush=True)


def _passed(report: probe.Report) -> bool:
    return not report.breakdown and not any(finding.failure for finding in report.findings)


def _advice(reports: dict[str, probe.Report], cache_obstacle: str | None) -> Iterator[str]:
    gpu = _nvidia_gpu()
    for module, report in reports.items():
        yield from _framework_advice(module, report, gpu)
    if reports.keys() == {"numpy"}:
        yield "Gradients and GPUs need a framework: install torch, jax or tensorflow."
    if cache_obstacle:
        yield (
            f"The kernel cache cannot be written ({cache_obstacle}), so every process compiles again: "
            "set REGIONOPS_CACHE_DIR to a writable folder."
        )
    if unavailable_reason := packages.demo_obstacle():
        yield f"For `regionops demo`, {unavailable_reason}"


def _framework_advice(module: str, report: probe.Report, gpu: str | None) -> Iterator[str]:
    name = _FRAMEWORKS[module]
    if report.breakdown and not report.findings:
        yield f'{name} does not start: reinstall or remove it. `python -c "import {module}"` may say more.'
        return
    for finding in report.findings:
        if finding.unavailable_reason:
            yield f"{name} has no kernels on {finding.device}: {finding.unavailable_reason}."
    if not _passed(report):
        if os.environ.get("REGIONOPS_BACKEND"):
            yield f"{name} failed with REGIONOPS_BACKEND set: unset it, and check again."
        else:
            yield f"{name} failed: reinstall Numba (CPU) or Triton (GPU), or set REGIONOPS_BACKEND=portable."
    elif gpu and module in _HOW_TO_REACH_THE_GPU and all(finding.device == "cpu" for finding in report.findings):
        yield f"nvidia-smi sees a GPU ({gpu}) and {name} does not: {_how_to_reach_the_gpu(module)}."


def _how_to_reach_the_gpu(module: str) -> str:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "unset CUDA_VISIBLE_DEVICES, which hides it"
    if module == "jax" and os.environ.get("JAX_PLATFORMS") == "cpu":
        return "unset JAX_PLATFORMS, which hides it"
    return _HOW_TO_REACH_THE_GPU[module]


def _cache_obstacle() -> str | None:
    try:
        cache.folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=cache.folder()):
            return None
    except OSError as error:
        return one_line(error)


def _nvidia_gpu() -> str | None:
    """The name of the first GPU that the driver knows, whatever the frameworks make of it."""
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        names = subprocess.run(query, capture_output=True, text=True, check=True, timeout=20).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return names.partition("\n")[0].strip() or None
