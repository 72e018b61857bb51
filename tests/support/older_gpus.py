"""Running the kernels of an older GPU than the one at hand, or of a given one in the interpreter.

The driver takes PTX that was made for an older GPU. That checks the kernels' numbers, and says nothing of their speed.
"""

import functools

import pytest

from regionops.frameworks.torch import execution
from regionops.runtime.cuda import compiler, launcher
from regionops.runtime.cuda.lowering import Lowering
from tests.support.engines import HAS_GPU


def pytest_addoption(parser):
    parser.addoption("--capability", type=int, help="run the Triton kernels that this older GPU would get, such as 75")


@pytest.fixture(autouse=True, scope="session")
def _capability_option(pytestconfig):
    with pytest.MonkeyPatch.context() as monkeypatch:
        if capability := pytestconfig.getoption("--capability"):
            _act_as(monkeypatch, capability)
        yield


@pytest.fixture
def as_t4(monkeypatch):
    _act_as(monkeypatch, 75)


def _act_as(monkeypatch, capability):
    monkeypatch.setattr(execution, "plans", {})
    if not HAS_GPU:
        monkeypatch.setattr("tests.support.interpreter.CAPABILITY", capability)
        return

    @functools.cache
    def device(ordinal):
        gpu = launcher.Device(ordinal)
        gpu.capability = capability
        return gpu

    monkeypatch.setattr(launcher, "device", device)
    monkeypatch.setattr(Lowering, "run_to", _with_ptx_for_cubin)
    monkeypatch.setattr(compiler, "_variant", _variant_with_ptx)


def _with_ptx_for_cubin(lowering, stage, run_to=Lowering.run_to):
    return run_to(lowering, "ptx").encode() if stage == "cubin" else run_to(lowering, stage)


def _variant_with_ptx(launch, capability, variant=compiler._variant):
    """So that the cache keeps these apart from real binaries."""
    return "ptx", *variant(launch, capability)
