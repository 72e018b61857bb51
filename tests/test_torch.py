"""Agreement with torchvision, and life inside PyTorch."""

import copy
import io
import pickle
import shutil

import numpy as np
import pytest
import torch
import torchvision
from cases import MAXIMUM, POOLINGS, PRECISE, assert_close, problem
from engines import from_torch, name_of, to_torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck

import regionops
import regionops.torch
from regionops.frameworks.torch import execution

each_pooling = pytest.mark.parametrize("pooling", POOLINGS, ids=name_of)


def tensors(device, dtype="float32", map_shape=(2, 3, 6, 7), count=4):
    maps, boxes, gradient = (to_torch(array, device) for array in problem(0, map_shape, (3, 2), 0.5, dtype, count))
    return maps.requires_grad_(), boxes, gradient


@pytest.mark.parametrize("seed", range(40))
def test_agreement_with_torchvision(device, seed):
    random = np.random.default_rng(seed)
    map_shape = random.integers(1, 4), random.choice([1, 3, 16, 72]), *random.integers(2, 50, 2)
    size, scale = [(7, 7), (3, 5)][seed % 2], random.choice([1, 0.25, 1 / 16, 0.3]).item()
    arrays = problem(seed, map_shape, size, scale, count=random.integers(1, 60), awkward=True)
    sampling_ratio, aligned = [-1, 2, 0, 3][seed // 2 % 4], seed % 3 == 0
    for name, options in ("roi_pool", ()), ("roi_align", (sampling_ratio, aligned)):
        results = []
        for package, where in (regionops, device), (torchvision.ops, "cpu"):
            maps, boxes, gradient = (to_torch(array, where) for array in arrays)
            if options and aligned and sampling_ratio <= 0:
                # torchvision fails to allocate for a box that is reversed on one axis.
                boxes[:, 3:] = boxes[:, 3:].maximum(boxes[:, 1:3])
            output = getattr(package, name)(maps.requires_grad_(), boxes, size, scale, *options)
            results.append([*map(from_torch, (output, *torch.autograd.grad(output, maps, gradient)))])
        assert_close(*results)
        if name == "roi_pool":
            np.testing.assert_array_equal(results[0][0], results[1][0])


def test_precise_pooling_of_whole_cells_is_average_pooling(device):
    maps = torch.randn(2, 5, 9, 11, device=device)
    boxes = torch.tensor([[1.0, 2, 1, 10, 8]], device=device)
    expected = torch.nn.functional.avg_pool2d(maps, 2, 1)[1:, :, 1:8, 2:10]
    torch.testing.assert_close(regionops.prroi_pool(maps, boxes, (7, 8)), expected)


@each_pooling
@pytest.mark.parametrize("backend", ["kernel", "portable"])
def test_first_and_second_derivatives(device, pooling, backend):
    maps, boxes, _ = tensors(device, "float64", (2, 2, 4, 5), 3)
    index, corners = boxes[:, :1], boxes[:, 1:].clone().requires_grad_(pooling is not MAXIMUM)

    def function(maps, corners):
        # The transposition makes the upstream gradient non-contiguous.
        return pooling(maps, torch.cat([index, corners], 1), (3, 2), 0.5, backend=backend).transpose(0, 3).contiguous()

    portable = backend == "portable"
    assert gradcheck(
        function, (maps, corners), check_forward_ad=portable, fast_mode=portable, nondet_tol=1e-12 * portable
    )
    assert gradgradcheck(function, (maps, corners), fast_mode=True, nondet_tol=1e-12)


@each_pooling
def test_torch_func_agrees_with_the_kernels(device, pooling):
    maps, boxes, gradient = tensors(device, "float64")
    boxes[0, 1:] = torch.tensor([2, 2, 10, 8])  # bins end on whole coordinates

    def loss(maps, boxes):
        return (pooling(maps, boxes, (3, 2), 0.5) * gradient).sum()

    expected = torch.autograd.grad(loss(maps, boxes.requires_grad_()), (maps, boxes), materialize_grads=True)
    torch.testing.assert_close(torch.func.grad(loss, (0, 1))(maps, boxes), expected)
    batch = torch.stack([maps, 2 * maps])
    torch.testing.assert_close(torch.vmap(loss, (0, None))(batch, boxes), torch.stack([loss(m, boxes) for m in batch]))
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(loss(forward_ad.make_dual(maps, torch.ones_like(maps)), boxes)).tangent
    torch.testing.assert_close(tangent, expected[0].sum())
    with pytest.raises(RuntimeError, match="backend 'kernel' cannot run"):
        torch.func.grad(lambda maps: pooling(maps, boxes, 2, backend="kernel").sum())(maps)


@each_pooling
def test_vmap_over_boxes(device, pooling):
    maps, boxes, _ = tensors(device, "float64")
    batch = torch.stack([boxes, boxes * torch.tensor([1, 1, 1, 3, 3], device=device)])
    expected = torch.stack([pooling(maps, each, (3, 2)) for each in batch])
    torch.testing.assert_close(torch.vmap(lambda each: pooling(maps, each, (3, 2)))(batch), expected)


def test_second_derivatives_with_saved_tensor_hooks(device):
    maps, boxes, _ = tensors(device)

    def penalty_gradient():
        (first,) = torch.autograd.grad(PRECISE(maps, boxes, (3, 2)).square().sum(), maps, create_graph=True)
        return torch.autograd.grad(first.square().sum(), maps)

    expected = penalty_gradient()
    with torch.autograd.graph.save_on_cpu():
        torch.testing.assert_close(penalty_gradient(), expected)


def test_a_module_made_with_numpy_numbers_compiles():
    maps, boxes, _ = tensors("cpu")
    module = regionops.torch.RoIAlign(np.int64(2), np.float32(0.5), np.int32(2), np.True_)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(maps, boxes), regionops.roi_align(maps, boxes, 2, 0.5, 2, True))


