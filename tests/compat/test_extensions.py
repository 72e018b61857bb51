"""The stand-ins for three PyTorch extensions: PreciseRoIPooling, DCNv2 and openseg's `dcn`."""

import copy
import functools
import inspect
import json
import math
import pickle

import numpy as np
import pytest
import torch
import torchvision
from torch import nn

import regionops
from regionops.compat import _tensors, dcn_v2, openseg, prroi_pool
from regionops.torch import SelfDeformConv2d
from tests.ops.deform_conv import reference as convolution_reference
from tests.ops.ps_roi_pool.cases import PositionSensitive
from tests.support.paths import DATA
from tests.support.tolerances import assert_close

ROIS = torch.tensor([[0, 1.0, 2, 11, 9], [1, -3, 4, 8, 17], [1, 5, 5, 6, 7]])


@pytest.fixture(autouse=True)
def seeded_and_exact(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # it would round the offsets' convolution to TF32


def results(function, arrays, gradient, device):
    """The output and each array's gradient, from and to NumPy."""
    tensors = [torch.tensor(array, device=device, requires_grad=True) for array in arrays]
    output = function(*tensors)
    gradients = torch.autograd.grad(output, tensors, torch.tensor(gradient, device=device), materialize_grads=True)
    return [each.detach().cpu().numpy() for each in (output, *gradients)]


def with_parameters(module, *names):
    """The module as a function that takes these parameters after its own arguments."""

    def call(*tensors):
        parameters = dict(zip(names, tensors[-len(names) :], strict=True))
        return torch.func.functional_call(module, parameters, tensors[: -len(names)])

    return call


def trained(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.2)
    return module


@pytest.mark.parametrize("as_module", [False, True])
def test_precise_pooling_gives_the_originals_recorded_results(device, as_module):
    record = np.load(DATA / "prroi_fractional.npz")
    options = json.loads(str(record["params"]))
    settings = options["pooled_height"], options["pooled_width"], options["spatial_scale"]
    pool = prroi_pool.PrRoIPool2D(*settings) if as_module else lambda *both: prroi_pool.prroi_pool2d(*both, *settings)
    rois = record["rois"] + np.float32([0.75, 0, 0, 0, 0])  # the original truncates the index
    found = results(pool, [record["features"], rois], record["grad_output"], device)
    assert_close(found, [record[name] for name in ("output", "grad_features", "grad_rois")])


def test_precise_pooling_converts_its_settings_as_the_original_does():
    pool = prroi_pool.functional.PrRoIPool2D(7 / 2, np.int64(2), 1)
    assert repr(pool) == "PrRoIPool2D(kernel_size=(3, 2), spatial_scale=1.0)"
    maps = torch.randn(2, 4, 8, 9)
    assert torch.equal(prroi_pool.functional.prroi_pool2d(maps, ROIS.long(), 3.0, 2, 1), pool(maps, ROIS))


# Unequal padding matters: DCNv2's own gradient for the input uses the height's for both axes.
GEOMETRY = (2, 1), (1, 2), (1, 2)
MODULATED = {
    "dcn_v2_conv": lambda: lambda *tensors: dcn_v2.dcn_v2_conv(*tensors, *GEOMETRY, 2),
    "DCNv2": lambda: with_parameters(dcn_v2.DCNv2(4, 5, 3, *GEOMETRY, 2), "weight", "bias"),
    "ModulatedDeformConvFunction": lambda: openseg.ModulatedDeformConvFunction(*GEOMETRY, 2),
    "ModulatedDeformConv": lambda: with_parameters(
        openseg.ModulatedDeformConv(4, 5, 3, *GEOMETRY, 2), "weight", "bias"
    ),
}
UNMODULATED = {
    "deform_conv_function": lambda: lambda *tensors: openseg.deform_conv_function(*tensors, *GEOMETRY, 2, 1),
    "DeformConv": lambda: with_parameters(openseg.DeformConv(4, 5, 3, *GEOMETRY, 2), "weight"),
}


@pytest.mark.parametrize("name", MODULATED | UNMODULATED)
def test_convolutions_match_the_reference_and_have_no_slope_at_minus_one(device, name):
    shapes = (2, 4, 5, 6), (2, 36, 3, 6), (2, 18, 3, 6), (5, 4, 3, 3), (5,), (2, 5, 3, 6)
    input, offset, mask, weight, bias, gradient = (torch.randn(shape).numpy() for shape in shapes)
    offset[0] = 0  # as training starts, which puts the samples of the padding on -1
    if name in MODULATED:
        found = results(MODULATED[name](), [input, offset, mask, weight, bias], gradient, device)
    else:
        found, bias, mask = results(UNMODULATED[name](), [input, offset, weight], gradient, device), None, None
    arguments = input, offset, weight, bias, mask, gradient, *GEOMETRY
    output, to_input, to_offset, to_weight, to_bias, to_mask = convolution_reference.deform_conv2d(*arguments, False)
    expected = [each for each in (output, to_input, to_offset, to_mask, to_weight, to_bias) if each is not None]
    for got, wanted in zip(found, expected, strict=True):
        assert_close([got], [wanted])
    assert abs(convolution_reference.deform_conv2d(*arguments, True)[2] - to_offset).max() > 0.1


def as_read(tensor, shape, by_image):
    """The originals' kernels work out each number's address from the shape that they expect."""
    step, rows, columns = tensor[0].numel() if by_image else math.prod(shape[1:]), *shape[2:]
    return tensor.contiguous().as_strided(shape, (step, rows * columns, columns, 1))


@pytest.mark.parametrize("kind", [dcn_v2.DCN, openseg.ModulatedDeformConvPack])
@pytest.mark.parametrize("geometry", [(1, 1, 1), (2, 2, 2)], ids=["plain", "dilated"])
def test_convolutions_that_predict_their_offsets(device, kind, geometry):
    layer, maps = kind(4, 5, 3, *geometry, 2).to(device), torch.randn(2, 4, 7, 8)
    plain = torch.conv2d(maps, layer.weight.detach().cpu(), None, *geometry)
    assert_close([layer(maps.to(device)).numpy(force=True)], [plain / 2])

    twin = copy.deepcopy(trained(layer)).cpu()
    predicted = torch.conv2d(maps, *twin.conv_offset_mask.parameters(), *geometry[:2])
    offset, mask = (
        as_read(each.clone(), (2, each.shape[1], *plain.shape[2:]), kind is not dcn_v2.DCN or device == "cpu")
        for each in (predicted[:, :36], predicted[:, 36:].sigmoid())
    )
    expected = torchvision.ops.deform_conv2d(maps, offset, twin.weight, twin.bias, *geometry, mask)
    found = layer(maps.to(device))
    torch.testing.assert_close(found.cpu(), expected, rtol=1e-4, atol=1e-4)
    gradients = [
        torch.autograd.grad(y.square().sum(), [*m.parameters()]) for y, m in [(found, layer), (expected, twin)]
    ]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3, check_device=False)


