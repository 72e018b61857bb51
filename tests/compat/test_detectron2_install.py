"""`install()` in small checkouts that use their extensions as detectron2 and BasicSR do."""

import ast
import importlib

import pytest
import torch
from torch.testing import assert_close

from regionops.compat import basicsr, detectron2, install
from regionops.compat._install import edits, sources
from tests.compat.checkouts import imported

FALLBACK = "return maps.new_zeros(1)"
LAYER = """
    import torch
    {load}

    class Convolve(torch.autograd.Function):
        @staticmethod
        def forward(ctx, maps, offset, weight):
            ctx.save_for_backward(maps, offset, weight)
            ctx.sizes, output = (3, 3, 1, 1, 1, 1, 1, 1, 2, 2), torch.empty_like(maps)
            if not maps.is_cuda:
                {on_cpu}
            else:
                compiled.deform_conv_forward(maps, weight, offset, output, None, None, *ctx.sizes, 1)
            return output

        @staticmethod
        def backward(ctx, grad_output):
            if not grad_output.is_cuda:
                raise NotImplementedError("not on CPUs")
            maps, offset, weight = ctx.saved_tensors
            gradients = [torch.zeros_like(each) for each in ctx.saved_tensors]
            compiled.deform_conv_backward_input(maps, offset, grad_output, *gradients[:2], weight, None, *ctx.sizes, 1)
            compiled.deform_conv_backward_{last}(maps, offset, grad_output, gradients[2], None, None, *ctx.sizes, 1, 1)
            return tuple(gradients)
"""
DETECTRON2 = {
    "detectron2/__init__.py": "",
    "detectron2/layers/deform_conv.py": LAYER.format(
        load="from detectron2 import _C as compiled", on_cpu=FALLBACK, last="filter"
    ),
}


def assert_convolves(module, device):
    maps, weight = (
        torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
        for shape in [(2, 4, 5, 6), (4, 2, 3, 3)]
    )
    output = imported(module, "Convolve").apply(maps, maps.new_zeros(2, 36, 5, 6), weight)
    ours, expected = (
        [each, *torch.autograd.grad(each.square().sum(), [maps, weight])]
        for each in (output, torch.conv2d(maps, weight, padding=1, groups=2))
    )
    assert_close(ours, expected)


def test_detectron2s_known_fallback_on_the_cpu_gives_way_to_the_extension(checkout, monkeypatch, device):
    monkeypatch.setattr(edits, "CPU_FALLBACKS", {sources.digest([*ast.parse(FALLBACK).body])})
    checkout(DETECTRON2)
    install()
    assert_convolves("detectron2.layers.deform_conv", device)


def test_a_forks_own_cpu_code_is_kept(checkout):
    checkout(DETECTRON2)
    install()
    assert imported("detectron2.layers.deform_conv", "Convolve").apply(*torch.ones(3, 2)).tolist() == [0]


def test_any_module_of_detectron2_gets_its_c(checkout):
    checkout(DETECTRON2)
    with pytest.raises(ImportError, match="_C"):
        imported("detectron2", "_C")
    install()
    compiled = importlib.import_module("detectron2._C")
    assert compiled is imported("detectron2", "_C") and not compiled.has_cuda()
    for name in "box_iou_rotated", "get_compiler_version", "InstanceAnnotation", "COCOevalEvaluateImages":
        assert getattr(compiled, name) is getattr(detectron2, name)
    with pytest.raises(NotImplementedError, match="a_forks_own"):
        compiled.a_forks_own()


def test_a_built_detectron2_keeps_what_the_stand_in_leaves_out(checkout, monkeypatch):
    monkeypatch.setattr(detectron2, "__all__", [name for name in detectron2.__all__ if "COCO" not in name])
    checkout(DETECTRON2 | {"detectron2/_C.py": "COCOevalAccumulate = box_iou_rotated = 'built'"})
    install()
    compiled = imported("detectron2", "_C")
    assert compiled.COCOevalAccumulate == "built" and compiled.box_iou_rotated is detectron2.box_iou_rotated


@pytest.mark.parametrize("package", ["basicsr.ops.dcn", "basicsr.models.ops.dcn", "vendored.basicsr.ops.dcn"])
@pytest.mark.parametrize(
    "load",
    [
        "from . import deform_conv_ext as compiled",
        "from torch.utils.cpp_extension import load; compiled = load('deform_conv', sources=['missing.cpp'])",
    ],
    ids=["imported", "BASICSR_JIT"],
)
def test_basicsrs_layer_runs(checkout, package, load, device):
    source = LAYER.format(load=load, on_cpu="raise NotImplementedError", last="parameters")
    checkout({f"{package.replace('.', '/')}/deform_conv.py": source})
    install()
    assert_convolves(f"{package}.deform_conv", device)
    assert imported(f"{package}.deform_conv", "compiled").deform_conv_forward is basicsr.deform_conv_forward


@pytest.mark.parametrize("name", ["detectron2", "basicsr", "other._C", "other.ops.dcn.deform_conv_ext"])
def test_nothing_else_is_supplied(checkout, name):
    checkout({"other/ops/dcn/__init__.py": ""})
    install()
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(name)
