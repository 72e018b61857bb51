"""Under `install()`, a fork's own Python runs on stand-ins for its compiled modules, and gives the fork's numbers."""

import importlib
import io
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import regionops.torch
from regionops.compat import dcn_v2, install, openseg, prroi_pool
from regionops.compat._install import edits, table
from tests.compat import checkouts
from tests.compat.checkouts import DCN_FORK, digest, imported

ROIS = torch.tensor([[0, 1.0, 2, 11, 9], [1.5, -3, 4, 8, 27], [1, 5, 5, 6, 7]])


@pytest.fixture
def load(checkout):
    """Imports a module that has this source."""
    torch.manual_seed(0)

    def run(name, source):
        checkout({f"{name.replace('.', '/')}.py": source})
        install()
        return importlib.import_module(name)

    return run


def results(function, tensors, factor=1):
    """The output and the gradients."""
    tensors = [tensor.detach().requires_grad_() for tensor in tensors]
    output = factor * function(*tensors)
    grad_output = torch.linspace(-1, 2, output.numel()).view(output.shape).to(output)
    return [output, *torch.autograd.grad(output, tensors, grad_output, materialize_grads=True)]


def random(*shapes, device="cpu"):
    return [torch.randn(shape).to(device) for shape in shapes]


def second_derivative(function, maps):
    maps = maps.detach().requires_grad_()
    (grad_input,) = torch.autograd.grad(function(maps).square().sum(), maps, create_graph=True)
    grad_input.square().sum().backward()
    return maps.grad


@pytest.mark.parametrize("name", ["dcn_v2", "model.DCNv2.dcn_v2", "model.aligning"])
def test_a_fork_with_another_mask_and_another_class(load, name):
    fork, (maps, guide) = load(name, DCN_FORK), random((2, 4, 5, 6), (2, 4, 5, 6))
    layer = fork.DCN_sep(4, 5, 3, 1, 1)

    def expected(maps, guide):
        offset, logits = layer.conv_offset_mask(guide).split([18, 9], 1)
        return regionops.deform_conv2d(maps, offset, layer.weight, layer.bias, 1, 1, 1, 2 * logits.sigmoid())

    assert_close(results(layer, [maps, guide]), results(expected, [maps, guide]))
    assert torch.equal(pickle.loads(pickle.dumps(layer))(maps), layer(maps))


@pytest.mark.parametrize("samples", [(2, 3, 7), (3, 4, 9)], ids=["exact", "oversized"])
def test_ext_convolves_as_the_stand_in_does(load, device, samples):
    fork, settings = load("dcn_v2", DCN_FORK), ((2, 1), (1, 2), (1, 3), 2)
    shapes = [(samples[0], channels, *samples[1:]) for channels in (24, 12)]
    tensors = random((2, 4, 5, 6), *shapes, (5, 4, 3, 2), (5,), device=device)
    found = results(lambda *each: fork.dcn_v2_conv(*each, *settings), tensors)
    assert_close(found, results(lambda *each: dcn_v2.dcn_v2_conv(*each, *settings), tensors))


@pytest.mark.parametrize(("no_trans", "shape"), [(0, (3, 4, 2, 2)), (0, (5, 2, 3, 3)), (1, (0,))])
def test_ext_pools_as_the_stand_in_does(load, device, no_trans, shape):
    fork, (maps, offset) = load("dcn_v2", DCN_FORK), random((2, 8, 8, 9), shape, device=device)
    tensors = maps, ROIS.to(device), offset
    assert_close(
        results(lambda *each: fork.Pool.apply(*each, no_trans, 0.5, 2, 2, 3, 2, 2, 0.1), tensors),
        results(dcn_v2.DCNv2Pooling(0.5, 3, 2, no_trans, 2, 2, 2, 0.1), tensors),
    )


def test_ext_counts_the_samples_on_the_map(load):
    # The box spans -2.5 to 5.5, so unshifted samples lie at -2.5, -0.5, 1.5 and 3.5 on a map that ends at 2.5 or 3.5.
    rois, offset = torch.tensor([[0, -2.0, -2, 5, 5]]), torch.zeros(1, 4, 2, 2)
    offset[0, 2, 1, 0] = 1  # the second class moves one bin right by 2
    pool = load("dcn_v2", DCN_FORK).compiled.dcn_v2_psroi_pooling_forward
    counts = pool(torch.ones(1, 4, 3, 4), rois, offset, False, 1.0, 4, 1, 2, 2, 2, 0.25)[1]
    assert counts.tolist() == [[[[1, 2], [1, 2]]] * 2 + [[[1, 2], [2, 2]]] * 2]