@pytest.mark.parametrize("by_row", [True, False], ids=["by-image", "as-dcnv2-on-a-gpu"])
def test_oversized_tensors_are_read_by_address(by_row):
    given, shape, gradient = torch.randn(3, 4, 5, 6, requires_grad=True), (2, 4, 3, 4), torch.randn(2, 4, 3, 4)
    expected = as_read(given, shape, by_row)
    assert torch.equal(_tensors.read_as("", "", given, shape, by_row=by_row), expected)
    assert torch.equal(
        _tensors.write_back(gradient, given, by_row=by_row), *torch.autograd.grad(expected, given, gradient)
    )


def test_layers_pickled_by_version_0_1_0_give_the_same_numbers():
    """The file holds one of each layer with random weights, two of them dilated, with arguments and its output."""
    for layer, arguments, output in torch.load(DATA / "stand_ins_0.1.0.pt", weights_only=False):
        torch.testing.assert_close(layer(*arguments), output)


@pytest.mark.parametrize("index", [0, 1], ids=["DCN", "ModulatedDeformConvPack"])
def test_weights_of_version_0_1_0s_dilated_layers_move_to_self_deform_conv(index):
    old, (maps,), output = torch.load(DATA / "stand_ins_0.1.0.pt", weights_only=False)[index]
    state = old.state_dict()
    state["weight"] = state["weight"] / 2
    for name in "weight", "bias":
        state[f"offset_{name}"] = state.pop(f"conv_offset_mask.{name}")
    layer = SelfDeformConv2d(2, 2, 3, old.stride, old.padding, old.dilation, offset_groups=old.deformable_groups)
    layer.load_state_dict(state)
    assert layer.dilation == (2, 2)
    torch.testing.assert_close(layer(maps), output)


