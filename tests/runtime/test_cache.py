"""The kernel cache when it is cold, shared, damaged or unwritable."""

import compileall
import shutil
from pathlib import Path

import pytest

import regionops
from regionops.runtime import cache
from tests.support.isolation import at_once
from tests.support.marks import on_posix, only

CALL = """
    import logging, sys
    import numpy as np, regionops

    logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(message)s")

    def call(height=8, count=1, form=np.asarray):
        maps, boxes = np.ones((1, 4, height, 8), "f4"), np.tile(np.float32([0, 1, 1, 6, 6]), (count, 1))
        print(regionops.roi_pool(form(maps), form(boxes), 2).mean())

    call()
"""


FAMILIES = ["roi_pool", "roi_align", "ps_roi_pool", "deform_conv", "nms", "proposal"]


def fingerprints(fresh_process, path):
    modules = [f"regionops.ops.{family}.cpu.forward" for family in FAMILIES]
    script = f"from regionops.runtime import cache; print(*map(cache.fingerprint, {modules}))"
    return dict(zip(FAMILIES, fresh_process(script, PYTHONPATH=str(path)).split(), strict=True))


def test_an_edit_recompiles_only_what_depends_on_it(fresh_process, tmp_path):
    package = Path(shutil.copytree(Path(regionops.__file__).parent, tmp_path / "regionops"))
    before = fingerprints(fresh_process, tmp_path)
    for edited, expected in {
        "ops/deform_conv/cpu/samples.py": ["deform_conv"],
        "ops/nms/cpu/greedy.py": ["nms", "proposal"],
        "ops/roi_align/shapes.py": ["roi_align", "ps_roi_pool"],
        "ops/common/cpu/iou.py": FAMILIES,
        "runtime/cpu/simd.py": FAMILIES,
        "frameworks/numpy.py": [],
    }.items():
        with (package / edited).open("a") as source:
            source.write("CHANGED = 1\n")
        after = fingerprints(fresh_process, tmp_path)
        assert [family for family in FAMILIES if after[family] != before[family]] == expected, edited
        before = after


def test_an_edit_while_a_process_runs_does_not_give_its_old_code_the_new_fingerprint(fresh_process, tmp_path):
    edited = Path(shutil.copytree(Path(regionops.__file__).parent, tmp_path / "regionops")) / "ops/nms/shapes.py"
    before = fingerprints(fresh_process, tmp_path)["nms"]
    script = f"""
        from regionops.runtime import cache

        cache.fingerprint("regionops.ops.roi_pool.cpu.forward")
        with open({str(edited)!r}, "a") as source:
            source.write("CHANGED = 1")
        print(cache.fingerprint("regionops.ops.nms.cpu.forward"))
    """
    assert fresh_process(script, PYTHONPATH=str(tmp_path)) == before


@pytest.mark.parametrize("form", ["bytecode", "archive"])
@only(form=["archive"])
def test_releases_without_source_files_do_not_share_kernels(fresh_process, tmp_path, form):
    def fingerprint(name, change):
        package = Path(shutil.copytree(Path(regionops.__file__).parent, tmp_path / name / "regionops"))
        with (package / "ops/roi_pool/cpu/forward.py").open("a") as source:
            source.write(change)
        if form == "archive":
            path = shutil.make_archive(tmp_path / name, "zip", package.parent)
        else:
            path = str(package.parent)
            compileall.compile_dir(package, ddir="regionops", legacy=True, quiet=1)
            for source in package.rglob("*.py"):
                source.unlink()
        return fingerprints(fresh_process, path)["roi_pool"]

    assert fingerprint("old", "") == fingerprint("copy", "") != fingerprint("new", "CHANGED = 1")


def test_nothing_is_cached_where_the_modules_cannot_be_listed(monkeypatch, tmp_path):
    monkeypatch.setenv("REGIONOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("pkgutil.iter_modules", lambda *_: [])
    for cached in "fingerprint", "_summaries":
        monkeypatch.setattr(cache, cached, getattr(cache, cached).__wrapped__)
    cache.save(__name__, "kernel", "key", b"code")
    assert cache.load(__name__, "kernel", "key") is None and not any(tmp_path.iterdir())


@pytest.mark.slow
def test_processes_share_a_cold_cache_and_survive_a_damaged_one(fresh_process, tmp_path):
    cache = {"REGIONOPS_CACHE_DIR": str(tmp_path)}
    cold = at_once(lambda _: fresh_process(f"{CALL}\n    call(9, 3, np.asfortranarray)", **cache).splitlines(), 2)
    assert any("compiling roi_pool_forward_packed for the CPU" in lines for lines in cold)
    assert all(lines[-2:] == ["1.0", "1.0"] for lines in cold)
    assert fresh_process(CALL, **cache) == "1.0"
    (stored,) = tmp_path.glob("*/_fill_edges-*")
    stored.write_bytes(stored.read_bytes()[:-100])
    assert fresh_process(CALL, **cache).splitlines() == ["compiling _fill_edges for the CPU", "1.0"]


@on_posix
def test_threads_compile_once_even_if_the_cache_cannot_be_written(fresh_process):
    script = """
        import logging, sys
        from concurrent.futures import ThreadPoolExecutor
        from regionops.runtime.cpu.jit import kernel

        logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(message)s")

        @kernel
        def double(number):
            return 2 * number

        print(sum(ThreadPoolExecutor(8).map(double, range(8))))
    """
    assert fresh_process(script, REGIONOPS_CACHE_DIR="/dev/null/cache") == "compiling double for the CPU\n56"


@pytest.mark.gpu
@pytest.mark.triton
def test_processes_share_a_cold_gpu_cache_and_survive_a_damaged_one(fresh_process, tmp_path):
    script = """
        import torch, regionops
        maps, boxes = torch.ones(1, 4, 8, 8, device="cuda"), torch.tensor([[0.0, 1, 1, 6, 6]], device="cuda")
        print(regionops.roi_pool(maps, boxes, 2, backend="kernel").mean().item())
    """
    caches = {"REGIONOPS_CACHE_DIR": str(tmp_path / "ours"), "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    assert at_once(lambda _: fresh_process(script, **caches), 4) == ["1.0"] * 4
    for stored in filter(Path.is_file, tmp_path.rglob("*")):
        stored.write_bytes(stored.read_bytes()[: stored.stat().st_size // 2])
    assert fresh_process(script, **caches) == "1.0"
