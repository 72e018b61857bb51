"""`mmcv._ext` under `install()`, in a small package that loads and calls it as mmcv does."""

import ast
import importlib
import importlib.util
import io
import textwrap

import pytest
import torch
from torch.testing import assert_close

import regionops
from regionops.compat import install
from regionops.compat import mmcv as stand_in
from regionops.compat._install import sources, table
from tests.compat.attention_sources import BY_GRID_SAMPLE, arguments_on, by_grid_sample, make_known
from tests.compat.checkouts import imported
from tests.support.engines import kernels_used

LOADER = """
    import importlib

    def load_ext(name, functions):
        module = importlib.import_module(f"mmcv.{name}")
        assert all(hasattr(module, each) for each in functions)
        return module
"""
ATTENTION = f"""{BY_GRID_SAMPLE}
from .. import loader

IS_CUDA_AVAILABLE = IS_MLU_AVAILABLE = False
compiled = loader.load_ext("_ext", ["ms_deform_attn_forward"])

def layer(value, shapes, starts, locations, weights):
    if (IS_CUDA_AVAILABLE and value.is_cuda) or (IS_MLU_AVAILABLE and value.is_mlu):
        output = compiled.ms_deform_attn_forward(value, shapes, starts, locations, weights, im2col_step=64)
    else:
        output = by_grid_sample(value, shapes, locations, weights)
    return output
"""
CARAFE = """
    from .. import loader

    compiled = loader.load_ext("_ext", ["carafe_forward"])

    def upsample(features, masks):
        assert features.is_cuda
        output, saved = features.new_zeros(*features.shape[:2], *masks.shape[2:]), features.clone()
        compiled.carafe_forward(features, masks, saved, None, None, output, kernel_size=1, group_size=1, scale_factor=2)
        return output
"""
DIFF_IOU = """
    def diff_iou_rotated_2d(first, second):
        return "its own"

    def box_in_box(first, second):
        return "in space"
"""
POOLING = """
    import torch
    from .. import loader

    TORCH_VERSION, compiled = "2", loader.load_ext("_ext", ["prroi_pool_forward"])

    class Pool(torch.autograd.Function):
        @staticmethod
        def symbolic(graph, features, rois):
            return graph.op("mmcv::Pool", features, rois)

        @staticmethod
        def forward(ctx, features, rois):
            features, output = features.contiguous(), features.new_zeros(len(rois), features.shape[1], 2, 2)
            compiled.prroi_pool_forward(features, rois, output, 2, 2, 1.0)
            ctx.save_for_backward(features, rois)
            return output

        @staticmethod
        def backward(ctx, grad_output):
            features, rois = ctx.saved_tensors
            grad_input = torch.zeros_like(features)
            if features.requires_grad or TORCH_VERSION == "parrots":
                compiled.prroi_pool_backward(grad_output, rois, grad_input, 2, 2, 1.0)
            return grad_input, None

    class Layer(torch.nn.Module):
        def forward(self, features, rois):
            return Pool.apply(features, rois)
"""
MMCV = {
    "mmcv/__init__.py": "",
    "mmcv/loader.py": LOADER,
    "mmcv/ops/__init__.py": "",
    "mmcv/ops/multi_scale_deform_attn.py": ATTENTION,
    "mmcv/ops/carafe.py": CARAFE,
    "mmcv/ops/prroi_pool.py": POOLING,
    "mmcv/ops/diff_iou_rotated.py": DIFF_IOU,
}


@pytest.fixture
def mmcv(checkout):
    def add(files=None):
        checkout(MMCV | (files or {}))
        install()
        return imported("mmcv.loader", "load_ext")("_ext", ["nms", "convex_iou"])

    return add


def test_the_extension_has_the_stand_ins_functions_and_a_loader(mmcv):
    extension = mmcv()
    assert all(getattr(extension, name) is getattr(stand_in, name) for name in stand_in.__all__)
    assert importlib.util.find_spec("mmcv._ext").loader is not None  # how mmengine asks whether there are operators
    assert regionops.__version__ in extension.get_compiler_version()
    assert isinstance(extension.get_compiling_cuda_version(), str)


def test_a_function_that_is_not_covered_raises_when_it_is_called(mmcv):
    function = mmcv().convex_iou
    with pytest.raises(NotImplementedError, match=r"convex_iou: regionops has no stand-in for it, and mmcv\._ext"):
        function()