POOLINGS = {
    "dcn_v2_pooling": lambda *settings: lambda *tensors: dcn_v2.dcn_v2_pooling(*tensors, *settings),
    "DCNv2Pooling": dcn_v2.DCNv2Pooling,
    "DeformRoIPoolingFunction": openseg.DeformRoIPoolingFunction,
    "DeformRoIPooling": openseg.DeformRoIPooling,
}


@pytest.mark.parametrize("name", POOLINGS)
@pytest.mark.parametrize("case", ["basic", "groups_classes", "parts", "no_trans", "zero_trans"])
def test_pooling_gives_the_recorded_results_of_mxnet_which_has_the_same_algorithm(device, name, case):
    record = np.load(DATA / f"mxnet_deform_psroi_{case}.npz")
    mxnet_defaults = {"no_trans": False, "part_size": 0, "sample_per_part": 1, "trans_std": 0.0}
    options = mxnet_defaults | json.loads(str(record["params"]))
    order = "spatial_scale pooled_size output_dim no_trans group_size part_size sample_per_part trans_std"
    pool = POOLINGS[name](*(options[each] for each in order.split()))
    empty = np.empty(0, np.float32)
    arrays = record["data"], record["rois"] + np.float32([0.75, 0, 0, 0, 0]), record.get("trans", empty)
    *found, to_offset = results(pool, arrays, record["grad_output"], device)
    assert_close(found, [record["output"], record["grad_data"], np.zeros(record["rois"].shape)])
    assert_close([to_offset], [record.get("grad_trans", empty)])


@pytest.mark.parametrize("name", POOLINGS)
@pytest.mark.parametrize("shape", [(5, 4, 2, 2), (3, 4, 3, 3), (3, 5, 2, 2)], ids=["rows", "parts", "channels"])
def test_pooling_reads_the_first_of_too_many_offsets(device, name, shape):
    pool = POOLINGS[name](0.5, 3, 4, False, 1, 2, 2, 0.1)
    maps, offset, gradient = (torch.randn(each).numpy() for each in ((2, 4, 8, 9), shape, (3, 4, 3, 3)))
    *found, to_offset = results(pool, [maps, ROIS.numpy(), offset], gradient, device)
    *expected, to_read = results(pool, [maps, ROIS.numpy(), offset.flat[:48].reshape(3, 4, 2, 2)], gradient, device)
    assert all(map(np.array_equal, found, expected)) and to_read.any()
    assert to_offset.flatten().tolist() == to_read.flatten().tolist() + [0] * (offset.size - 48)


def test_pooling_with_fewer_parts_than_bins_reads_the_first_offsets_that_it_predicts():
    layer, maps = trained(dcn_v2.DCNPooling(0.5, 3, 4, False, 1, 2, 2, 0.1, 8)), torch.randn(2, 4, 8, 9)
    pool = functools.partial(regionops.deform_ps_roi_pool, output_size=3, spatial_scale=0.5, sample_per_part=2)
    predicted = layer.offset_mask_fc(pool(maps, ROIS, None).flatten(1)).view(3, 3, 3, 3)
    offset = predicted[:, :2].flatten()[:24].view(3, 2, 2, 2)
    torch.testing.assert_close(layer(maps, ROIS), pool(maps, ROIS, offset, part_size=2) * predicted[:, 2:].sigmoid())


def test_opensegs_pooling_passes_over_spare_channels():
    layer, maps = (
        trained(openseg.ModulatedDeformRoIPoolingPack(0.5, 3, 1, False, 2, 3, 2, 0.1, 8)),
        torch.randn(2, 6, 8, 9),
    )
    assert torch.equal(layer(maps, ROIS), layer(maps[:, :4].clone(), ROIS))


def linear_layers(state, name, values):
    weights = [key for key in state if key.startswith(name) and key.endswith("weight")]
    for key in weights:
        values = values @ state[key].T + state[key.replace("weight", "bias")]
        values = values if key == weights[-1] else np.maximum(values, 0)
    return values.reshape(len(values), -1, 3, 3)


