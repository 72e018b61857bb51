"""What an old release of a framework gets: an error below the floor, and above it the name of the release it lacks."""

import io

import numpy as np
import pytest
import torch
from torchvision import ops

import regionops
import regionops.torch
from regionops.frameworks import settings
from regionops.frameworks.releases import lacking
from tests.compat.detectors import patched
from tests.support.marks import needing
from tests.support.versions import before

MAPS, ROIS = np.arange(64, dtype=np.float32).reshape(1, 1, 8, 8), np.float32([[0, 1, 1, 6, 6]])
BOXES, SCORES = torch.tensor([[0.0, 0, 9, 9], [0, 0, 9, 8], [20, 20, 29, 29]]), torch.tensor([1.0, 3, 2])


@pytest.mark.parametrize("version", ["2.5", "2.5.0", "2.5.1+cu124", "2.5.0a0+872d972.nv24.08", "2.10.0.dev1", "3.0"])
def test_a_build_counts_as_the_release_that_it_leads_up_to(version):
    assert lacking("PyTorch", version, "2.5", "this") is None


FIRST_USES = {
    "torch": ("PyTorch", "2.5", "2.4.1+cu121", "regionops.nms(torch.ones(1, 4), torch.ones(1), 0.5)"),
    "jax": ("JAX", "0.6", "0.5.3", "regionops.nms(jax.numpy.ones((1, 4)), jax.numpy.ones(1), 0.5)"),
    "tensorflow": ("TensorFlow", "2.19", "2.9.0", "regionops.nms(tensorflow.ones((1, 4)), tensorflow.ones(1), 0.5)"),
    "keras": ("Keras", "3.5", "2.15.0", "regionops.keras"),
}


@pytest.mark.parametrize("module", ["torch", *map(needing, ("jax", "tensorflow", "keras"))])
def test_a_release_below_the_floor_is_refused_each_time(fresh_process, module):
    name, floor, version, use = FIRST_USES[module]
    script = f"""
        import regionops, {module}

        {module}.__version__ = "{version}"
        for _ in range(2):
            try:
                {use}
            except ImportError as error:
                print(error)
    """
    message = f"regionops needs {name} {floor} or later, and {version} is installed"
    assert fresh_process(script).splitlines() == [message] * 2


@pytest.mark.keras
def test_the_torch_backend_of_keras_has_a_floor_of_its_own(fresh_process):
    script = """
        import keras, pytest

        keras.__version__ = "3.8.0"
        with pytest.raises(ImportError) as raised:
            import regionops.keras
        print(raised.value)
    """
    message = "regionops on the torch backend needs Keras 3.9 or later, and 3.8.0 is installed"
    assert fresh_process(script, KERAS_BACKEND="torch") == message


@before("torch", "2.10")
def test_a_full_graph_with_nms_names_the_release_and_the_setting():
    def keep(boxes, scores):
        return regionops.nms(boxes, scores, 0.5)

    compiled = torch.compile(keep, fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match=r"needs PyTorch 2\.10 or later.*capture_scalar_outputs = True"):
        compiled(BOXES, SCORES)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert compiled(BOXES, SCORES).tolist() == [1, 2]


@before("torch", "2.6")
def test_a_compiled_vmap_names_the_release():
    rois = torch.tensor(ROIS)
    mapped, batch = torch.vmap(lambda maps: regionops.roi_pool(maps, rois, 2)), torch.tensor(MAPS)[None]
    with pytest.raises(RuntimeError, match=r"roi_pool: vmap inside torch\.compile needs PyTorch 2\.6 or later"):
        torch.compile(mapped, fullgraph=True, backend="aot_eager")(batch)
    assert torch.compile(mapped, backend="aot_eager")(batch).flatten().tolist() == [27, 30, 51, 54]


def test_nms_compiles_with_the_default_settings():
    compiled = torch.compile(lambda boxes: boxes[regionops.nms(boxes, SCORES, 0.5)], backend="aot_eager")
    assert torch.equal(compiled(BOXES), BOXES[1:])


@pytest.mark.onnx
@before("torch", "2.8")
@pytest.mark.parametrize("dynamo", [False, True])
def test_the_export_to_onnx_names_the_release(dynamo):
    arguments = torch.tensor(MAPS), torch.tensor(ROIS)
    with pytest.raises(RuntimeError, match=r"roi_align: cannot be exported .* needs PyTorch 2\.8 or later"):
        torch.onnx.export(regionops.torch.RoIAlign(2), arguments, None if dynamo else io.BytesIO(), dynamo=dynamo)


@pytest.mark.onnx
def test_the_patch_leaves_torchvisions_operators_to_the_dynamo_exporter():
    class Pool(torch.nn.Module):
        def forward(self, maps, rois):
            return ops.roi_align(maps, rois, 2) + 1

    def outcome():
        """Older exporters have no translation for them, and say so."""
        try:
            program = torch.onnx.export(Pool(), (torch.tensor(MAPS), torch.tensor(ROIS)), dynamo=True, verbose=False)
        except RuntimeError as error:
            assert "torchvision.roi_align" in str(error)
            return None
        return [node.op_type for node in program.model_proto.graph.node]

    expected = outcome()
    with patched():
        assert outcome() == expected


@pytest.mark.jax
def test_a_jax_without_callbacks_takes_the_portable_path_when_it_compiles(monkeypatch):
    import jax

    from regionops.frameworks.jax import callbacks, lowering

    def pool(backend):
        return jax.jit(lambda maps: regionops.roi_pool(maps, ROIS, (1, 2), backend=backend))(MAPS)

    monkeypatch.setattr(lowering, "CALLBACKS_UNAVAILABLE_REASON", "it needs JAX 0.6.1")
    monkeypatch.setattr(callbacks, "_call_back", None)
    monkeypatch.setattr(settings, "_reasons_given", set())
    with pytest.warns(UserWarning, match=r"portable path: it needs JAX 0\.6\.1"):
        assert pool(None).flatten().tolist() == [51, 54]
    with pytest.raises(RuntimeError, match=r"backend 'kernel' cannot run: it needs JAX 0\.6\.1"):
        pool("kernel")
