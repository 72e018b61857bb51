"""transformers' models, patched against unpatched."""

import contextlib
import io
import pickle

import pytest
import torch
from torch.testing import assert_close

from regionops.compat._attention import layout
from regionops.compat._attention.libraries import TRANSFORMERS
from regionops.compat.transformers import patch, unpatch
from tests.compat.attention_models import MODELS, build, outcome, predictions
from tests.support.engines import kernels_used
from tests.support.marks import only

transformers = pytest.importorskip("transformers")

FORWARD, BACKWARD = "ms_deform_attn", "_ms_deform_attn_backward"
ONE_OF_EACH_FORM = ["deformable_detr", "mask2former", "d_fine"]


@contextlib.contextmanager
def patched(*wanted):
    """These primitives must run, and no others."""
    patch()
    try:
        with kernels_used() as used:
            yield
    finally:
        unpatch()
    assert {each.name for each in used} == set(wanted)


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def assert_same(ours, theirs, tolerance):
    """Relative to the largest element. A gradient that is all rounding error is measured by the others."""
    assert ours[1].keys() == theirs[1].keys()
    assert_close(ours[0], theirs[0], rtol=tolerance, atol=tolerance)
    floor = max(each.abs().max() for each in theirs[1].values()) / 100
    for name, expected in theirs[1].items():
        assert (ours[1][name] - expected).abs().max() <= tolerance * max(expected.abs().max(), floor), name


def test_all_of_this_releases_attention_is_known():
    found = layout.survey(TRANSFORMERS)
    assert "transformers.models.oneformer.modeling_oneformer" in found and not any(found.values())


@pytest.mark.parametrize("noise", [0, 0.05], ids=["initial", "trained"])
@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients(name, noise, device):
    model, inputs = build(transformers, name, device, noise=noise)
    expected = outcome(model, inputs)
    with patched(FORWARD, BACKWARD):
        assert_same(outcome(model, inputs), expected, 1e-3)
    with kernels_used() as used:
        model(**inputs)
    assert not used


def first_call(model, inputs):
    """The first attention layer, and its arguments. Whole models choose other queries when their scores are rounded."""
    layer = next(each for each in model.modules() if hasattr(each, "sampling_offsets"))
    calls = []
    with layer.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True), torch.no_grad():
        model(**inputs)
    return layer, *calls[0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("autocast", [True, False], ids=["autocast", "cast"])
@pytest.mark.parametrize("name", ONE_OF_EACH_FORM)
@only(dtype=[torch.bfloat16])
def test_half_types(name, autocast, dtype, device):
    layer, arguments, keywords = first_call(*build(transformers, name, device))
    exact = layer(*arguments, **keywords)[0]

    def narrow(tensor):
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    if not autocast:
        layer.to(dtype)
        arguments, keywords = torch.utils._pytree.tree_map_only(torch.Tensor, narrow, (arguments, keywords))
    with torch.autocast(device, dtype, enabled=autocast):
        their_type = layer(*arguments, **keywords)[0].dtype if autocast else dtype
        with patched(FORWARD, BACKWARD):
            ours = layer(*arguments, **keywords)[0]
            ours.sum().backward()
    assert ours.dtype == their_type and (ours - exact).norm() < 8 * torch.finfo(dtype).eps * exact.norm()
    assert layer.sampling_offsets.weight.grad.isfinite().all()


@pytest.mark.parametrize("name", ONE_OF_EACH_FORM)
@only(name=["deformable_detr", "d_fine"])
def test_compiled_layers_follow_the_patch(name, device):
    layer, arguments, keywords = first_call(*build(transformers, name, device))
    graphs = []

    def backend(graph, examples):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    def run(function):
        output = function(*arguments, **keywords)[0]
        return output, torch.autograd.grad(output.sin().sum(), list(layer.parameters()))

    torch.compiler.reset()
    expected, compiled = run(layer), torch.compile(layer, backend=backend)
    with patched(FORWARD, BACKWARD):
        assert_close(run(compiled), expected, rtol=1e-3, atol=1e-3)
    assert "regionops.ms_deform_attn" in "".join(graphs) and "grid_sample" not in "".join(graphs)
    with kernels_used() as used:
        compiled(*arguments, **keywords)
    assert not used


@pytest.mark.slow
def test_a_whole_model_under_inductor(device):
    model, inputs = build(transformers, "mask2former", device)
    expected = outcome(model, inputs)
    torch.compiler.reset()
    with patched(FORWARD, BACKWARD):
        model.compile()
        assert_same(outcome(model, inputs), expected, 1e-2)


class Predictor(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, pixel_values):
        return tuple(predictions(self.model(pixel_values)))


def _onnx(model, arguments, dynamo):
    if dynamo:
        return str(torch.onnx.export(model, arguments, dynamo=True, verbose=False).model_proto.graph.node)
    torch.onnx.export(model, arguments, file := io.BytesIO(), dynamo=False, opset_version=17)
    return str(file.getvalue())


EXPORTS = {
    "trace": lambda model, arguments: str(torch.jit.trace(model, arguments, check_trace=False).inlined_graph),
    "export": lambda model, arguments: torch.export.export(model, arguments, strict=False).graph_module.code,
    "onnx": lambda model, arguments: _onnx(model, arguments, dynamo=True),
    "torchscript-onnx": lambda model, arguments: _onnx(model, arguments, dynamo=False),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.onnx
@pytest.mark.parametrize("kind", EXPORTS)
@only(kind=["trace"])
def test_an_export_keeps_grid_sample(kind):
    model, inputs = build(transformers, "mask2former")
    with patched():
        assert "gridsample" in EXPORTS[kind](Predictor(model).eval(), (*inputs.values(),)).lower().replace("_", "")


def test_a_pickle_holds_nothing_of_the_patch():
    """D-FINE's layers keep the function as an attribute."""
    with patched(FORWARD):
        model, inputs = build(transformers, "d_fine")
        pickled = pickle.dumps(model)
        pickle.loads(pickled)(**inputs)
    assert b"regionops" not in pickled


def test_the_patch_imports_no_model_and_reaches_those_that_load_later(fresh_process):
    script = """
        import sys
        from regionops.compat.transformers import patch

        patch()
        print({"torch", "transformers"} & set(sys.modules))
        from transformers.models.rt_detr_v2.modeling_rt_detr_v2 import multi_scale_deformable_attention_v2 as attend

        print(attend.__code__.co_filename, any("modeling_mask2former" in name for name in sys.modules))
    """
    assert fresh_process(script).splitlines() == ["set()", "<regionops patch> False"]
