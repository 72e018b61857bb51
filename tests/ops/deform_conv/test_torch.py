"""Deformable convolution as PyTorch modules and as a registered operator."""

import io
import itertools

import numpy as np
import pytest
import torch
import torchvision
from torch import nn

import regionops
from regionops.torch import DeformConv2d, SelfDeformConv2d
from tests.ops.deform_conv.cases import PLAIN, problem
from tests.support.engines import to_torch
from tests.support.versions import free_size


@pytest.mark.parametrize("bias", [True, False])
def test_the_module_has_the_parameters_and_results_of_torchvisions(bias):
    modules = []
    for kind in DeformConv2d, torchvision.ops.DeformConv2d:
        torch.manual_seed(0)
        modules.append(kind(6, 4, (2, 3), (2, 1), 1, (1, 2), 2, bias))
    ours, theirs = modules
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    case = problem(PLAIN, (2, 7, 6), stride=(2, 1), dilation=(1, 2)).map(to_torch)
    torch.testing.assert_close(ours(case.input, case.offset, case.mask), theirs(case.input, case.offset, case.mask))
    torch.testing.assert_close(ours(case.input, case.offset), theirs(case.input, case.offset))
    assert "kernel_size=(2, 3), stride=(2, 1)" in repr(ours)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DeformConv2d(6, 4, 3, groups=3), "groups must be a positive divisor of out_channels, 4, got 3"),
        (lambda: DeformConv2d(6, 4, 3, stride=0), "DeformConv2d: stride must be between 1 and"),
        (lambda: DeformConv2d(0, 4, 3), "in_channels must be positive, got 0"),
        (lambda: DeformConv2d(6, 4, (3, 0)), r"kernel_size must be positive, got \(3, 0\)"),
        (lambda: SelfDeformConv2d(6, 4, 3, offset_groups=4), "offset_groups must be a positive divisor of in_channels"),
    ],
)
def test_modules_refuse_impossible_sizes(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "settings",
    [
        {"kernel_size": 3, "stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "groups": 2},
        {"kernel_size": (2, 3), "padding": "same", "bias": False},
        {"kernel_size": 3, "padding": "valid"},
        {"kernel_size": 3, "padding": 1, "padding_mode": "reflect"},
    ],
    ids=str,
)
@pytest.mark.parametrize("modulated", [True, False])
def test_a_self_deforming_layer_starts_as_the_convolution_that_it_replaces(settings, modulated):
    conv, maps = nn.Conv2d(6, 4, **settings).double().eval(), torch.randn(2, 6, 7, 8).double()
    layer = SelfDeformConv2d.from_conv(conv, offset_groups=2, modulated=modulated)
    assert layer.weight is conv.weight and layer.bias is conv.bias and not layer.training
    torch.testing.assert_close(layer(maps), conv(maps))
    torch.testing.assert_close(layer(maps[0]), conv(maps[0]))


def test_only_a_plain_convolution_can_be_replaced():
    with pytest.raises(TypeError, match=r"conv must be a plain nn\.Conv2d"):
        SelfDeformConv2d.from_conv(SelfDeformConv2d(6, 4, 3))


def test_a_self_deforming_layer_learns_a_shift_that_its_kernel_cannot_reach():
    torch.manual_seed(0)
    maps = nn.functional.interpolate(torch.randn(4, 1, 5, 5), size=32, mode="bicubic")
    layer = SelfDeformConv2d(1, 1, 1)
    optimiser = torch.optim.Adam(layer.parameters(), 0.05)
    nn.init.ones_(layer.weight)
    for _ in range(150):
        optimiser.zero_grad()
        (layer(maps)[..., :-2] - maps[..., 2:]).square().mean().backward()
        optimiser.step()
    torch.testing.assert_close(layer.offset_bias[:2].detach(), torch.tensor([0.0, 2.0]), atol=0.05, rtol=0)
    layer.reset_parameters()
    assert not layer.offset_weight.any() and not layer.offset_bias.any()


def test_what_checkpoints_of_a_self_deforming_layer_hold():
    layer = SelfDeformConv2d(6, 4, (2, 3), offset_groups=2)
    shapes = {name: tuple(tensor.shape) for name, tensor in layer.state_dict().items()}
    assert shapes == {"weight": (4, 6, 2, 3), "bias": (4,), "offset_weight": (36, 6, 2, 3), "offset_bias": (36,)}
    maps, predicted = (
        torch.randn(1, 6, 5, 5),
        nn.init.normal_(layer.offset_bias)[None, :, None, None].repeat(1, 1, 4, 3),
    )
    mask = 2 * predicted[:, 24:].sigmoid()
    expected = torchvision.ops.deform_conv2d(maps, predicted[:, :24], layer.weight, layer.bias, mask=mask)
    torch.testing.assert_close(layer(maps), expected)


@pytest.mark.slow
def test_a_self_deforming_layer_compiles_and_exports():
    layer = SelfDeformConv2d(6, 10, (2, 3), padding=1, bias=False, offset_groups=2)
    nn.init.normal_(layer.offset_bias)

    def check(module, *size):
        maps = torch.randn(size[0], 6, *size[1:], requires_grad=True)
        results = [each(maps) for each in (module, layer)]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(result.float().sum(), maps) for result in results))

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    check(compiled, 3, 7, 9)
    with torch._dynamo.config.patch(error_on_recompile=True):
        check(compiled, 4, 11, 8)
    with torch.autocast("cpu", torch.bfloat16):
        maps = torch.randn(3, 6, 7, 9)
        assert torch.equal(compiled(maps), layer(maps)) and layer(maps).dtype == torch.bfloat16

    stored, sizes = io.BytesIO(), dict.fromkeys((0, 2, 3), free_size())
    torch.export.save(torch.export.export(layer, (torch.randn(3, 6, 7, 9),), dynamic_shapes=[sizes]), stored)
    program = torch.export.load(stored)
    assert torch.ops.regionops.deform_conv2d.default in [node.target for node in program.graph.nodes]
    check(program.module(), 4, 11, 8)


@pytest.mark.parametrize("order", [order for order in itertools.permutations(range(4)) if order[0] == 0], ids=str)
def test_convolution_chooses_its_memory_format_as_conv2d_does(order):
    maps, offset, weight = map(torch.randn, [(2, 8, 5, 7), (2, 12, 4, 5), (3, 8, 2, 3)])
    maps = maps.permute(order).contiguous().permute(*np.argsort(order))
    assert regionops.deform_conv2d(maps, offset, weight).stride() == torch.conv2d(maps, weight).stride()
