"""The stand-in for the attention extensions, by itself and under `install()`."""

import importlib

import pytest
import torch
from torch.testing import assert_close

from regionops.compat import install
from regionops.compat.deformable_detr import ms_deform_attn_backward, ms_deform_attn_forward
from regionops.frameworks.torch import TORCH
from tests.compat.attention_sources import (
    BY_GRID_SAMPLE,
    BYPASS,
    FUNCTION,
    arguments_on,
    by_grid_sample,
    make_known,
    with_gradients,
)
from tests.compat.checkouts import imported
from tests.support.engines import kernels_used

DEFORMABLE_DETR = {"ms_deform_attn_func.py": f"import torch, MultiScaleDeformableAttention as compiled\n{FUNCTION}"}
GROUNDING_DINO = {
    "groundingdino/__init__.py": "",
    "groundingdino/ms_deform_attn.py": f"from groundingdino import _C as compiled\n{BY_GRID_SAMPLE}{FUNCTION}{BYPASS}",
}


@pytest.fixture
def project(checkout):
    def add(files):
        checkout(files | {"MultiScaleDeformableAttention/.keep": ""})  # which the fixture then forgets
        install()

    return add


def assert_is_attention(function, device):
    arguments = value, shapes, _, locations, weights = arguments_on(device)
    expected = with_gradients(by_grid_sample(value, shapes, locations, weights), arguments)
    with kernels_used() as used:
        assert_close(with_gradients(function(*arguments), arguments), expected, rtol=1e-4, atol=1e-4)
    return {each.name for each in used} == {"ms_deform_attn", "_ms_deform_attn_backward"}


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_checkouts_own_function_runs(project, compiled, device):
    project(DEFORMABLE_DETR)
    function = imported("ms_deform_attn_func", "Attend")

    def layer(*arguments):
        return function.apply(*arguments, 2)  # which does not divide the batch

    assert assert_is_attention(torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer, device)


def test_a_known_bypass_on_the_cpu_reaches_the_kernels(project, monkeypatch, device):
    make_known(monkeypatch, "level_axis")
    project(GROUNDING_DINO)
    assert assert_is_attention(imported("groundingdino.ms_deform_attn", "layer"), device)
    with kernels_used() as used:
        value, shapes, _, locations, weights = arguments_on()
        imported("groundingdino.ms_deform_attn", "by_grid_sample")(value, shapes, locations, weights)
    assert not used


def test_a_forks_own_cpu_code_is_kept(project):
    project(GROUNDING_DINO)
    assert not assert_is_attention(imported("groundingdino.ms_deform_attn", "layer"), "cpu")


def test_no_other_package_gets_a_c(project):
    project({"other/__init__.py": "", "other/ms_deform_attn.py": "from other import _C\n_C.ms_deform_attn_forward"})
    with pytest.raises(ImportError, match="_C"):
        importlib.import_module("other.ms_deform_attn")


@pytest.mark.parametrize(("sign", "is_old"), [("get_total_grad_norm", False), ("unrelated", True)])
def test_deformable_detrs_test_of_torchvisions_version_is_mended(project, sign, is_old):
    source = f"""
        import torchvision
        is_old = False
        if float(torchvision.__version__[:3]) < 0.5:
            is_old = True
        def {sign}(): pass
    """
    project({"util/__init__.py": "", "util/misc.py": source})
    assert imported("util.misc", "is_old") == is_old


def test_each_gradient_has_its_tensors_type(device):
    value, shapes, starts, locations, weights = (each.detach() for each in arguments_on(device))
    arguments = value.bfloat16(), shapes, starts, locations.double(), weights.bfloat16()
    output = ms_deform_attn_forward(*arguments, 64)
    gradients = ms_deform_attn_backward(*arguments, torch.ones_like(output), 64)
    assert [each.dtype for each in (output, *gradients)] == [torch.bfloat16] * 2 + [torch.float64, torch.bfloat16]


@pytest.mark.parametrize(
    ("place", "wrong", "message"),
    [
        (2, torch.tensor([0, 19]), r"level_start_index must be the running sum .* \[0, 20\], got \[0, 19\]"),
        (2, torch.tensor([0, 20, 26]), "level_start_index must have shape"),
        (2, torch.tensor([0, 20], device="meta"), "level_start_index must be on the device of spatial_shapes"),
        (1, torch.tensor([[4, 5], [2, 2]]), "value must have the 24 pixels"),
    ],
)
def test_levels_that_do_not_fit_are_refused(place, wrong, message):
    arguments = arguments_on()
    arguments[place] = wrong
    with pytest.raises(ValueError, match=f"ms_deform_attn_forward: {message}"):
        ms_deform_attn_forward(*arguments, 64)
    with pytest.raises(ValueError, match=f"ms_deform_attn_backward: {message}"):
        ms_deform_attn_backward(*arguments, torch.ones(3, 5, 32), 64)


def test_starts_that_cannot_be_read_give_nan_if_they_are_wrong(monkeypatch, device):
    arguments = [each.detach() for each in arguments_on(device)]
    expected = ms_deform_attn_forward(*arguments, 64)
    monkeypatch.setattr(TORCH, "peek_list", lambda array: None)
    assert torch.equal(ms_deform_attn_forward(*arguments, 64), expected)
    arguments[2] = torch.tensor([6, 0], device=device)  # the coarse level first
    assert ms_deform_attn_forward(*arguments, 64).isnan().all()
    assert not any(each.any() for each in ms_deform_attn_backward(*arguments, expected, 64))


@pytest.mark.gpu
def test_nothing_waits_for_the_gpu():
    arguments = [each.detach() for each in arguments_on("cuda")]
    torch.cuda.set_sync_debug_mode("error")
    try:
        ms_deform_attn_backward(*arguments, ms_deform_attn_forward(*arguments, 64), 64)
    finally:
        torch.cuda.set_sync_debug_mode("default")
