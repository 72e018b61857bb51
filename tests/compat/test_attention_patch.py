"""What the patches for transformers and ultralytics share, on small packages of those names."""

import importlib
import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from regionops.cli import info, packages, patches
from regionops.compat import transformers, ultralytics
from regionops.compat._attention import replacements
from tests.compat.attention_sources import BY_GRID_SAMPLE, arguments_on, make_known, with_gradients
from tests.compat.checkouts import imported, write
from tests.support.engines import kernels_used

UTILS = "ultralytics.nn.modules.utils"
ULTRALYTICS = {"ultralytics/__init__.py": "", "ultralytics/nn/modules/utils.py": BY_GRID_SAMPLE}
TRANSFORMERS = {
    "transformers/__init__.py": "",
    "transformers/models/known/modeling_known.py": f"{BY_GRID_SAMPLE}\nclass MultiscaleDeformableAttention: pass",
    "transformers/models/new/modeling_new.py": "class NewMultiscaleDeformableAttention: pass",
    "transformers/models/text/modeling_text.py": "class TextAttention: pass",
}

pytestmark = pytest.mark.filterwarnings("error:regionops", "ignore:.*torch.jit.*is deprecated")


@pytest.fixture(autouse=True)
def libraries(tmp_path, monkeypatch):
    """The real ones are put aside."""

    def loaded():
        return [name for name in sys.modules if name.partition(".")[0] in ("transformers", "ultralytics")]

    real = {name: sys.modules.pop(name) for name in loaded()}
    write(tmp_path, ULTRALYTICS | TRANSFORMERS)
    monkeypatch.syspath_prepend(tmp_path)
    make_known(monkeypatch, "merged_axes")
    yield
    transformers.unpatch()
    ultralytics.unpatch()
    patches._survey.cache_clear()
    for name in loaded():
        del sys.modules[name]
    sys.modules.update(real)


def tensors(device="cpu"):
    value, shapes, _, locations, weights = arguments_on(device)
    return value, shapes, locations.flatten(3, 4), weights.flatten(3, 4)


def is_ours(function):
    with kernels_used() as used:
        function(*tensors())
    return bool(used)


def test_a_name_that_was_imported_before(device):
    function, arguments = imported(UTILS, "by_grid_sample"), tensors(device)
    expected, finders = with_gradients(function(*arguments), arguments), list(sys.meta_path)
    ultralytics.patch()
    ultralytics.patch()
    assert is_ours(function)
    assert_close(with_gradients(function(*arguments), arguments), expected, rtol=1e-4, atol=1e-4)
    ultralytics.unpatch()
    assert not is_ours(function) and sys.meta_path == finders


def test_a_module_that_loads_later_or_again():
    ultralytics.patch()
    assert "ultralytics" not in sys.modules
    assert is_ours(imported(UTILS, "by_grid_sample"))
    assert is_ours(importlib.reload(sys.modules[UTILS]).by_grid_sample)


def test_unknown_code_is_named_and_the_rest_is_patched():
    transformers.patch()
    importlib.import_module("transformers.models.text.modeling_text")
    with pytest.warns(UserWarning, match=r"leaves transformers\.models\.new\.modeling_new as it is: its attention"):
        importlib.import_module("transformers.models.new.modeling_new")
    assert is_ours(imported("transformers.models.known.modeling_known", "by_grid_sample"))


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (BY_GRID_SAMPLE.replace("=False", "=True"), "its attention is not written as"),
        (f"{BY_GRID_SAMPLE}by_grid_sample = torch.no_grad()(by_grid_sample)", "by_grid_sample has been wrapped"),
    ],
    ids=["changed", "wrapped"],
)
def test_another_function_is_left_alone(tmp_path, source, reason):
    write(tmp_path, {"ultralytics/nn/modules/utils.py": source})
    function = imported(UTILS, "by_grid_sample")
    with pytest.warns(UserWarning, match=reason):
        ultralytics.patch()
    assert not is_ours(function)


def test_a_library_that_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "ultralytics", None)
    with pytest.raises(ImportError, match="patch: there is no ultralytics to patch"):
        ultralytics.patch()


def test_the_kernel_is_ready_before_ultralytics_times_it(kernels_run):
    replacements.warm_up.cache_clear()
    ultralytics.patch()
    importlib.import_module(UTILS)
    assert kernels_run == ["ms_deform_attn"]


def test_a_warm_up_that_fails_does_not_fail_the_import(monkeypatch):
    replacements.warm_up.cache_clear()
    monkeypatch.setenv("REGIONOPS_BACKEND", "kernels")
    ultralytics.patch()
    with pytest.warns(UserWarning, match="as it is: .*REGIONOPS_BACKEND"):
        assert not is_ours(imported(UTILS, "by_grid_sample"))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("kind", ["script", "trace", "export", "strict export"])
def test_what_is_saved_needs_no_regionops(kind):
    ultralytics.patch()
    function, (value, shapes, *samples) = imported(UTILS, "by_grid_sample"), tensors()

    class Layer(torch.nn.Module):
        def forward(self, value, locations, weights):
            return function(value, [(4, 5), (2, 3)], locations, weights)

    if kind == "script":
        code = torch.jit.script(function).code
    elif kind == "trace":
        code = torch.jit.trace(function, (value, shapes, *samples)).code
    else:
        code = torch.export.export(Layer(), (value, *samples), strict=kind != "export").graph_module.code
    assert "grid_sample" in code and "regionops" not in code


def test_a_device_without_kernels_keeps_grid_sample():
    ultralytics.patch()
    value, shapes, locations, weights = tensors()
    with kernels_used() as used:
        imported(UTILS, "by_grid_sample")(value.to("meta"), shapes, locations.to("meta"), weights.to("meta"))
    assert not used


def test_info_reads_the_source_and_imports_nothing(tmp_path, monkeypatch, capsys):
    write(tmp_path, {"ultralytics/nn/modules/utils.py": "def other(): pass"})
    monkeypatch.setattr(packages, "is_installed", lambda name: name != "torchvision")
    monkeypatch.setattr(packages, "version", lambda name: "9")
    info._print_patches({})
    unknown = "would be left as it is: its attention is not written as in the releases that regionops knows"
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[-3:]] == [
        "transformers 9 would be patched",
        f"transformers transformers.models.new.modeling_new {unknown}",
        f"ultralytics 9 {unknown}",
    ]
    assert "transformers" not in sys.modules


def test_run_announces_a_module_when_it_is_patched(tmp_path):
    script = """
        import sys, transformers.models.text.modeling_text
        print("torch" in sys.modules)
        import pytest, tests.compat.attention_sources as sources
        sources.make_known(pytest.MonkeyPatch(), "level_axis")
        import transformers.models.known.modeling_known
    """
    write(tmp_path, {"train.py": script})
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, "-m", "regionops", "run", str(tmp_path / "train.py")]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    replaced = "the deformable attention of transformers.models.known.modeling_known"
    assert (done.returncode, done.stdout) == (0, "False\n"), done.stderr
    assert done.stderr.count("regionops run") == 1
    assert f"regionops run: replaced {replaced} with regionops.compat.transformers\n" in done.stderr
