"""Every operator under each of PyTorch's tracers, transforms and modes."""

import io
import shutil
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import regionops.torch  # noqa: F401  (it registers the operators)
from regionops.compat import mmcv
from regionops.core.primitive import PRIMITIVES
from tests.support.every_operator import CASES
from tests.support.marks import only
from tests.support.torch_calls import Everything, all_tensors, assert_as_eager, each_backend, each_case, step, tensors
from tests.support.versions import is_older, since

OTHER_SIZES = {"count": 23, "height": 11, "width": 9}


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def is_backward(operator):
    return operator.name() in {f"regionops::{primitive.name}" for primitive in PRIMITIVES if primitive.is_backward}


class Recording(TorchDispatchMode):
    """The last arguments of each of our registered operators."""

    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, operator, types, arguments, keywords=None):
        if operator.namespace == "regionops":
            self.arguments[operator] = arguments
        return operator(*arguments, **keywords or {})


def call_mmcvs_own_operators(device, dtype):
    """No public function reaches them."""
    maps = torch.arange(96, device=device, dtype=dtype).sin().reshape(1, 2, 6, 8)
    rois, offset = maps.new_tensor([[0, 0.3, 1.2, 6.1, 4.4]]), maps.new_full((1, 2, 2, 2), 0.7)
    output, argmax_y, argmax_x, grad_offset, grad_input = map(torch.zeros_like, [offset] * 4 + [maps])
    mmcv.roi_align_forward(maps, rois, output, argmax_y, argmax_x, 2, 2, 1.0, 2, 0, True)
    mmcv.roi_align_backward(output, rois, argmax_y, argmax_x, grad_input, 2, 2, 1.0, 2, 0, True)
    mmcv.deform_roi_pool_forward(maps, rois, offset, output, 2, 2, 1.0, 2, 0.1)
    mmcv.deform_roi_pool_backward(output, maps, rois, offset, grad_input, grad_offset, 2, 2, 1.0, 2, 0.1)


def registered_calls(device, dtype=torch.float32):
    with Recording() as recording:
        call_mmcvs_own_operators(device, dtype)
        for case in CASES.values():
            given = tensors(case, device, dtype=dtype)
            if "maps" in given:
                given["maps"] = given["maps"].to(memory_format=torch.channels_last)
            step(case, given)
            with torch.no_grad():
                case(given)
    return recording.arguments


def test_the_cases_reach_every_registered_operator():
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("regionops::")}
    assert {operator.name() for operator in registered_calls("cpu")} == registered


def test_opcheck(device):
    for operator, arguments in registered_calls(device).items():
        # Tracing a backward kernel's own derivative would unroll loops whose count depends on the boxes.
        is_forward = not is_backward(operator)

        def fresh(tensor, is_forward=is_forward):
            return tensor.detach().requires_grad_(is_forward and tensor.is_floating_point())

        outcomes = torch.library.opcheck(operator, tree_map_only(torch.Tensor, fresh, arguments))
        assert set(outcomes.values()) == {"SUCCESS"}, operator


