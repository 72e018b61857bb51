"""The command line, as a user meets it."""

import logging
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import ExifTags, Image

import regionops
from regionops.cli import info, main, packages, patches, photographs, pooling, probe, refine
from regionops.cli.progress import showing_compilations
from regionops.runtime import cache, notice
from tests.support.marks import on_posix, only

HEALTHY = probe.Report([probe.Finding("cpu", "Numba kernels")], None)


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in ("REGIONOPS_BACKEND", "CUDA_VISIBLE_DEVICES", "JAX_PLATFORMS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def installed(monkeypatch):
    """Makes the command line believe that only the given modules are installed."""
    return lambda *modules: monkeypatch.setattr(packages, "is_installed", modules.__contains__)


@pytest.fixture
def fake_module(monkeypatch, tmp_path):
    """Puts a module with the given source ahead of the real one, for the processes that `info` starts."""

    def write(name, source):
        (tmp_path / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    return write


@pytest.fixture
def refusal(monkeypatch, capsys):
    """Runs a command that must fail in one line before any pooling, and returns that line."""
    monkeypatch.setattr(pooling, "pool_with_each_operator", lambda *_: pytest.fail("the slow work began"))

    def run(*arguments):
        assert main(arguments) == 1
        out, error = capsys.readouterr()
        assert out == ""
        assert error.startswith(f"regionops {arguments[0]}: ")
        assert error.count("\n") == 1
        return error

    return run


def run_without(modules, *arguments):
    """`python -m regionops` in a process that cannot import these modules."""
    program = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({modules.split()})); "
        "runpy.run_module('regionops', run_name='__main__')"
    )
    return subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)