def test_boxes_are_constants_unless_asked_for(device):
    maps, boxes, _ = tensors(device)
    for operator in regionops.roi_align, regionops.roi_pool:
        assert not operator(maps.detach(), boxes.requires_grad_(), 2).requires_grad


@pytest.mark.parametrize(
    ("wanted", "kernel"), [(0, "_prroi_pool_map_gradient"), (1, "_prroi_pool_box_gradient")], ids=["maps", "boxes"]
)
def test_backward_computes_only_what_is_asked_for(device, monkeypatch, wanted, kernel):
    arguments = [tensor.detach() for tensor in tensors(device)[:2]]
    arguments[wanted].requires_grad_()
    output, ran, execute = PRECISE(*arguments, 2), [], execution.execute
    monkeypatch.setattr(execution, "execute", lambda kernel, *rest: ran.append(kernel.name) or execute(kernel, *rest))
    output.sum().backward()
    assert ran == [kernel]


@pytest.mark.parametrize("operator", [regionops.roi_align, regionops.roi_pool])
def test_maps_and_results_may_change_in_place_before_backward(device, operator):
    maps, boxes, _ = tensors(device)
    (expected,) = torch.autograd.grad(operator(maps, boxes, 2).relu().sum(), maps)
    features = maps.clone()
    output = operator(features, boxes, 2).relu_()
    features.zero_()
    torch.testing.assert_close(torch.autograd.grad(output.sum(), maps)[0], expected)


@each_pooling
def test_the_gradient_has_the_maps_memory_format(device, pooling):
    maps, boxes, gradient = tensors(device)
    maps = maps.to(memory_format=torch.channels_last)
    assert torch.autograd.grad(pooling(maps, boxes, (3, 2)), maps, gradient)[0].stride() == maps.stride()


@each_pooling
def test_autocast_leaves_the_boxes_alone(device, pooling):
    maps, boxes, _ = tensors(device)
    expected = pooling(maps.bfloat16(), boxes, (3, 2), 0.5)
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(pooling(maps.bfloat16(), boxes, (3, 2), 0.5), expected)


