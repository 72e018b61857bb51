"""Deformable attention in PyTorch: the forms of `spatial_shapes`, eagerly and traced, and the choice of gradients."""

import numpy as np
import pytest
import torch

from tests.ops.ms_deform_attn.cases import SHAPES, problem
from tests.support import guards
from tests.support.drawing import PORTABLE
from tests.support.engines import NUMBA, TRITON, from_torch, name_of, to_torch
from tests.support.isolation import isolated
from tests.support.marks import on_linux, only
from tests.support.tolerances import assert_close
from tests.support.versions import free_size

CASE, OTHER = problem(), problem([(7, 3), (6, 11)], images=3, queries=5, seed=1)

# Each makes `spatial_shapes` from a list of pairs, for a value on a device.
FORMS = {
    "tuples": lambda shapes, device: shapes,
    "lists": lambda shapes, device: tuple(map(list, shapes)),
    "sizes": lambda shapes, device: [*map(torch.Size, shapes)],
    "numpy": lambda shapes, device: np.array(shapes),
    "numpy-rows": lambda shapes, device: list(np.array(shapes, np.uint8)),
    "numpy-reversed": lambda shapes, device: np.array(shapes[::-1], np.int16)[::-1],
    "cpu-tensor": lambda shapes, device: torch.tensor(shapes),
    "tensor": lambda shapes, device: torch.tensor(shapes, device=device),
    "transposed-int16": lambda shapes, device: torch.tensor(np.transpose(shapes).copy(), device=device).short().T,
    "rows": lambda shapes, device: list(torch.tensor(shapes, device=device)),
    "scalars": lambda shapes, device: [tuple(pair) for pair in torch.tensor(shapes, device=device)],
}
each_form = pytest.mark.parametrize("form", FORMS)


def tensors(case, device):
    return [to_torch(array, device).requires_grad_() for array in case.arrays]


def assert_as_the_reference(case, given, output):
    gradients = torch.autograd.grad(output, given, to_torch(case.gradient, output.device))
    assert_close(map(from_torch, (output, *gradients)), case.expected())


@each_form
def test_each_form_of_spatial_shapes(device, form):
    given = tensors(CASE, device)
    assert_as_the_reference(CASE, given, CASE.call(*given, shapes=FORMS[form](SHAPES, device)))


@each_form
def test_shapes_in_host_memory_are_checked(form):
    with pytest.raises(ValueError, match="value must have the 21 pixels that spatial_shapes add up to, got 23"):
        CASE.call(*tensors(CASE, "cpu"), shapes=FORMS[form]([(3, 5), (3, 2)], "cpu"))


@pytest.mark.parametrize("form", ["tuples", "numpy", "cpu-tensor", "scalars"])
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_shapes_in_host_memory_follow_the_value_to_its_device(form, is_compiled):
    torch._dynamo.reset()
    call = torch.compile(CASE.call, fullgraph=True, backend="eager") if is_compiled else CASE.call
    output = call(*tensors(CASE, "meta"), shapes=FORMS[form](SHAPES, "cpu"))
    assert output.is_meta and output.shape == CASE.gradient.shape


def test_a_list_that_was_first_seen_in_inference_mode_serves_training(device):
    case = problem([(1, 13), (17, 1)])
    with torch.inference_mode():
        case.call(*(to_torch(array, device) for array in case.arrays))
    given = tensors(case, device)
    assert_as_the_reference(case, given, case.call(*given))