@pytest.mark.slow
def test_compile_as_the_first_call_in_a_process_and_one_graph_for_all_sizes(fresh_process, device):
    # Inductor needs a compiler of its own.
    backend = "inductor" if sys.platform == "linux" and shutil.which("g++") else "aot_eager"
    script = f"""
        import sys, torch._dynamo, torch._functorch.config
        from tests.support.torch_calls import Everything, all_tensors, assert_as_eager

        print("regionops.torch" in sys.modules)
        torch._functorch.config.donated_buffer = False  # the graph is differentiated once for each call
        torch._dynamo.config.capture_scalar_outputs = {is_older("torch", "2.10")}
        compiled = torch.compile(Everything(), fullgraph=True, dynamic=True, backend="{backend}")
        # Sizes that are equal by chance would have to stay equal.
        assert_as_eager(compiled, all_tensors("{device}", count=17, height=13, width=19))
        # Older releases compile again when the height outgrows the width.
        with torch._dynamo.config.patch(error_on_recompile={not is_older("torch", "2.8")}):
            assert_as_eager(compiled, all_tensors("{device}", 1, **{OTHER_SIZES}))
    """
    # Inductor's own code may be scalar. Trying out each instruction set takes it a compilation and a process.
    settings = {"TORCHINDUCTOR_VEC_ISA_OK": "0", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    assert fresh_process(script, CC=shutil.which("gcc") or "", **settings) == "False"


@pytest.mark.parametrize("strict", [False, True])
@only(strict=[True])
def test_export_as_the_first_call_in_a_process(fresh_process, device, strict):
    script = f"""
        import io, torch
        from tests.support.torch_calls import Everything, all_tensors, assert_as_eager
        from tests.support.every_operator import map_arrays
        from tests.support.versions import free_size

        def free_axes(tensor, other):
            axes = [axis for axis, size in enumerate(tensor.shape) if size != other.shape[axis]]
            return dict.fromkeys(axes, free_size())

        given, other, stored = all_tensors("{device}"), all_tensors("{device}", 1, **{OTHER_SIZES}), io.BytesIO()
        shapes = map_arrays(free_axes, given, other)
        torch.export.save(torch.export.export(Everything(), (given,), dynamic_shapes=[shapes], strict={strict}), stored)
        program = torch.export.load(stored)
        assert_as_eager(program.module(), other)
        print(*{{node.target.name() for node in program.graph.nodes if "regionops" in str(node.target)}})
    """
    forward = {operator.name() for operator in registered_calls(device) if not is_backward(operator)}
    assert set(fresh_process(script).split()) == {name for name in forward if "_mmcv_" not in name}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_saved_trace_serves_other_sizes(device):
    stored = io.BytesIO()
    torch.jit.save(torch.jit.trace(Everything(), (all_tensors(device),), strict=False, check_trace=False), stored)
    assert_as_eager(torch.jit.load(io.BytesIO(stored.getvalue())), all_tensors(device, 1, **OTHER_SIZES))


@each_backend
@each_case()
def test_autocast_rounds_only_the_factors_of_a_convolution(device, case, backend, monkeypatch):
    monkeypatch.setenv("REGIONOPS_BACKEND", backend)
    given = tensors(case, device)
    factors = ["maps", "weight", "bias"] if "weight" in given else []
    expected = step(case, given | {name: given[name].half() for name in factors if name in given})
    with torch.autocast(device, torch.float16):
        found = step(case, given)
    assert found[0].dtype == expected[0].dtype
    # PyTorch's own sums, which the portable path's gradients use, come in any order on a GPU.
    compared = 1 if (device, backend) == ("cuda", "portable") else None
    torch.testing.assert_close(found[:compared], expected[:compared], rtol=0, atol=0, check_dtype=False)


@each_case(lambda case: case.variables == ("maps",) or "shifts" in case.variables)
def test_autocast_leaves_boxes_and_offsets_alone_beside_half_maps(device, case):
    given = tensors(case, device)
    given["maps"] = given["maps"].half()
    with torch.autocast(device, torch.float16):
        found = case(given)
    assert found[0].dtype == torch.float16
    assert_equal(found, case(given))


@pytest.mark.gpu
@each_case(lambda case: not case.varies)
def test_a_cuda_graph_replays_forward_and_backward(case):
    static, fresh = (tensors(case, "cuda", seed, count=200, height=30, width=40) for seed in (0, 1))
    expected = step(case, fresh)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(case, static)
    for name, tensor in static.items():
        tensor.detach().copy_(fresh[name].detach())
    graph.replay()
    assert_equal(results, expected)


@each_case(lambda case: not case.varies)
def test_meta_tensors(case):
    found, expected = (step(case, tensors(case, device)) for device in ("meta", "cpu"))
    assert all(tensor.is_meta for tensor in found)
    assert [(each.shape, each.stride(), each.dtype) for each in found] == [
        (each.shape, each.stride(), each.dtype) for each in expected
    ]


@each_case(lambda case: case.varies)
def test_lengths_that_depend_on_the_data_are_refused_on_meta_tensors_and_under_vmap(case):
    message = r"nms(_rotated|): the length of its result depends on the data.*padded_nms\1 has"
    with pytest.raises(TypeError, match=message):
        case(tensors(case, "meta"))
    with pytest.raises(TypeError, match=message):
        torch.vmap(case)({name: tensor[None] for name, tensor in tensors(case, "cpu").items()})


@each_case(lambda case: not case.varies)
def test_vmap_over_each_tensor_and_over_all(device, case):
    members = [tensors(case, device, seed, dtype=torch.float64) for seed in (0, 1)]
    for names in [*([name] for name in members[0]), [*members[0]]]:
        batch = {name: torch.stack([member[name] for member in members]) for name in names}
        found = torch.vmap(lambda mapped: case(members[0] | mapped))(batch)
        for number, member in enumerate(members):
            expected = case(members[0] | {name: member[name] for name in names})
            torch.testing.assert_close([result[number] for result in found], expected)


@each_case(lambda case: case.has_kernel)
def test_torch_func_says_why_the_kernels_cannot_run(case, monkeypatch):
    monkeypatch.setenv("REGIONOPS_BACKEND", "kernel")
    given = tensors(case, "cpu")
    floats = {name: tensor for name, tensor in given.items() if tensor.requires_grad}
    with pytest.raises(RuntimeError, match=r"backend 'kernel' cannot run: torch\.func"):
        torch.func.grad(lambda floats: case(given | floats)[0].float().sum())(floats)


def test_setting_an_unrelated_variable_compiles_nothing_again(device, monkeypatch):
    case = CASES["roi_align-list"]
    compiled, given = torch.compile(case, fullgraph=True, backend="eager"), tensors(case, device)
    compiled(given)
    monkeypatch.setenv("UNRELATED_TO_REGIONOPS", "1")
    with torch._dynamo.config.patch(error_on_recompile=True):
        compiled(given)


@since("torch", "2.6", "vmap inside torch.compile")
def test_a_compiled_vmap_calls_the_kernels(device):
    def function(given):
        return [CASES[name](given[name]) for name in ("multiscale_roi_align", "roi_pool-indices", "padded_nms")]

    members = [all_tensors(device, seed, dtype=torch.float64) for seed in (0, 1)]
    batch = tree_map(lambda *each: torch.stack(each).detach(), *members)
    compiled = torch.compile(torch.vmap(function), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(batch), torch.vmap(function)(batch))


def test_torch_func_on_direct_calls(device):
    for operator, (first, *others) in registered_calls(device, torch.float64).items():
        if is_backward(operator):
            continue

        def function(first, operator=operator, others=others):
            results = operator(first, *others)
            return (results[0] if isinstance(results, tuple) else results).double()

        members = [tree_map_only(torch.Tensor, lambda each, by=by: by * each.detach(), first) for by in (1, 2)]
        batch = tree_map(lambda *each: torch.stack(each), *members)
        torch.testing.assert_close(torch.vmap(function)(batch), torch.stack([*map(function, members)]))
        first = tree_map(torch.Tensor.requires_grad_, members[0])
        if (result := function(first)).requires_grad:
            expected = torch.autograd.grad(result.sum(), first)
            found = torch.func.grad(lambda first: function(first).sum())(first)
            torch.testing.assert_close(tree_leaves(found), expected)


@each_case()
def test_arguments_results_and_gradients_stay_resizable(case):
    given = tensors(case, "cpu")
    for tensor in *step(case, given), *given.values():
        assert tensor.untyped_storage().resizable()