@pytest.mark.parametrize("kind", [dcn_v2.DCNPooling, openseg.ModulatedDeformRoIPoolingPack])
def test_pooling_that_predicts_its_offsets(device, kind):
    options = {"group_size": 2, "sample_per_part": 2, "trans_std": 0.1}
    reference = PositionSensitive("shifted", regionops.deform_ps_roi_pool, (3, 3), options, classes=1)
    maps, unused = torch.randn(2, 8, 8, 9), np.zeros((3, 2, 3, 3))
    plain = reference.expected([maps.numpy(), ROIS.numpy(), np.zeros((3, 2, 3, 3))], unused)[0]

    def pooled(layer, rois=ROIS):
        return layer.to(device)(maps.to(device), rois.to(device)).numpy(force=True)

    layer = kind(0.5, 3, 2, False, 2, None, 2, 0.1, 16)
    assert_close([pooled(layer), pooled(kind(0.5, 3, 2, True, **options))], [plain / 2, plain])
    assert pooled(layer, ROIS[:0]).shape == (0, 2, 3, 3)

    state, flat = (
        {name: each.numpy(force=True) for name, each in trained(layer).state_dict().items()},
        plain.reshape(3, -1),
    )
    if kind is dcn_v2.DCNPooling:
        offset, logits = np.split(linear_layers(state, "offset_mask_fc", flat), [2], 1)
    else:
        offset, logits = linear_layers(state, "offset_fc", flat), linear_layers(state, "mask_fc", flat)
    shifted = reference.expected([maps.numpy(), ROIS.numpy(), offset], unused)[0]
    assert_close([pooled(layer)], [shifted / (1 + np.exp(-logits))])


def layers(name, *shapes):
    """The keys and shapes of a `Sequential` whose every other module is linear."""
    parts = [{f"{name}.{2 * i}.weight": shape, f"{name}.{2 * i}.bias": shape[:1]} for i, shape in enumerate(shapes)]
    return {key: shape for part in parts for key, shape in part.items()}


WEIGHTS = {"weight": (5, 4, 2, 3), "bias": (5,)}
PACKED = WEIGHTS | {"conv_offset_mask.weight": (36, 4, 2, 3), "conv_offset_mask.bias": (36,)}
CONV, POOL = (4, 5, (2, 3), 1, 1, 1, 2), (0.5, 3, 2, False)


@pytest.mark.parametrize(
    ("kind", "arguments", "shapes", "zero"),
    [
        (dcn_v2.DCNv2, CONV, WEIGHTS, ("bias",)),
        (openseg.ModulatedDeformConv, CONV, WEIGHTS, ("bias",)),
        (dcn_v2.DCN, CONV, PACKED, ("bias", "conv_offset_mask")),
        (openseg.ModulatedDeformConvPack, CONV, PACKED, ("bias", "conv_offset_mask")),
        (openseg.DeformConv, CONV, {"weight": (5, 4, 2, 3)}, ()),
        (
            dcn_v2.DCNPooling,
            POOL,
            layers("offset_mask_fc", (1024, 18), (1024, 1024), (27, 1024)),
            ("offset_mask_fc.4",),
        ),
        (
            openseg.ModulatedDeformRoIPoolingPack,
            POOL,
            layers("offset_fc", (1024, 18), (1024, 1024), (18, 1024)) | layers("mask_fc", (1024, 18), (9, 1024)),
            ("offset_fc.4", "mask_fc.2"),
        ),
        (dcn_v2.DCNPooling, (0.5, 3, 2, True), {}, ()),
        (openseg.ModulatedDeformRoIPoolingPack, (0.5, 3, 2, True), {}, ()),
    ],
)
def test_checkpoints_and_initial_values(kind, arguments, shapes, zero):
    state = kind(*arguments).state_dict()
    # In order, since an optimiser's state goes by position.
    assert [(name, tuple(tensor.shape)) for name, tensor in state.items()] == list(shapes.items())
    assert all(tensor.any() != name.startswith(zero) for name, tensor in state.items())
    if "weight" in state:
        torch.manual_seed(0)
        bound = 1 / math.sqrt(4 * 2 * 3)
        assert torch.equal(state["weight"], torch.empty(5, 4, 2, 3).uniform_(-bound, bound))


