"""A kernel that does not compile, or that a GPU cannot hold, gives way to the portable path."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import regionops
from regionops.frameworks import settings
from regionops.frameworks.torch import execution
from regionops.runtime.cuda import compiler, launcher, targets
from regionops.runtime.cuda.lowering import Binary, KernelError, Lowering, _check
from tests.support.engines import TRITON
from tests.support.recording import wait_for_background

pytestmark = pytest.mark.triton


@pytest.fixture
def broken(monkeypatch, tmp_path):
    """Makes Triton fail on the kernels with these names, and lists its attempts at them."""

    def compile_unless_broken(launch, capability):
        if launch.kernel.__name__ in broken.names or not torch.cuda.is_available():
            broken.attempts.append(compiler._variant(launch, capability))
            raise RuntimeError("a page of IR\nPassManager::run failed")
        return Lowering(launch, capability)

    broken = SimpleNamespace(names=[], attempts=[])
    monkeypatch.setenv("REGIONOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "Lowering", compile_unless_broken)
    monkeypatch.setattr(settings, "_reasons_given", set())
    for module, table in (compiler, "_compilations"), (execution, "plans"):
        monkeypatch.setattr(module, table, {})
    monkeypatch.setattr(launcher, "_searched", set())
    if torch.cuda.is_available():
        yield broken
        wait_for_background()
        return
    monkeypatch.setattr(execution, "unavailable_reason", lambda _: None)
    monkeypatch.setattr(launcher, "device", lambda _: SimpleNamespace(capability=90, context=None))
    with mock.patch.multiple(torch.Tensor, is_cuda=True, is_cpu=False):
        yield broken


def step(backend):
    maps = torch.arange(64.0, device=TRITON.device).view(1, 1, 8, 8).requires_grad_()
    output = regionops.roi_pool(maps, maps.new_tensor([[0, 1, 1, 6, 6]]), 2, backend=backend)
    output.sum().backward()
    return output.flatten().tolist(), maps.grad.flatten().nonzero().flatten().tolist()


@pytest.mark.parametrize(
    "name", ["roi_pool_forward_kernel", pytest.param("roi_pool_grad_input_kernel", marks=pytest.mark.gpu)]
)
def test_pytorch_warns_once_and_takes_the_portable_path(broken, name):
    broken.names.append(name)
    with pytest.warns(
        UserWarning, match=r"portable path: Triton \S+ cannot compile \w+ for sm_\d+: PassManager"
    ) as said:
        assert [step(None) for _ in range(3)] == [([27, 30, 51, 54],) * 2] * 3
    messages, attempts = [str(warning.message) for warning in said], len(broken.attempts)
    assert len(messages) == len(set(messages)) and step(None) and len(broken.attempts) == attempts
    with pytest.raises(RuntimeError, match=r"roi_pool: backend 'kernel' cannot run: Triton \S+ cannot compile"):
        step("kernel")


@pytest.mark.gpu
def test_a_kernel_that_only_other_sizes_need_may_fail(broken):
    broken.names.append("nms_merge_runs_kernel")
    boxes = torch.tensor([[0.0, 0, 9, 9]] * 2, device="cuda")
    assert regionops.nms(boxes, boxes[:, 0], 0.5, backend="kernel").tolist() == [0] and broken.attempts


@pytest.mark.gpu
@pytest.mark.jax
def test_jax_warns_and_takes_the_portable_path(broken):
    import jax.numpy as jnp

    broken.names.append("nms_sort_runs_kernel")
    with pytest.warns(UserWarning, match="cannot compile nms_sort_runs_kernel"):
        assert regionops.nms(jnp.array([[0.0, 0, 9, 9]] * 2), jnp.ones(2), 0.123).tolist() == [0]


def test_a_kernel_that_needs_too_much_tensor_memory_is_refused():
    def check(columns):
        _check({"global_scratch_size": 0, "tmem_size": columns}, ".entry wide()", 0)

    check(512)
    check(None)
    with pytest.raises(KernelError, match="needs 544 columns of tensor memory, of 512"):
        check(544)


@pytest.mark.parametrize(
    ("threads", "shared_bytes", "status", "reason"),
    [
        (128, 513, 0, "it needs 513 bytes of shared memory, of 512"),
        (1024, 0, 0, "it needs 1024 threads, and the registers suffice for 512"),
        (128, 0, 209, r"regionops: cuModuleLoadData failed: unknown error \(209\)"),
    ],
)
def test_a_kernel_that_the_gpu_cannot_hold_is_refused(monkeypatch, threads, shared_bytes, status, reason):
    class Driver:
        def __getattr__(self, function):
            return lambda *_: status if function == "cuModuleLoadData" else 0

    monkeypatch.setattr(launcher, "_driver", Driver)
    monkeypatch.setattr(launcher, "_query", lambda *_: 512)
    with pytest.raises(KernelError, match=f"the GPU cannot load wide: {reason}"):
        launcher.Device(0).load(Binary("wide", b"", threads, shared_bytes, False))


def test_a_gpu_that_triton_does_not_know_gets_no_kernels():
    """Compiling for it would abort the process."""
    assert (
        targets.unavailable_reason(120) is None
        and targets.unavailable_reason(990) == "the installed Triton knows no such GPU"
    )