SCHEMAS = {
    "roi_align": ("int sampling_ratio, bool aligned, bool box_grad, ", "Tensor", (2, True, True)),
    "prroi_pool": ("", "Tensor", ()),
    "roi_pool": ("", "Tensor", ()),
    "roi_pool_with_winners": ("", "(Tensor, Tensor)", ()),
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_the_schemas_that_exported_models_store(name):
    options, results, _ = SCHEMAS[name]
    assert str(getattr(torch.ops.regionops, name).default._schema) == (
        f"regionops::{name}(Tensor input, Tensor boxes, int pooled_height, int pooled_width, float spatial_scale, "
        f"str layout, {options}str backend) -> {results}"
    )


@pytest.mark.parametrize("name", SCHEMAS)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_opcheck(device, name, memory_format):
    maps, boxes, _ = tensors(device)
    maps = maps.detach().to(memory_format=memory_format).requires_grad_()
    arguments = (
        maps,
        boxes.requires_grad_(not name.startswith("roi_pool")),
        3,
        2,
        0.5,
        "NCHW",
        *SCHEMAS[name][2],
        "auto",
    )
    assert set(torch.library.opcheck(getattr(torch.ops.regionops, name).default, arguments).values()) == {"SUCCESS"}


def test_direct_calls_are_checked_too(device):
    maps, boxes, gradient = tensors(device)
    with pytest.raises(TypeError, match="boxes must be float32 for float32 input, got float16"):
        torch.ops.regionops.roi_pool(maps, boxes.half(), 3, 2, 1.0, "NCHW", "auto")
    with pytest.raises(ValueError, match=r"gradient must be float32 of shape \(4, 3, 3, 2\)"):
        torch.ops.regionops._prroi_pool_map_gradient(gradient[:1], boxes, 3, 2, 1.0, "NCHW", "auto", maps.shape, False)


HEAD = """
    import torch, regionops

    class Head(torch.nn.Module):
        def forward(self, maps, boxes):
            aligned = regionops.roi_align(maps, boxes, 3, 0.5, 2, True)
            pooled, indices = regionops.roi_pool(maps, boxes, 3, 0.5, return_indices=True)
            halves = [boxes[::2, 1:], boxes[1::2, 1:]]
            return aligned + pooled * indices + regionops.prroi_pool(maps, halves, 3, 0.5).sum(0)

    def inputs(count):
        boxes = torch.rand(count, 5, device=device).mul(4).cumsum(1) * (torch.arange(5, device=device) > 0)
        return torch.randn(2, 4, 8, 9, device=device, requires_grad=True), boxes.requires_grad_()

    def check(module, count):
        arguments = inputs(count)
        results = [each(*arguments) for each in (module, Head())]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(result.sum(), arguments) for result in results))
"""


def test_compile_as_the_first_call_in_a_process(fresh_process, device):
    # Inductor needs a compiler of its own.
    backend = "inductor" if shutil.which("g++") else "aot_eager"
    script = f"""{HEAD}
    device = "{device}"
    compiled = torch.compile(Head(), fullgraph=True, dynamic=True, backend="{backend}")
    check(compiled, 12)
    check(compiled, 14)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(compiled, 22)
    print("same")
    """
    # Inductor's own code may be scalar. Trying out each instruction set takes it a compilation and a process.
    settings = {"TORCHINDUCTOR_VEC_ISA_OK": "0", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    assert fresh_process(script, CC=shutil.which("gcc") or "", **settings) == "same"


@pytest.mark.parametrize("strict", [False, True])
def test_export_as_the_first_call_in_a_process(fresh_process, device, strict):
    script = f"""{HEAD}
    import io
    device = "{device}"
    shapes = {{"maps": None, "boxes": {{0: torch.export.Dim.DYNAMIC}}}}
    stored = io.BytesIO()
    torch.export.save(torch.export.export(Head(), inputs(12), dynamic_shapes=shapes, strict={strict}), stored)
    program = torch.export.load(stored)
    check(program.module(), 20)
    print(*sorted({{str(node.target) for node in program.graph.nodes if "regionops" in str(node.target)}}))
    """
    names = "prroi_pool", "roi_align", "roi_pool_with_winners"
    assert fresh_process(script).split() == [f"regionops.{name}.default" for name in names]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_trace_records_the_operator(device):
    maps, boxes, _ = tensors(device)
    stored = io.BytesIO()
    torch.jit.save(torch.jit.trace(regionops.torch.RoIAlign(2), (maps, boxes)), stored)
    traced = torch.jit.load(io.BytesIO(stored.getvalue()))
    assert torch.equal(traced(2 * maps, boxes[:2]), regionops.roi_align(2 * maps, boxes[:2], 2))


@pytest.mark.parametrize(
    ("module", "function"),
    [
        (regionops.torch.RoIAlign((3, 2), 0.5, 2, True), lambda *a: regionops.roi_align(*a, (3, 2), 0.5, 2, True)),
        (regionops.torch.RoIPool(3, 0.5, layout="NHWC"), lambda *a: regionops.roi_pool(*a, 3, 0.5, layout="NHWC")),
        (regionops.torch.PrRoIPool(3, 0.5), lambda *a: regionops.prroi_pool(*a, 3, 0.5)),
    ],
    ids=["RoIAlign", "RoIPool", "PrRoIPool"],
)
def test_modules(device, module, function):
    maps, boxes, _ = tensors(device)
    for twin in module, copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        assert torch.equal(twin(maps, boxes), function(maps, boxes))
    assert module(maps.to("meta"), boxes.to("meta")).shape == function(maps, boxes).shape
    assert not module.state_dict() and "spatial_scale=0.5" in repr(module)
    assert b"_pooling" not in pickle.dumps(module)
