"""`regionops warmup` compiles what real calls then look for."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest
import torch

from regionops.cli import main
from regionops.cli.precompile import OPERATORS, warm_up
from regionops.frameworks.torch import execution
from regionops.ops.common.warmup import LAYOUTS, Setting
from regionops.runtime.cpu import jit
from regionops.runtime.cuda import compiler, targets
from tests.support.case import collect
from tests.support.marks import on_posix, only
from tests.support.model_inputs import ModelInputs
from tests.support.recording import variants


def call(name, *arguments):
    """An operator as a model calls it, forward and backward."""
    output = dict(collect("MODEL_CALLS"))[name](ModelInputs(*arguments))
    if output.requires_grad:
        output.backward(torch.zeros_like(output))


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.usefixtures("no_strategy_compiled")
def test_a_warm_up_meets_every_cpu_kernel_of_a_real_call(monkeypatch, name):
    met, run = [], jit.kernel.__call__

    def note(kernel, *arguments):
        met.append((kernel._function, jit._variant(arguments)))
        return run(kernel, *arguments)

    monkeypatch.setattr(jit.kernel, "__call__", note)
    setting = Setting("float32", "NCHW", 8, 2)
    warm_up(name, setting, None)
    warmed_up = len(met)
    call(name, setting, "cpu", 41, 50, 1500)
    assert met[warmed_up:] and set(met[warmed_up:]) <= set(met[:warmed_up])


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("memory", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.triton
@only(dtype=["float16"])
def test_a_warm_up_meets_every_gpu_kernel_of_a_real_call(monkeypatch, name, memory, dtype):
    met = []

    def record(primitive, options, backend, tensors, specs):
        recipe = execution.record(primitive, options, tensors, specs, 90)
        met.extend(variants(recipe.launches, 90))
        return [execution.allocate(spec, "meta") if spec.shape else torch.tensor(1) for spec in recipe.outputs]

    monkeypatch.setattr(compiler, "build", lambda *arguments: met.extend(variants(*arguments)))
    monkeypatch.setattr(execution, "execute", record)
    setting = Setting(dtype, memory, 256, 7)
    warm_up(name, setting, 90)
    warmed_up = len(met)
    for sizes in (200, 304, 7), (25, 39, 9000):
        call(name, setting, "meta", *sizes)
    assert met[warmed_up:] and not {variant[1] for variant in set(met[warmed_up:]) - set(met[:warmed_up])}


@pytest.mark.triton
@pytest.mark.slow
def test_the_command_compiles_for_a_cpu_and_a_gpu_with_no_framework(fresh_process, tmp_path):
    for framework in "torch", "jax", "tensorflow":
        (tmp_path / f"{framework}.py").write_text("raise ImportError")
    caches = {"REGIONOPS_CACHE_DIR": str(tmp_path / "cache"), "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | caches
    command = [sys.executable, "-m", "regionops", "warmup", "soft_nms", "--device", "cpu", "sm_80"]
    environment["PYTHONPATH"] = os.pathsep.join([str(tmp_path), *sys.path])
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(part in done.stdout for part in ("[2/2]", "soft_nms for cpu", "soft_nms for sm_80"))

    script = """
        import logging, sys, numpy as np, regionops
        from regionops.cli.precompile import warm_up
        from regionops.ops.common.warmup import Setting

        logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(message)s")
        warm_up("soft_nms", Setting("float32", "NCHW", 1, 1), 80)
        print(regionops.soft_nms(np.float32([[0, 0, 1, 1]]), np.float32([1])).indices)
    """
    assert fresh_process(script, **caches) == "[0]"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("roi_warp", "an operator must be one of box_iou, "),
        ("--dtype int8", "--dtype must be one of float32, "),
        ("--layout CHW", "--layout must be one of NCHW, NHWC, channels-last, got 'CHW'"),
        ("--channels 0", "--channels must be between 1 and 4096, got 0"),
        ("--output-size 7 9999", "--output-size must be between 1 and 64, got 9999"),
        ("--device cuda", "--device must be cpu or a compute capability such as sm_90, got 'cuda'"),
        ("--device sm_70", "cannot compile for sm_70: the kernels need compute capability 7.5"),
        pytest.param(
            "--device sm_99",
            "cannot compile for sm_99: the installed Triton knows no such GPU",
            marks=pytest.mark.triton,
        ),
        pytest.param("--device sm_89 sm_90 sm_120", "cannot write to ", marks=pytest.mark.triton),
        ("nms", "cannot write to /dev/null/cache: Not a directory; set REGIONOPS_CACHE_DIR"),
    ],
)
@on_posix
def test_a_mistake_gets_one_line(monkeypatch, capsys, arguments, message):
    monkeypatch.setenv("REGIONOPS_CACHE_DIR", "/dev/null/cache")
    assert main(["warmup", *arguments.split()]) == 1
    out, error = capsys.readouterr()
    assert not out and error.startswith(f"regionops warmup: {message}") and error.count("\n") == 1


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -signal.SIGTERM)])
@on_posix
@pytest.mark.slow
def test_the_workers_end_with_the_command(heeding_ctrl_c, tmp_path, number, status):
    command = [sys.executable, "-m", "regionops", "warmup", "soft_nms", "deform_conv2d", "--device", "cpu"]
    environment = os.environ | {"REGIONOPS_CACHE_DIR": str(tmp_path)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            next(line for line in process.stdout if line.startswith(b"[1/2]"))
            process.send_signal(number)
            process.communicate(timeout=10)  # the workers hold the pipe too
            assert process.returncode == status
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@on_posix
def test_ctrl_c_while_the_workers_start_prints_no_traceback(heeding_ctrl_c, tmp_path):
    """A worker presses it for the whole group, before it has imported anything of ours."""
    press = "import os, signal, sys\nif '--multiprocessing-fork' in sys.orig_argv: os.killpg(0, signal.SIGINT)"
    (tmp_path / "sitecustomize.py").write_text(press)
    command = [sys.executable, "-m", "regionops", "warmup", "soft_nms", "--device", "cpu"]
    variables = {"REGIONOPS_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, start_new_session=True, timeout=60)
    assert (done.returncode, done.stderr) == (130, b"")


def test_the_usage_names_the_operators_before_the_options_that_would_swallow_them(capsys):
    with pytest.raises(SystemExit):
        main(["warmup", "--help"])
    assert "regionops warmup [OPERATOR ...] [options]" in capsys.readouterr().out


def test_the_drivers_gpus_are_those_of_pytorch():
    found = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    assert targets.capabilities() == sorted({10 * major + minor for major, minor in found})