def test_what_callers_read_from_layers():
    assert dcn_v2.DCN(4, 5, 3, 2, 1).stride == (2, 2) and openseg.DeformConv(4, 5, 3, dilation=2).dilation == (2, 2)
    frozen, pack = openseg.ModulatedDeformConv(4, 5, 3, 2, 1), openseg.ModulatedDeformConvPack(4, 5, 3, 2, 1)
    assert (frozen.kernel_size, frozen.stride, frozen.padding, frozen.dilation) == ((3, 3), 2, 1, 1)
    assert not frozen.bias.requires_grad and pack.bias.requires_grad
    assert dcn_v2.DCNv2Pooling(0.5, 7, 2, True).part_size == 7
    trained(pack).init_offset()
    assert pack.weight.any() and not pack.conv_offset_mask.weight.any()


def test_the_originals_signatures():
    conv = "in_channels, out_channels, kernel_size, stride, padding, dilation=1, deformable_groups=1"
    pool = "spatial_scale, pooled_size, output_dim, no_trans, group_size=1, part_size=None, sample_per_part=4, "
    pool += "trans_std=0.0"
    signatures = {
        prroi_pool.prroi_pool2d: "features, rois, pooled_height, pooled_width, spatial_scale",
        prroi_pool.PrRoIPool2D: "pooled_height, pooled_width, spatial_scale",
        dcn_v2.dcn_v2_conv: "input, offset, mask, weight, bias, stride, padding, dilation, deformable_groups",
        dcn_v2.DCNv2: conv,
        dcn_v2.DCN: conv,
        dcn_v2.dcn_v2_pooling: f"input, rois, offset, {pool}",
        dcn_v2.DCNv2Pooling: pool,
        dcn_v2.DCNPooling: f"{pool}, deform_fc_dim=1024",
        openseg.ModulatedDeformConvFunction: "stride, padding, dilation=1, deformable_groups=1",
        openseg.ModulatedDeformConv: f"{conv}, no_bias=True",
        openseg.ModulatedDeformConvPack: f"{conv}, no_bias=False",
        openseg.DeformRoIPoolingFunction: pool,
        openseg.DeformRoIPooling: pool,
        openseg.ModulatedDeformRoIPoolingPack: f"{pool}, deform_fc_dim=1024",
        openseg.deform_conv_function: (
            "input, offset, weight, stride=1, padding=0, dilation=1, deform_groups=1, im2col_step=64"
        ),
        openseg.DeformConv: (
            "in_channels, out_channels, kernel_size, stride=1, padding=0, dilation=1, num_deformable_groups=1"
        ),
    }
    for each, wanted in signatures.items():
        parameters = inspect.signature(each).parameters.values()
        assert ", ".join(str(parameter.replace(annotation=parameter.empty)) for parameter in parameters) == wanted


class Network(nn.Module):
    """Every way of calling a stand-in, with a gradient for the boxes too."""

    def __init__(self):
        super().__init__()
        self.packs = nn.Sequential(dcn_v2.DCN(4, 4, 3, 1, 2, 2), openseg.ModulatedDeformConvPack(4, 4, 3, 1, 1))
        self.unmodulated = openseg.DeformConv(4, 4, 1, num_deformable_groups=2)
        self.pools = nn.ModuleList(
            kind(0.5, 3, 4, False, trans_std=0.1, deform_fc_dim=8)
            for kind in (dcn_v2.DCNPooling, openseg.ModulatedDeformRoIPoolingPack)
        ).append(prroi_pool.PrRoIPool2D(3, 3, 0.5))

    def forward(self, maps, rois):
        maps = self.unmodulated(self.packs(maps), maps)
        convolve = openseg.ModulatedDeformConvFunction(1, 0, deformable_groups=2)
        maps = convolve(maps, maps, maps[:, :2], self.unmodulated.weight, self.packs[0].bias)
        return sum(pool(maps, rois) for pool in self.pools)


@pytest.fixture
def network(device):
    """The network, and arguments for it."""
    return trained(Network()).to(device), torch.randn(2, 4, 8, 9, device=device), ROIS.to(device, copy=True)