@pytest.mark.gpu
@each_form
def test_no_form_waits_for_the_gpu(form):
    def step(case, given, shapes):
        return torch.autograd.grad(case.call(*given, shapes=shapes).sum(), given)

    step(CASE, tensors(CASE, "cuda"), FORMS[form](SHAPES, "cuda"))
    case = problem([(2, 9), (3, 1 + list(FORMS).index(form))])  # which no call has seen
    given, shapes = tensors(case, "cuda"), FORMS[form](case.shapes, "cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        gradients = step(case, given, shapes)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    case.gradient[:] = 1
    assert_close(map(from_torch, gradients), case.expected()[1:])


@pytest.mark.gpu
def test_shapes_on_the_gpu_raise_only_when_asked_to(monkeypatch):
    given, shapes = tensors(CASE, "cuda"), torch.tensor([(3, 5), (3, 2)], device="cuda")
    assert CASE.call(*given, shapes=shapes).isnan().all()
    monkeypatch.setenv("REGIONOPS_CHECK", "1")
    with pytest.raises(ValueError, match="value must have the 21 pixels"):
        CASE.call(*given, shapes=shapes)


@pytest.mark.parametrize("form", ["tuples", "sizes", "numpy", "cpu-tensor", "rows", "scalars"])
@only(form=["tuples", "numpy", "scalars"])
def test_one_compiled_graph_serves_all_shapes(device, form):
    torch._dynamo.reset()
    compiled = torch.compile(CASE.call, fullgraph=True, dynamic=True, backend="aot_eager")
    # Sizes that are equal by chance would have to stay equal.
    for number, case in enumerate([problem([(5, 8), (9, 10)], images=6, queries=7), OTHER]):
        with torch._dynamo.config.patch(error_on_recompile=number > 0):
            given = tensors(case, device)
            assert_as_the_reference(case, given, compiled(*given, shapes=FORMS[form](case.shapes, device)))


def test_a_compiled_call_checks_a_list(device):
    torch._dynamo.reset()
    with pytest.raises(ValueError, match="value must have the 21 pixels"):
        torch.compile(CASE.call, backend="eager")(*tensors(CASE, device), shapes=[(3, 5), (3, 2)])


@pytest.mark.parametrize("strict", [False, True])
def test_a_program_is_exported_with_the_sizes_of_its_maps(device, strict):
    class Model(torch.nn.Module):
        def forward(self, levels, locations, weights):
            value = torch.cat([level.flatten(1, 2) for level in levels], 1)
            return CASE.call(value, locations, weights, shapes=[level.shape[1:3] for level in levels])

    def arguments(case, value, *samples):
        parts = value.split([height * width for height, width in case.shapes], 1)
        return [part.unflatten(1, shape).clone() for part, shape in zip(parts, case.shapes, strict=True)], *samples

    free = [dict.fromkeys((1, 2), free_size())] * 2, None, None
    example, other = (problem(shapes) for shapes in ([(5, 6), (7, 8)], [(4, 9), (3, 2)]))
    given = arguments(example, *(to_torch(array, device) for array in example.arrays))
    program = torch.export.export(Model(), given, dynamic_shapes=free, strict=strict)
    given = tensors(other, device)
    assert_as_the_reference(other, given, program.module()(*arguments(other, *given)))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_autocast_rounds_nothing(device, dtype):
    value, locations, weights = (to_torch(array, device) for array in CASE.arrays)
    for each in value, value.to(getattr(torch, dtype)):
        with torch.autocast(device, getattr(torch, dtype)):
            found = CASE.call(each, locations, weights)
        assert found.dtype == each.dtype and torch.equal(found, CASE.call(each, locations, weights))


@pytest.mark.parametrize("engine", [NUMBA, TRITON, PORTABLE], ids=name_of)
@pytest.mark.parametrize("wanted", [(0,), (1,), (2,), (0, 1), (0, 2), (1, 2)], ids=str)
@only("triton-interpreter", wanted=[(0,), (1,), (2,)])
def test_any_choice_of_gradients(engine, wanted):
    given = [to_torch(array, engine.device).requires_grad_(place in wanted) for place, array in enumerate(CASE.arrays)]
    with engine.context():
        CASE.call(*given, backend=engine.backend).backward(to_torch(CASE.gradient, engine.device))
    expected = CASE.expected()
    assert_close([from_torch(given[place].grad) for place in wanted], [expected[1 + place] for place in wanted])


@on_linux
@isolated
def test_unread_shapes_keep_the_cpu_kernels_between_guard_pages():
    import regionops.torch  # noqa: F401  (it registers the operator, which does not look at the shapes first)

    random, sides = np.random.default_rng(0), [-(2**63), -1, 0, 1, 3, 5, 23, 2**20, 2**31, 2**32 + 3, 2**63 - 1]
    value, *samples = given = tensors(CASE, "cpu")
    options = [], "bilinear", False, "kernel"
    for shapes in [SHAPES, [(22, 1), (1, 1)], *random.choice(sides, (40, 2, 2)).tolist()]:
        with guards.guard_pages():
            output = torch.ops.regionops.ms_deform_attn(value, torch.tensor(shapes), *samples, *options)
            gradients = torch.autograd.grad(output.sum(), given)
        add_up = np.min(shapes) > 0 and sum(height * width for height, width in shapes) == 23
        assert output.isfinite().all() if add_up else output.isnan().all()
        assert all(gradient.any() == add_up for gradient in gradients)


def test_a_hook_that_moves_saved_tensors_leaves_later_calls_alone(device):
    def offload(tensor):
        if not tensor.is_floating_point():
            tensor.data = tensor.new_empty(0)
        return tensor

    tensors = [to_torch(array, device).requires_grad_() for array in CASE.arrays]
    with torch.autograd.graph.saved_tensors_hooks(offload, lambda tensor: tensor):
        CASE.call(*tensors)
    assert_close([from_torch(CASE.call(*tensors))], CASE.expected())
