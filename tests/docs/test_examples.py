"""The scripts in examples/ do what they say."""

import re
import runpy
import sys

import pytest
import torch

from tests.support.paths import ROOT

EXAMPLES = ROOT / "examples"


@pytest.fixture
def example(monkeypatch, capsys, thread_count):
    """Runs a script in this process, and returns what it prints."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        thread_count(1)
        with torch.random.fork_rng(devices=[]):
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out.strip()

    return run


def test_the_detector_learns(example):
    output = example("detector.py", "--steps", "150")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert len(losses) == 10 and losses[-1] < losses[0] / 3
    assert int(re.search(r"found (\d+) of 300", output)[1]) > 200


@pytest.mark.slow
def test_the_detector_repeats_bit_for_bit_in_another_process(example, fresh_process):
    script = f"""
        import runpy, sys
        sys.argv[1:] = "--steps", "10"
        runpy.run_path({str(EXAMPLES / "detector.py")!r}, run_name="__main__")
    """
    first, other = (example("detector.py", "--steps", "10", "--seed", seed) for seed in "01")
    assert fresh_process(script) == first
    assert re.search("SHA-256.*", first)[0] != re.search("SHA-256.*", other)[0]


def run_keras_detector(fresh_process, backend, *arguments):
    """Its losses, and its numbers of true and false detections, which must not change when it is saved and loaded."""
    script = f"""
        import runpy, sys
        sys.argv[1:] = {arguments}
        runpy.run_path({str(EXAMPLES / "keras_detector.py")!r}, run_name="__main__")
    """
    output = fresh_process(script, KERAS_BACKEND=backend, OMP_NUM_THREADS="1")
    fitted, loaded = re.findall(r"model found (\d+) of 300 .* with (\d+) false", output)
    assert loaded == fitted
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)], *map(int, fitted)


@pytest.mark.keras
def test_the_keras_detector_starts_to_learn(fresh_process):
    losses, _, _ = run_keras_detector(fresh_process, "torch", "--steps", "3")
    assert len(losses) == 10 and losses[-1] < losses[0] * 2 / 3


@pytest.mark.keras
@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "arguments"),
    [
        pytest.param("tensorflow", [], marks=pytest.mark.tensorflow),
        pytest.param("tensorflow", ["--jit-compile"], marks=pytest.mark.tensorflow),
        pytest.param("jax", ["--jit-compile"], marks=pytest.mark.jax),
        ("torch", []),
        ("torch", ["--jit-compile"]),
    ],
    ids=["tensorflow", "tensorflow-xla", "jax", "torch", "torch-compile"],
)
def test_the_keras_detector_learns(fresh_process, backend, arguments):
    losses, found, false = run_keras_detector(fresh_process, backend, *arguments)
    assert losses[-1] < losses[0] / 3
    assert found > 280 and false < 20


def test_the_tracker_keeps_its_box_on_the_target(example):
    overlaps = re.findall(r"mean (\S+), worst (\S+)", example("tracker.py"))
    (mean_before, _), (_, worst_after) = [map(float, pair) for pair in overlaps]
    assert mean_before < 0.8 and worst_after > 0.9