def test_pickles_name_only_public_modules(network):
    model, *arguments = network
    pickled = pickle.dumps(model)
    assert not any(private in pickled for private in (b"._convolution", b"._pooling", b"._torch"))
    for twin in pickle.loads(pickled), copy.deepcopy(model):
        assert torch.equal(twin(*arguments), model(*arguments))


def test_autocast(network, device):
    model, *arguments = network
    with torch.autocast(device, torch.float16):
        output = model(*arguments)
    expected = model(*arguments)
    assert output.dtype == torch.float16 and (output - expected).norm() < 0.01 * expected.norm()
    output.sum().backward()
    assert all(each.grad.dtype == torch.float32 and each.grad.any() for each in model.parameters())


def test_compile(network):
    model, maps, rois = network
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    wanted = [rois.requires_grad_(), *model.parameters()]
    ours, eager = (each(maps, rois) for each in (compiled, model))
    torch.testing.assert_close(ours, eager)
    torch.testing.assert_close(torch.autograd.grad(ours.sum(), wanted), torch.autograd.grad(eager.sum(), wanted))


MAPS, OFFSET, MASK = torch.ones(2, 4, 5, 5), torch.ones(2, 18, 5, 5), torch.ones(2, 9, 5, 5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dcn_v2.DCN(4, 5, 3, 1, 1, 1, 3), ValueError, "DCN: .* divisor of in_channels, 4, got 3"),
        (lambda: dcn_v2.DCN(4, 0, 3, 1, 1), ValueError, "DCN: out_channels, .* must be positive"),
        (lambda: openseg.DeformConv(4, 5, 3, 0), ValueError, "DeformConv: stride must be between 1 and"),
        (lambda: dcn_v2.DCNv2(2, 4, 3, 1, 1)(MAPS, OFFSET, MASK), ValueError, r"input must have shape \(N, 2, H, W\)"),
        (lambda: dcn_v2.DCNv2(4, 4, 3, 1, 1, 1, 2)(MAPS, OFFSET, MASK), ValueError, r"offset must have shape \(N, 36,"),
        (lambda: dcn_v2.DCNv2(4, 4, 3, 1, 1)(MAPS, OFFSET, OFFSET), ValueError, "mask must have shape"),
        (lambda: openseg.DeformConv(4, 4, 3)(MAPS.numpy(), OFFSET), TypeError, "input must be a PyTorch tensor"),
        (lambda: dcn_v2.DCNv2Pooling(1, 3, 4, True, 2)(MAPS, ROIS, None), ValueError, r"must have shape \(N, 16, H"),
        (lambda: dcn_v2.DCNv2Pooling(1, 3, 4, False)(MAPS, ROIS, None), TypeError, "offset must be a PyTorch tensor"),
        (lambda: dcn_v2.DCNPooling(1, 3, 4, False, 1, 4), ValueError, "part_size must be at most pooled_size, 3,"),
        (lambda: dcn_v2.DCNv2Pooling(1, 5, 4, False)(MAPS, ROIS, MAPS), ValueError, r"\(3, 4, 5, 5\), or be larger"),
        (lambda: dcn_v2.DCNv2(4, 4, 3, 1, 2)(MAPS, OFFSET, MASK), ValueError, r"\(2, 18, 7, 7\), or be larger"),
        (lambda: openseg.ModulatedDeformConv(4, 4, 3, 1, 1)(MAPS, OFFSET, MASK[:1]), ValueError, "mask must have"),
        (lambda: openseg.DeformConv(4, 4, 3)(MAPS, OFFSET), ValueError, "offset must have shape"),
        (lambda: openseg.DeformRoIPoolingFunction(1, 0, 4, True), ValueError, "pooled_size must be positive, got 0"),
        (lambda: prroi_pool.PrRoIPool2D(0, 2, 1), ValueError, "pooled_height and pooled_width must be between 1"),
        (lambda: prroi_pool.PrRoIPool2D(math.nan, 2, 1), TypeError, "pooled_height must be an integer, got nan"),
        (lambda: prroi_pool.prroi_pool2d(MAPS, ROIS[:, 1:], 2, 2, 1), ValueError, r"rois must have shape \(K, 5\)"),
        (lambda: prroi_pool.prroi_pool2d(MAPS[:1], ROIS, 2, 2, 1), ValueError, "index of one of the 1 images"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
