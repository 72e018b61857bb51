"""Programs frozen by PyInstaller."""

import importlib.metadata
import importlib.util
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import regionops
from regionops._pyinstaller import hook_folders
from tests.support.paths import ROOT

FRAMEWORKS = {"jax", "keras", "tensorflow", "torch", "torchvision", "triton"}

POOL = """
import importlib.util
import numpy as np
import regionops

ramp = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)
print(regionops.roi_pool(ramp, np.float32([[0, 0, 0, 3, 3]]), 2, backend="kernel").ravel().tolist())
print([name for name in ("jax", "tensorflow", "torch", "triton") if importlib.util.find_spec(name)])
"""
COMPILE = """
import triton
from regionops.frameworks.precompile import compile_for_gpu
from regionops.ops.common.warmup import Setting
from regionops.ops.roi_pool.warmup import CALLS
from regionops.runtime.cuda import targets

assert targets.unavailable_reason(90) is None, targets.unavailable_reason(90)
op, options, inputs = next(iter(CALLS["roi_pool"](Setting("float32", "NCHW", 32, 7))))
compile_for_gpu(90, op.forward, options, tuple(op.forward.inputs.flatten(inputs)), ())
"""


@pytest.fixture(scope="module")
def hook():
    (folder,) = hook_folders()
    return runpy.run_path(str(Path(folder, "hook-regionops.py")))


def test_the_entry_point_names_the_hooks():
    declared = (ROOT / "pyproject.toml").read_text("utf-8").partition("[project.entry-points.pyinstaller40]")[2]
    assert importlib.metadata.EntryPoint("", declared.split('"')[1], "").load() is hook_folders


def test_modules_that_are_imported_by_name_are_bundled_with_their_sources(hook):
    by_name = "frameworks.numpy", "ops.roi_pool.cpu", "ops.roi_pool.cuda.backward", "compat.dcn_v2", "torch"
    assert {f"regionops.{name}" for name in by_name} <= set(hook["hiddenimports"])
    assert not [name for name in hook["hiddenimports"] if "cli" in name.split(".")]
    assert "py" in hook["module_collection_mode"].split("+")


@pytest.mark.parametrize(
    ("imported", "bundled"),
    [("", ""), ("torch", "torch triton"), ("jax", "jax triton"), ("tensorflow keras", "tensorflow keras triton")],
)
def test_only_the_frameworks_of_the_program_are_bundled(hook, imported, bundled):
    added = hook["imports_for"](set(imported.split()))
    assert set(hook["excludedimports"]) == FRAMEWORKS
    assert {name.partition(".")[0] for name in added} == set(bundled.split())


@pytest.mark.slow
@pytest.mark.parametrize("with_triton", [False, True])
def test_a_program_builds_and_runs(with_triton, tmp_path):
    pytest.importorskip("PyInstaller")
    if with_triton and not importlib.util.find_spec("triton"):
        pytest.skip("needs Triton")
    (tmp_path / "pool.py").write_text(COMPILE + POOL if with_triton else POOL)
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = str(Path(regionops.__file__).parents[1])
    # Triton itself would bring in PyTorch, and minutes of analysis.
    options = ["--exclude-module=torch", "--exclude-module=matplotlib"] if with_triton else []
    subprocess.run(
        [sys.executable, "-m", "PyInstaller", *options, "pool.py"], cwd=tmp_path, env=environment, check=True
    )

    cache = tmp_path / "cache"
    environment |= {"PYTHONPATH": "", "REGIONOPS_CACHE_DIR": str(cache), "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    output = subprocess.check_output([tmp_path / "dist/pool/pool"], env=environment, text=True, timeout=600)
    assert output.splitlines() == ["[5.0, 7.0, 13.0, 15.0]", "['triton']" if with_triton else "[]"]
    kernels = [path.read_bytes() for path in cache.glob("*/*")]
    assert kernels and any(b"sm_90" in kernel for kernel in kernels) == with_triton