def test_a_fork_under_autocast(load):
    fork, (maps,) = load("dcn_v2", DCN_FORK), random((2, 4, 5, 6))
    layer = fork.DCN(4, 5, 3, 1, 1)
    expected = results(layer, [maps])
    found = results(torch.autocast("cpu", torch.float16)(layer.forward), [maps])
    assert [each.dtype for each in found] == [torch.float16, torch.float32]
    assert all((ours - exact).norm() < 0.02 * exact.norm() for ours, exact in zip(found, expected, strict=True))

    tensors = maps, *random((2, 18, 5, 6), (2, 9, 5, 6)), layer.weight, layer.bias, (1, 1), (1, 1), (1, 1), 1
    with torch.autocast("cpu"):
        output = fork.dcn_v2_conv(*tensors)
    assert torch.equal(output, fork.dcn_v2_conv(*tensors))  # all were float32, as forks make them for the original


def test_a_fork_compiles(load):
    layer, maps = load("dcn_v2", DCN_FORK).DCN(4, 5, 3, 1, 2, 2), random((2, 4, 5, 6))
    assert_close(results(torch.compile(layer, fullgraph=True, backend="aot_eager"), maps), results(layer, maps))


SYMBOLIC = """
        @staticmethod
        def symbolic(g, *arguments):
            return g.op("fork::Convolve", *arguments[:5])

    dcn_v2_conv ="""


@pytest.mark.parametrize("is_known", [False, True])
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.onnx
def test_a_forks_own_onnx_node_is_exported(load, monkeypatch, is_known):
    if is_known:
        monkeypatch.setitem(table.AUTOGRAD_FUNCTIONS, digest(DCN_FORK, "Convolve"), "dcn_v2.dcn_v2_conv")
    layer, file = load("dcn_v2", DCN_FORK.replace("\n    dcn_v2_conv =", SYMBOLIC)).DCN(4, 5, 3, 1, 1), io.BytesIO()
    torch.onnx.export(layer, (torch.ones(1, 4, 5, 5),), file, dynamo=False)
    assert b"Convolve" in file.getvalue()


def test_an_unchanged_autograd_function_has_all_derivatives(load, monkeypatch):
    monkeypatch.setitem(table.AUTOGRAD_FUNCTIONS, digest(DCN_FORK, "Convolve"), "dcn_v2.dcn_v2_conv")
    layer, (maps,) = load("dcn_v2", DCN_FORK).DCN(4, 5, 3, 1, 1), random((2, 4, 5, 6))
    twin = regionops.torch.SelfDeformConv2d(4, 5, 3, 1, 1)
    twin.load_state_dict(
        {key.replace("conv_offset_mask.", "offset_"): each for key, each in layer.state_dict().items()}
    )
    assert_close(second_derivative(layer, maps), second_derivative(twin, maps))
    assert_close(*(torch.func.vjp(each, maps)[1](layer(maps)) for each in (layer, twin)))

    changed = load("DCNv2.dcn_v2", DCN_FORK.replace("tensors, grad_output,", "tensors, 0 * grad_output,"))
    assert not results(changed.DCN(4, 5, 3, 1, 1), [maps])[1].any()


@pytest.mark.parametrize(
    ("name", "names"),
    [
        ("centre.DCNv2.dcn_v2", ("", "dcn_v2", "dcn_v2", "dcn_v2")),
        ("centre.DCNv2.dcn_v2_func", ("", "dcn_v2", "dcn_v2", "dcn_v2")),
        (
            "lib.extensions.dcn.functions.modulated_dcn_func",
            ("lib.extensions.dcn", "modulated_dcn", "modulated_deform_conv", "deform"),
        ),
    ],
)
def test_a_fork_for_pytorch_0_4(load, device, name, names):
    fields = dict(zip(("package", "module", "convolve", "pool"), names, strict=True))
    fork = load(name, checkouts.LEGACY_FORK.format(**fields))
    tensors = random((2, 4, 5, 6), (2, 18, 7, 8), (2, 9, 7, 8), (5, 4, 3, 3), (5,), device=device)
    theirs, ours = fork.Convolve(3, 3, 1, 1, 2, 2, 2, 2, 1), openseg.ModulatedDeformConvFunction(1, 2, 2)
    assert_close(results(theirs, tensors), results(ours, tensors, 3))

    def twice(pool):
        return lambda maps, rois, offset: pool(maps, rois, offset) + pool(2 * maps, rois, -offset)

    maps, offset = random((2, 5, 8, 9), (4, 2, 3, 3), device=device)
    theirs, ours = fork.Pool(False, 0.5, 4, 1, 3, 3, 2, 0.1), openseg.DeformRoIPooling(0.5, 3, 4, False, 1, 3, 2, 0.1)
    tensors = maps, ROIS.to(device), offset
    assert_close(results(twice(theirs), tensors), results(twice(ours), tensors, 3))


