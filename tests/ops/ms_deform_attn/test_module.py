"""`regionops.torch.MSDeformAttn`. What it shares with the other modules is in `frameworks/test_torch_modules.py`."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch

from regionops.frameworks.torch import TORCH
from regionops.torch import MSDeformAttn
from tests.ops.ms_deform_attn import reference
from tests.ops.ms_deform_attn.cases import SHAPES, trained_module
from tests.support.engines import from_torch, to_torch
from tests.support.tolerances import assert_close


def inputs(numbers=2, shapes=SHAPES, leading=(2, 5, 2), images=2, queries=5):
    """NumPy's arrays for `trained_module`: the query, reference points, pyramid and mask."""
    random, pixels = np.random.default_rng(0), sum(height * width for height, width in shapes)
    query, pyramid = (random.normal(size=(images, count, 4)).astype("float32") for count in (queries, pixels))
    return query, random.random((*leading, numbers), "float32"), pyramid, random.random((images, pixels)) < 0.3


def call(module, arrays, shapes=SHAPES):
    *leading, mask = (to_torch(array, module.value_proj.weight.device) for array in arrays)
    return module(*leading, shapes, None, mask)


def expected(module, arrays, shapes=SHAPES):
    state = {name: from_torch(tensor) for name, tensor in module.state_dict().items()}
    return reference.module(state, module.n_heads, *arrays[:3], shapes, arrays[3])


@pytest.mark.parametrize("leading", [(2, 5, 2), (2, 5, 1), (1, 1, 2)], ids=str)
@pytest.mark.parametrize("numbers", [2, 4], ids=["points", "boxes"])
def test_the_module_is_the_papers(device, numbers, leading):
    module, arrays = trained_module().to(device), inputs(numbers, leading=leading)
    arrays[2][arrays[3]] = np.nan
    assert_close([from_torch(call(module, arrays))], [expected(module, arrays)])


def test_the_originals_keywords(device):
    module, arrays = trained_module().to(device), inputs()
    query, points, pyramid, mask = (to_torch(array, device) for array in arrays)
    found = module(
        query=query,
        reference_points=points,
        input_flatten=pyramid,
        input_spatial_shapes=torch.tensor(SHAPES, device=device),
        input_level_start_index=torch.tensor([0, 15], device=device),
        input_padding_mask=mask,
    )
    assert torch.equal(found, call(module, arrays))


def test_an_offset_counts_pixels_with_x_first(device):
    module = MSDeformAttn(1, 1, 1, 1, device=device)
    for parameter in module.sampling_offsets.bias, module.value_proj.weight, module.output_proj.weight:
        torch.nn.init.ones_(parameter)
    pyramid = torch.tensor([0.0, 1, 2, 3, 10, 11, 12, 13], device=device).view(1, 8, 1)
    assert module(pyramid[:, :1], pyramid.new_tensor([[[[0.375, 0.25]]]]), pyramid, [(2, 4)]).item() == 12


@pytest.mark.parametrize("numbers", [2, 4], ids=["points", "boxes"])
def test_gradients_match_finite_differences(device, numbers):
    module = trained_module().to(device, torch.float64)
    *floats, mask = (to_torch(array, device) for array in inputs(numbers))
    names = [name for name, _ in module.named_parameters()]

    def function(*given):
        state = dict(zip(names, given[3:], strict=True))
        return torch.func.functional_call(module, state, (*given[:3], SHAPES, None, mask))

    variables = [tensor.detach().double().requires_grad_() for tensor in (*floats, *module.parameters())]
    assert torch.autograd.gradcheck(function, variables, fast_mode=True)


def test_checkpoint_keys_and_initial_values():
    state = MSDeformAttn().state_dict()
    rows = {"sampling_offsets": 256, "attention_weights": 128, "value_proj": 256, "output_proj": 256}
    assert list(state) == [f"{name}.{kind}" for name in rows for kind in ("weight", "bias")]
    assert {name: state[f"{name}.weight"].shape for name in rows} == {name: (rows[name], 256) for name in rows}
    directions = torch.tensor([(1, 0), (1, 1), (0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1.0)])
    offsets = directions[:, None, None] * torch.arange(1, 5)[:, None]
    assert torch.equal(state.pop("sampling_offsets.bias"), offsets.expand(8, 4, 4, 2).flatten())
    for name in "value_proj.weight", "output_proj.weight":
        assert 0.99 < state.pop(name).abs().max() / (3 / 256) ** 0.5 < 1 + 1e-6
    assert not any(tensor.any() for tensor in state.values())


def test_a_model_can_reset_it_by_the_originals_name():
    module = trained_module()
    module._reset_parameters()
    assert not module.sampling_offsets.weight.any()
    assert module.sampling_offsets.bias.tolist() == [1, 0, 2, 0, 3, 0] * 2 + [-1, 0, -2, 0, -3, 0] * 2