def test_a_built_extension_keeps_the_functions_that_are_not_covered(mmcv):
    extension = mmcv({"mmcv/_ext.py": "nms, convex_iou = None, lambda: 'built'"})
    assert extension.convex_iou() == "built" and extension.nms is stand_in.nms
    assert importlib.import_module("mmcv._ext") is extension


def test_a_built_extension_that_does_not_load_is_named_in_the_error(mmcv):
    with pytest.raises(NotImplementedError, match=r"convex_iou: .* undefined symbol"):
        mmcv({"mmcv/_ext.py": "raise ImportError('undefined symbol')"}).convex_iou()


@pytest.mark.parametrize("is_known", [True, False], ids=["mmcv's", "a fork's"])
def test_attention_on_the_cpu_reaches_the_kernels_unless_it_is_changed(mmcv, is_known, monkeypatch):
    if is_known:
        make_known(monkeypatch, "level_axis")
    mmcv()
    arguments = value, shapes, _, locations, weights = arguments_on()
    with kernels_used() as used:
        output = imported("mmcv.ops.multi_scale_deform_attn", "layer")(*arguments)
    assert_close(output, by_grid_sample(value, shapes, locations, weights), rtol=1e-4, atol=1e-4)
    assert bool(used) == is_known


def test_carafe_is_not_kept_from_the_cpu(mmcv):
    mmcv()
    output = imported("mmcv.ops.carafe", "upsample")(torch.full((1, 1, 1, 1), 3.0), torch.ones(1, 1, 2, 2))
    assert output.tolist() == [[[[3, 3], [3, 3]]]]


def test_precise_pooling_keeps_the_gradient_of_channels_last_features(mmcv):
    mmcv()
    features = torch.ones(1, 3, 6, 6).to(memory_format=torch.channels_last).requires_grad_()
    imported("mmcv.ops.prroi_pool", "Layer")()(features, torch.tensor([[0.0, 1, 1, 4, 4]])).sum().backward()
    assert features.grad.sum().item() == pytest.approx(12)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning", "ignore::torch.jit.TracerWarning")
def test_a_functions_own_symbolic_is_exported(mmcv):
    onnx = pytest.importorskip("onnx")
    mmcv()
    layer, file = imported("mmcv.ops.prroi_pool", "Layer")(), io.BytesIO()
    torch.onnx.export(layer, (torch.ones(1, 3, 6, 6), torch.ones(1, 5) * torch.arange(5)), file, dynamo=False)
    assert [node.op_type for node in onnx.load_from_string(file.getvalue()).graph.node] == ["Pool"]


def test_an_extension_that_a_fork_has_written_in_python_is_kept(mmcv):
    extension = mmcv({"mmcv/_ext.py": "def roi_align_forward(): return 'its own'\nnms = convex_iou = None"})
    assert extension.roi_align_forward() == "its own" and extension.nms is None


def test_a_late_install_names_the_extension_and_its_callers(checkout):
    checkout(MMCV | {"mmcv/_ext.py": "carafe_forward = None"})
    imported("mmcv.ops.carafe", "upsample")
    with pytest.warns(UserWarning, match=r"not replaced: mmcv\._ext, mmcv\.ops\.carafe$"):
        install()


def test_the_known_differentiable_iou_is_exact_far_from_the_origin(mmcv, monkeypatch):
    name, digest = "mmcv.ops.diff_iou_rotated", sources.digest(ast.parse(textwrap.dedent(DIFF_IOU)))
    monkeypatch.setattr(table, "MODULES", [table.module_for(name)._replace(originals=(digest,))])
    mmcv()
    near = torch.tensor([[[0, 0, 4, 2, 0.3]]]), torch.tensor([[[1, 0, 4, 2, 0.5]]])
    far = [each + torch.tensor([1e4, 1e4, 0, 0, 0]) for each in near]
    assert imported(name, "diff_iou_rotated_2d")(*far).item() == pytest.approx(0.454, abs=5e-4)
    assert imported(name, "box_in_box")(*far) == "in space"

    random = torch.Generator().manual_seed(0)
    boxes = torch.rand(1, 200, 7, generator=random) * torch.tensor([1e4, 1e4, 0, 9, 9, 0, 6]) + 1
    raised = boxes + torch.tensor([0, 0, 0.25, 0, 0, 0, 0])
    for other, expected in (boxes, 1.0), (raised, 0.6):
        assert_close(imported(name, "diff_iou_rotated_3d")(boxes, other), torch.full((1, 200), expected))


def test_a_changed_differentiable_iou_is_left_alone(mmcv):
    mmcv()
    assert imported("mmcv.ops.diff_iou_rotated", "diff_iou_rotated_2d")(None, None) == "its own"
