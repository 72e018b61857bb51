"""What `torch.utils.flop_counter` counts of a deformable convolution: as much as of an ordinary one."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import regionops
from regionops.compat import dcn_v2, mxnet, openseg, torchvision
from regionops.torch import DeformConv2d, SelfDeformConv2d

PRODUCT = 2 * (2 * 5 * 7) * (6 * 4 * 3 * 3)  # twice the positions times the weights


def flops(step, **settings):
    with FlopCounterMode(display=False, **settings) as counter:
        step()
    return counter.get_total_flops()


def tensors(device="cpu", wanted=("input", "offset", "weight", "bias", "mask")):
    shapes = {
        "input": (2, 4, 5, 7),
        "offset": (2, 18, 5, 7),
        "weight": (6, 4, 3, 3),
        "bias": (6,),
        "mask": (2, 9, 5, 7),
    }
    return {name: torch.rand(shape, device=device, requires_grad=name in wanted) for name, shape in shapes.items()}


@pytest.mark.parametrize("backend", [None, "portable"])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_the_forward_pass_counts_as_an_ordinary_convolution(device, layout, backend):
    maps, offset, weight = (torch.rand(shape, device=device) for shape in [(2, 4, 9, 7), (2, 12, 5, 5), (6, 2, 2, 3)])
    geometry = None, (2, 1), 1, (1, 2)
    expected = flops(lambda: nn.functional.conv2d(maps, weight, *geometry, 2))
    if layout == "NHWC":
        maps, offset = maps.movedim(1, 3), offset.movedim(1, 3)
    with torch.inference_mode():
        found = flops(lambda: regionops.deform_conv2d(maps, offset, weight, *geometry, layout=layout, backend=backend))
    assert found == expected > 0


@pytest.mark.parametrize(
    ("wanted", "products"),
    [(["bias"], 1), (["input"], 2), (["offset"], 2), (["mask"], 2), (["weight"], 2), (["input", "mask", "weight"], 3)],
)
def test_the_backward_pass_counts_the_products_that_it_needs(device, wanted, products):
    given = tensors(device, wanted)
    assert flops(lambda: regionops.deform_conv2d(**given, padding=1).sum().backward()) == products * PRODUCT


def test_meta_tensors_are_counted():
    assert flops(lambda: regionops.deform_conv2d(**tensors("meta"), padding=1).sum().backward()) == 3 * PRODUCT


CALLS = {
    "DeformConv2d": lambda input, offset, **_: DeformConv2d(4, 6, 3, padding=1)(input, offset),
    "torchvision": lambda **given: torchvision.deform_conv2d(**given, padding=(1, 1)),
    "scripted": lambda **given: torch.jit.script(torchvision.deform_conv2d)(**given, padding=(1, 1)),
    "DCNv2": lambda input, offset, mask, **_: dcn_v2.DCNv2(4, 6, 3, 1, 1)(input, offset, mask),
    "openseg": lambda input, offset, **_: openseg.DeformConv(4, 6, 3, padding=1)(input, offset),
    "mxnet": lambda input, offset, mask, weight, bias: mxnet.ModulatedDeformableConvolution(
        input, offset, mask, weight, bias, kernel=(3, 3), pad=(1, 1), num_filter=6
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_modules_and_stand_ins_are_counted(name):
    assert flops(lambda: CALLS[name](**tensors()).sum().backward()) == 3 * PRODUCT


def test_a_layer_that_predicts_its_offsets_counts_that_convolution_too():
    model, maps = nn.Sequential(SelfDeformConv2d(4, 6, 3, padding=1)), torch.rand(2, 4, 5, 7)
    with FlopCounterMode(display=False) as counter:
        model(maps)
    assert counter.get_flop_counts()["Sequential.0"] == {
        torch.ops.regionops.deform_conv2d: PRODUCT,
        torch.ops.aten.convolution: PRODUCT // 6 * 27,
    }


def test_the_users_own_formula_wins():
    mapping = {torch.ops.regionops.deform_conv2d: lambda *arguments, **keywords: 5}
    assert flops(lambda: regionops.deform_conv2d(**tensors(), padding=1), custom_mapping=mapping) == 5


def test_the_first_call_of_a_process_is_counted(fresh_process):
    script = """
        import torch, regionops
        from torch.utils.flop_counter import FlopCounterMode

        with FlopCounterMode(display=False) as counter:
            regionops.deform_conv2d(*(torch.ones(1, size, 1, 1, device="meta") for size in (3, 2, 3)))
        print(counter.get_total_flops())
    """
    assert fresh_process(script) == "6"