def test_a_fork_of_opensegs_unmodulated_convolution(load, device):
    fork = load("lib.extensions.dcn.functions.deform_conv", checkouts.UNMODULATED_FORK)
    tensors = random((2, 4, 5, 6), (2, 24, 3, 7), (5, 4, 3, 2), device=device)
    theirs, ours = fork.Convolve(2, 3, 1, 2, 2, 1, 3, 1, 2), openseg.DeformConvFunction((2, 1), (1, 2), (1, 3), 2)
    assert_close(results(theirs, tensors), results(ours, tensors, 3))


@pytest.mark.parametrize("version", checkouts.PRECISE_FORKS)
def test_a_fork_of_precise_pooling(load, device, version):
    fork = load("ltr.external.PreciseRoIPooling.pytorch.prroi_pool.functional", checkouts.PRECISE_FORKS[version])
    (maps,), rois, ours = random((2, 4, 8, 9), device=device), ROIS.to(device), prroi_pool.PrRoIPool2D(2, 3, 0.5)
    assert_close(results(fork.Pool.apply, [maps, rois]), results(ours, [maps, rois], 3))
    assert_close(results(fork.Pool.apply, [maps.half(), rois]), results(ours, [maps.half(), rois], 3))
    assert_close(
        second_derivative(lambda maps: fork.Pool.apply(maps, rois), maps),
        second_derivative(lambda maps: 3 * ours(maps, rois), maps),
        rtol=1e-4,
        atol=1e-3,
    )
    assert fork.own_way(maps) == device


def test_precise_poolings_autograd_function(device):
    tensors = *random((2, 4, 8, 9), device=device), ROIS.to(device)
    found = results(lambda *both: prroi_pool.functional.PrRoIPool2DFunction.apply(*both, 2.0, 3, 0.5), tensors)
    assert_close(found, results(prroi_pool.PrRoIPool2D(2, 3, 0.5), tensors))


@pytest.mark.parametrize("is_known", [False, True], ids=["own-gradient", "originals-gradient"])
@pytest.mark.parametrize("kind", ["roi_pool", "prroi_pool"])
@pytest.mark.tensorflow
def test_a_fork_for_tensorflow(checkout, monkeypatch, kind, is_known):
    import tensorflow as tf

    from regionops.compat import _registered_gradients

    files = checkouts.ROI_POOL_FORK if kind == "roi_pool" else checkouts.PRECISE_TENSORFLOW_FORK
    monkeypatch.setattr(_registered_gradients, "_GRADIENTS", {})
    monkeypatch.setattr(edits, "GRADIENTS", {digest([*files.values()][-1], "gradient")} if is_known else set())
    checkout(files)
    install()
    pool = imported([*files][1].removesuffix(".py").replace("/", "."), "pool")

    def run(function, rois):
        maps, rois = tf.constant(np.random.default_rng(0).random((2, 6, 7, 5), np.float32)), tf.constant(rois)
        with tf.GradientTape() as tape:
            tape.watch([maps, rois])
            output = function(maps, rois)
        return [output, *tape.gradient(output, [maps, rois], unconnected_gradients="zero")]

    layout = "NHWC" if kind == "roi_pool" else "NCHW"
    expected = run(lambda *both: getattr(regionops, kind)(*both, (2, 3), 0.5, layout=layout), ROIS.floor().numpy())
    factors = (3, 3, 3) if is_known else (3, 1.5, 1.5)
    monkeypatch.setenv("AUTOGRAPH_STRICT_CONVERSION", "1")  # it would only log what it cannot transform
    for found, exact, factor in zip(
        run(pool if is_known else tf.function(pool), ROIS.numpy()), expected, factors, strict=True
    ):
        np.testing.assert_allclose(found, factor * exact, rtol=1e-5, atol=1e-5)