def noise(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def test_version_needs_no_compiler_framework_or_extra():
    result = run_without("numba triton torch jax tensorflow skimage matplotlib PIL", "--version")
    assert (result.returncode, result.stdout) == (0, f"regionops {regionops.__version__}\n")


def test_no_command_shows_the_commands(capsys):
    assert main([]) == 0
    assert "{info,demo,run,warmup}" in capsys.readouterr().out


@pytest.mark.parametrize("command", ["info", "demo"])
def test_unknown_backend_is_refused(command, monkeypatch, refusal):
    monkeypatch.setenv("REGIONOPS_BACKEND", "fast")
    assert "REGIONOPS_BACKEND must be 'kernel' or 'portable', got 'fast'" in refusal(command)


def test_compilations_are_shown_only_while_asked_for(capsys):
    with showing_compilations():
        notice.logger.info("compiling %s for the CPU", "this")
    notice.logger.info("compiling %s for the CPU", "that")
    assert capsys.readouterr().err == "  compiling this for the CPU (first run only) ...\n"
    assert notice.logger.level == logging.NOTSET


class TestInfo:
    @pytest.mark.jax
    @pytest.mark.tensorflow
    @pytest.mark.slow
    def test_every_framework_passes_quietly(self, capfd):
        status = main(["info"])
        out, error = capfd.readouterr()
        assert (status, error) == (0, ""), out
        assert re.search(rf"NumPy +{re.escape(np.__version__)}\n", out)
        assert str(cache.folder()) in out
        for framework in ("NumPy", "PyTorch", "JAX", "TensorFlow"):
            assert re.search(rf"{framework} +cpu: Numba kernels, self-check passed", out)
        assert re.search(r"torchvision +\d\S+ would be patched\n", out)

    def test_bare_installation_with_no_cache_and_a_chosen_backend(self, installed, monkeypatch, tmp_path, capsys):
        installed("numpy", "numba")
        (tmp_path / "file").touch()
        monkeypatch.setenv("REGIONOPS_CACHE_DIR", str(tmp_path / "file" / "cache"))
        monkeypatch.setenv("REGIONOPS_BACKEND", "portable")
        assert main(["info"]) == 0
        out = capsys.readouterr().out
        missing = ["Triton", "PyTorch", "JAX", "TensorFlow", "torchvision", "transformers", "ultralytics"]
        assert re.findall(r"(\w+) +not installed", out) == missing
        assert "cpu: portable path, self-check passed" in out
        assert "(not writable)" in out
        assert "set REGIONOPS_CACHE_DIR" in out
        assert "pip install scikit-image matplotlib pillow" in out

    @pytest.mark.parametrize(
        ("source", "reason"),
        [
            ("print('noise', end=''); raise ImportError('no\\nlibrary')", "ImportError: no library"),
            ("import os; os._exit(3)", "the process ended with status 3"),
            pytest.param("import os; os.kill(os.getpid(), 9)", "the process crashed", marks=on_posix),
        ],
    )
    def test_framework_that_does_not_start(self, source, reason, installed, fake_module, capsys):
        installed("torch")
        fake_module("torch", source)
        assert main(["info"]) == 1
        out = capsys.readouterr().out
        assert f"FAILED: {reason}" in out
        assert "PyTorch does not start" in out
        assert "noise" not in out

    def test_wrong_numbers_fail_the_self_check(self, installed, fake_module, capsys):
        installed("numpy")
        fake_module("sitecustomize", "import regionops; regionops.roi_align = lambda maps, *_, **__: maps")
        assert main(["info"]) == 1
        assert "self-check FAILED: roi_align gave [0.0, 1.0, 4.0, 5.0]" in capsys.readouterr().out

    @on_posix
    def test_gpu_that_only_the_driver_sees(self, installed, monkeypatch, tmp_path, capsys):
        installed("numpy", "torch")
        monkeypatch.setattr(probe, "examine", lambda _: HEALTHY)
        (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho NVIDIA A100\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        assert main(["info"]) == 0
        assert "(NVIDIA A100) and PyTorch does not: install a CUDA build" in capsys.readouterr().out
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        assert main(["info"]) == 0
        assert "unset CUDA_VISIBLE_DEVICES" in capsys.readouterr().out

    def test_gpu_without_kernels(self, installed, monkeypatch, capsys):
        installed("torch")
        gpu = probe.Finding("cuda:0", "portable path", unavailable_reason="Triton is not installed")
        monkeypatch.setattr(probe, "examine", lambda _: probe.Report([*HEALTHY.findings, gpu], None))
        monkeypatch.setattr(info, "_nvidia_gpu", lambda: "NVIDIA A100")
        assert main(["info"]) == 0
        out = capsys.readouterr().out
        assert "PyTorch has no kernels on cuda:0: Triton is not installed." in out
        assert "nvidia-smi" not in out

    def test_file_in_the_working_directory_is_not_taken_for_a_framework(self, tmp_path, monkeypatch):
        monkeypatch.setattr(sys, "path", [*map(os.path.abspath, filter(None, sys.path))])
        monkeypatch.setenv("REGIONOPS_BACKEND", "portable")
        (tmp_path / "numpy.py").write_text("raise SystemExit(3)")
        assert probe.examine("numpy") == probe.Report([probe.Finding("cpu", "portable path")], None)

    def test_torchvision_would_be_patched(self, installed, capsys):
        installed("torchvision")
        assert main(["info"]) == 0
        assert re.search(r"torchvision +\d\S+ would be patched\n", capsys.readouterr().out)

    @pytest.mark.parametrize(
        ("source", "reason"),
        [
            ("__version__ = '99'", "torchvision 99 is not laid out as .* ops.boxes.nms is missing"),
            ("raise RuntimeError('no nms')", r"it cannot be imported \(RuntimeError: no nms\)"),
            ("import os; os._exit(3)", "the process ended with status 3"),
        ],
    )
    def test_torchvision_that_cannot_be_patched(self, source, reason, installed, fake_module, capsys):
        installed("torchvision")
        fake_module("torchvision", source)
        assert main(["info"]) == 0
        assert re.search(f"torchvision .* would be left as it is: {reason}", capsys.readouterr().out)

    def test_gpus_on_which_torchvision_keeps_its_kernels(self, installed, monkeypatch, capsys):
        installed("torch", "torchvision")
        gpus = [
            probe.Finding("cuda:0", "Triton kernels"),
            probe.Finding("cuda:1", "portable path", unavailable_reason="it is too old"),
            probe.Finding("mps", "portable path"),
        ]
        monkeypatch.setattr(probe, "examine", lambda _: probe.Report([*HEALTHY.findings, *gpus], None))
        monkeypatch.setattr(patches, "obstacle", lambda _: None)
        assert main(["info"]) == 0
        assert re.findall("torchvision +keeps its own kernels on (.*)", capsys.readouterr().out) == [
            "cuda:1: it is too old",
            "mps: there are no kernels for Apple GPUs",
        ]


class TestDemo:
    def test_runs_with_no_framework_and_no_downloader(self):
        result = run_without("torch jax tensorflow triton pooch", "demo")
        assert result.returncode == 0, result.stderr
        before, after = re.search(r"all \d+ boxes +([\d.]+) px +([\d.]+) px", result.stdout).groups()
        assert float(before) == 10
        assert float(after) < 1
        assert "with roi_align_rotated" in result.stdout
        with Image.open("regionops-demo.png") as picture:
            assert np.asarray(picture.convert("L")).std() > 50

    @pytest.mark.parametrize(("size", "out"), [((1, 1), "out.JPG"), ((3, 2000), "out.pdf")])
    @only(out=["out.JPG"])
    def test_own_photograph_of_an_extreme_shape(self, size, out, tmp_path):
        Image.fromarray(noise(*size)).save("own.png")
        assert main(["demo", "--image", "own.png", "--out", out]) == 0
        assert (tmp_path / out).read_bytes().startswith(b"%PDF" if out.endswith("pdf") else b"\xff\xd8")

    @pytest.mark.parametrize(
        ("name", "reason"),
        [("absent.png", "No such file"), ("words.png", "not an image"), ("cut.png", "truncated"), (".", "")],
    )
    def test_unreadable_image(self, name, reason, refusal, tmp_path):
        (tmp_path / "words.png").write_text("words")
        Image.fromarray(noise(64, 64)).save("cut.png")
        os.truncate("cut.png", 2000)
        assert re.search(f"cannot read {name}: .*{reason}", refusal("demo", "--image", name))
        assert not (tmp_path / "regionops-demo.png").exists()

    @pytest.mark.parametrize("out", ["absent/out.png", "folder.png", "out.xyz", "out"])
    def test_unwritable_destination(self, out, refusal, tmp_path):
        (tmp_path / "folder.png").mkdir()
        assert "cannot write" in refusal("demo", "--out", out)

    def test_photograph_is_not_overwritten(self, refusal):
        Image.fromarray(noise(8, 8)).save("own.png")
        assert "overwrite" in refusal("demo", "--image", "own.png", "--out", "./own.png")

    def test_missing_extra(self, installed, refusal):
        installed("matplotlib")
        assert refusal("demo").endswith("pip install scikit-image pillow\n")

    def test_operators_pool_the_same_pixels(self):
        photograph = np.zeros((40, 40, 3), np.float32)
        photograph[5:33, 7:35] = 1
        pooled = pooling.pool_with_each_operator(photograph, np.array([[0, 7, 5, 35, 33]], np.float32))
        for bins in pooled.values():
            assert bins.min() > 0.85
            np.testing.assert_allclose(bins, bins[:, ::-1, ::-1], atol=1e-6)

    @pytest.mark.parametrize("degrees", [30, 74, -120])
    def test_a_tilted_object_is_pooled_upright_from_within_its_outline(self, degrees):
        upright = np.zeros((200, 200, 3), np.uint8)
        upright[58:142, 72:128, 0] = 255
        upright[58:86, 72:100, 1] = 255  # the top left, which tells a turn from a mirror image
        tilted = np.asarray(Image.fromarray(upright).rotate(-degrees), np.float32) / 255
        box = pooling.RotatedBox(100, 100, 56, 84, degrees)
        pooled = pooling.pool_rotated_box(tilted, box)
        assert np.abs(pooled.bins - upright[58:142:2, 72:128:2] / 255).mean() < 0.02

        rows, columns = np.nonzero(tilted[..., 0])
        np.testing.assert_allclose(box.enclosing()[1:], [columns.min(), rows.min(), columns.max(), rows.max()], atol=2)
        x, y = (0.9 * box.corners()[0] + 0.1 * box.corners()[2]).astype(int)
        assert tilted[y, x, 1] == 1
        assert pooled.enclosing_bins[..., 0].sum() == pytest.approx(pooled.bins[..., 0].size, rel=0.03)

    @pytest.mark.parametrize("size", [(1, 1), (1, 768), (768, 2), (480, 640)])
    def test_the_rotated_box_fits_a_photograph_of_any_size(self, size):
        photograph = np.ones((*size, 3), np.float32)
        box = pooling.place_rotated_box(photograph, pooling.ANY_ROTATED_SPOT)
        assert ((box.corners() > 0) & (box.corners() < size[::-1])).all()
        pooled = pooling.pool_rotated_box(photograph, box)
        np.testing.assert_allclose(pooled.bins, 1, atol=1e-5)
        np.testing.assert_allclose(pooled.enclosing_bins, 1, atol=1e-5)

    def test_boxes_find_a_known_shift_whatever_the_disparity_claims(self):
        coarse = Image.fromarray(noise(8, 16))
        left = np.asarray(coarse.resize((256, 128), Image.Resampling.BICUBIC), np.float32) / 255
        right = np.roll(left, -7, axis=1)
        disparity = np.full(left.shape[:2], 7, np.float32)
        disparity[::2] = np.inf
        np.testing.assert_allclose(refine.refine_stereo_boxes(left, right, disparity).errors[-1], 0, atol=0.2)
        misled = refine.refine_stereo_boxes(left, right, disparity + 2)
        np.testing.assert_allclose(misled.errors[-1], 2, atol=0.2)


class TestPhotographs:
    @pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK"])
    def test_modes(self, mode, tmp_path):
        pixels = np.zeros((4, 6, 3), np.uint8)
        pixels[:, 3:] = 255
        Image.fromarray(pixels).convert(mode).save("own.tiff")
        np.testing.assert_array_equal(photographs.read(tmp_path / "own.tiff"), pixels / 255)

    def test_transparency_lies_on_white(self, tmp_path):
        Image.new("RGBA", (2, 2), (255, 0, 0, 0)).save("own.png")
        assert (photographs.read(tmp_path / "own.png") == 1).all()

    def test_sixteen_bits_are_not_clipped(self, tmp_path):
        Image.fromarray(np.array([[0, 1000, 4000]], np.uint16)).save("own.png")
        np.testing.assert_allclose(photographs.read(tmp_path / "own.png")[0, :, 0], [0, 0.25, 1])

    def test_exif_rotation(self, tmp_path):
        pixels, exif = noise(4, 6), Image.Exif()
        exif[ExifTags.Base.Orientation] = 6
        Image.fromarray(pixels).save("own.png", exif=exif)
        np.testing.assert_allclose(photographs.read(tmp_path / "own.png"), np.rot90(pixels, -1) / 255)

    def test_huge_photograph_is_reduced(self, monkeypatch, tmp_path):
        Image.new("RGB", (4000, 2000), "red").save("own.jpg")
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
        assert photographs.read(tmp_path / "own.jpg").shape == (384, 768, 3)
        assert Image.MAX_IMAGE_PIXELS == 1000