def test_what_a_pickle_holds_stays_the_same():
    module, stored = trained_module(), io.BytesIO()
    assert vars(module).keys() - vars(torch.nn.Module()) == {"d_model", "n_levels", "n_heads", "n_points", "backend"}
    assert b"regionops.torch" in (name := pickle.dumps(type(module.sampling_offsets)))
    assert b"MSDeformAttn._UnroundedLinear" in name
    torch.save(module, stored)
    loaded = torch.load(io.BytesIO(stored.getvalue()), weights_only=False)
    assert torch.equal(call(loaded, inputs()), call(module, inputs()))


@pytest.mark.parametrize("numbers", [2, 4], ids=["points", "boxes"])
@pytest.mark.parametrize("how", ["autocast", "parameters"])
def test_half_precision_rounds_no_location(device, monkeypatch, how, numbers):
    given, apply = [], TORCH.apply

    def watched(op, options, backend, inputs):
        given.append(inputs)
        return apply(op, options, backend, inputs)

    monkeypatch.setattr(TORCH, "apply", watched)
    module = trained_module().to(device)
    query, points, pyramid, _ = (to_torch(each, device) for each in inputs(numbers))
    if how == "parameters":
        module, query, pyramid = module.bfloat16(), query.bfloat16(), pyramid.bfloat16()
    with torch.autocast(device, torch.bfloat16, enabled=how == "autocast"):
        assert module(query, points, pyramid, SHAPES).dtype == torch.bfloat16
    copy.deepcopy(module).float()(query.float(), points, pyramid.float(), SHAPES)
    half, full = given
    assert (half.value.dtype, half.attention_weights.dtype) == (torch.bfloat16, torch.float32)
    assert torch.equal(half.sampling_locations, full.sampling_locations)


def test_a_hook_on_the_offsets_takes_effect_in_half_precision():
    module = trained_module().bfloat16()
    query, points, pyramid, _ = (to_torch(array).bfloat16() for array in inputs())
    assert module(query, points, pyramid, SHAPES).ne(module.output_proj.bias).any()
    module.sampling_offsets.register_forward_hook(lambda layer, arguments, offsets: offsets + 1000)
    assert module(query, points, pyramid, SHAPES).eq(module.output_proj.bias).all()


def test_one_compiled_graph_serves_all_sizes_under_autocast(device):
    module = trained_module().to(device)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for number, (images, queries, shapes) in enumerate([(6, 7, [(5, 8), (9, 10)]), (3, 5, [(7, 3), (6, 11)])]):
        arrays = inputs(2, shapes, (images, queries, 2), images, queries)
        with torch._dynamo.config.patch(error_on_recompile=number > 0), torch.autocast(device, torch.bfloat16):
            assert torch.equal(call(compiled, arrays, shapes), call(module, arrays, shapes))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ([10, 4, 4], ValueError, "n_heads must divide d_model, 10, got 4"),
        ([8, 0], ValueError, "n_levels must be positive, got 0"),
        ([8, 4, 8, 4.0], TypeError, "n_points must be an integer, got 4.0"),
    ],
)
def test_wrong_settings_are_named(arguments, error, message):
    with pytest.raises(error, match=f"^MSDeformAttn: {message}"):
        MSDeformAttn(*arguments)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": torch.zeros(2, 5, 3)}, ValueError, r"query must have shape \(N, Q, 4\), got \(2, 5, 3\)"),
        ({"query": np.zeros((2, 5, 4))}, TypeError, "query must be a PyTorch array"),
        ({"input_flatten": torch.zeros(1, 23, 4)}, ValueError, r"input_flatten must have shape \(2, S, 4\)"),
        ({"input_flatten": torch.zeros(2, 24, 4)}, ValueError, "input_flatten must have the 23 pixels"),
        (
            {"input_spatial_shapes": [(23, 1)]},
            ValueError,
            r"input_spatial_shapes must have shape \(2, 2\), got \(1, 2\)",
        ),
        ({"reference_points": torch.zeros(2, 5, 2)}, ValueError, r"reference_points must have shape \(N, Q, 2, 2 or 4"),
        ({"reference_points": torch.zeros(2, 5, 2, 3)}, ValueError, r"reference_points .* got \(2, 5, 2, 3\)"),
        ({"reference_points": torch.zeros(2, 4, 2, 2)}, ValueError, r"reference_points .* got \(2, 4, 2, 2\)"),
        (
            {"reference_points": torch.zeros(2, 5, 2, 2, device="meta")},
            ValueError,
            "reference_points .* device of query",
        ),
        ({"input_padding_mask": torch.zeros(2, 23)}, TypeError, "input_padding_mask must hold bools"),
        ({"input_padding_mask": torch.zeros(23) > 0}, ValueError, r"input_padding_mask must have shape \(2, 23\)"),
    ],
)
def test_wrong_inputs_are_named(change, error, message):
    given = dict(zip(("query", "reference_points", "input_flatten"), map(to_torch, inputs()), strict=False))
    with pytest.raises(error, match=f"^MSDeformAttn: {message}"):
        trained_module()(**given | {"input_spatial_shapes": SHAPES} | change)
