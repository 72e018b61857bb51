"""`regionops.compat.install()` and `regionops run`, on checkouts that hold unbuilt originals."""

import importlib
import os
import pickle
import subprocess
import sys
import textwrap
from multiprocessing import get_all_start_methods

import pytest
import torch

from regionops.compat import _install, dcn_v2, install, openseg, prroi_pool

UNBUILT = "raise ImportError('the extension was never built')"
CHECKOUT = {
    "dcn_v2.py": UNBUILT,
    "centre/__init__.py": "",
    "centre/DCNv2/__init__.py": "",
    "centre/DCNv2/dcn_v2.py": UNBUILT,
    "centre/pose.py": "from .DCNv2.dcn_v2 import DCN",
    "uncloned/pose.py": "from .DCNv2.dcn_v2 import DCN",
    "ltr/__init__.py": "OWN = True",
    "ltr/external/PreciseRoIPooling/.keep": "",
    "ltr/models/head.py": "from ltr.external.PreciseRoIPooling.pytorch.prroi_pool import PrRoIPool2D",
    "vendor/prroi_pool/__init__.py": "from .prroi_pool import *",
    "vendor/prroi_pool/prroi_pool.py": UNBUILT,
    "lib/__init__.py": "OWN = True",
    "lib/extensions/switchable.py": "OWN = True",
    "lib/extensions/dcn/__init__.py": UNBUILT,
    "lib/backbone.py": "from lib.extensions.dcn import DeformConv",
    "roi_pooling_layer/__init__.py": "OWN = True",
    "roi_pooling_layer/roi_pooling_op.py": UNBUILT,
    "unrelated/dcn_v2.py": "OWN = True",
    "unrelated/prroi_pool.py": "OWN = True",
    "unrelated/DCNv2.py": "OWN = True",
}
ROOTS = {path.split("/")[0].removesuffix(".py") for path in CHECKOUT}
ROOTS |= {"prroi_pool", "DCNv2", "DCNv2_latest", "PreciseRoIPooling"}


def write(folder, files):
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(source))


@pytest.fixture(autouse=True)
def restored_imports(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield
    for name in [name for name in sys.modules if name.split(".")[0] in ROOTS]:
        del sys.modules[name]


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    write(tmp_path, CHECKOUT)
    monkeypatch.syspath_prepend(tmp_path)


def imported(module, name):
    names = {}
    exec(f"from {module} import {name}", names)
    return names[name]


@pytest.fixture(params=["alone", "in a checkout"])
def installed(request):
    if request.param != "alone":
        request.getfixturevalue("checkout")
    install()


@pytest.mark.parametrize(
    ("module", "name", "stand_in"),
    [
        ("dcn_v2", "DCN", dcn_v2),
        ("DCNv2.dcn_v2", "dcn_v2_conv", dcn_v2),
        ("DCNv2_latest.dcn_v2", "DCN", dcn_v2),
        ("prroi_pool", "PrRoIPool2D", prroi_pool),
        ("prroi_pool.functional", "prroi_pool2d", prroi_pool),
        ("ltr.external.PreciseRoIPooling.pytorch.prroi_pool", "PrRoIPool2D", prroi_pool),
        ("ltr.external.PreciseRoIPooling.pytorch.prroi_pool.functional", "prroi_pool2d", prroi_pool),
        ("lib.extensions.dcn", "ModulatedDeformConvPack", openseg),
        ("lib.extensions.dcn.functions", "deform_conv_function", openseg),
        ("lib.extensions.dcn.functions.deform_conv", "deform_conv_function", openseg),
        ("lib.extensions.dcn.functions.modulated_dcn_func", "DeformRoIPoolingFunction", openseg),
        ("lib.extensions.dcn.modules.deform_conv", "DeformConv", openseg),
        ("lib.extensions.dcn.modules.modulated_dcn", "ModulatedDeformConv", openseg),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_originals_imports(installed, module, name, stand_in):
    assert imported(module, name) is getattr(stand_in, name)


def test_the_tensorflow_originals_imports(installed):
    import roi_pooling_layer.roi_pooling_op as operation
    import roi_pooling_layer.roi_pooling_op_grad  # noqa: F401

    from regionops.compat.roi_pooling_layer import roi_pooling_op

    assert operation.roi_pool is roi_pooling_op.roi_pool
    assert imported("roi_pooling_layer", "roi_pooling_op") is operation
    for module in "prroi_pool", "prroi_pool.precise_roi_pooling_ops", "PreciseRoIPooling.tensorflow.prroi_pool":
        assert imported(module, "PreciseRoIPooling") is prroi_pool.PreciseRoIPooling


def test_a_checkouts_own_modules_get_the_stand_ins_and_are_otherwise_left_alone(checkout):
    with pytest.raises(ImportError, match="never built"):
        imported("centre.pose", "DCN")
    install()
    assert imported("centre.pose", "DCN") is imported("uncloned.pose", "DCN") is dcn_v2.DCN
    assert imported("ltr.models.head", "PrRoIPool2D") is imported("vendor.prroi_pool", "PrRoIPool2D")
    assert imported("vendor.prroi_pool", "PrRoIPool2D") is prroi_pool.PrRoIPool2D
    assert imported("lib.backbone", "DeformConv") is openseg.DeformConv
    unrelated = [f"unrelated.{name}" for name in ("dcn_v2", "prroi_pool", "DCNv2")]
    for module in "ltr", "lib", "lib.extensions.switchable", "roi_pooling_layer", *unrelated:
        assert imported(module, "OWN")


def test_a_parent_that_only_a_later_finder_has_is_the_real_one(tmp_path):
    class Editable:
        def find_spec(self, name, path=None, target=None):
            return importlib.machinery.PathFinder.find_spec(name, [str(tmp_path)]) if name == "ltr" else None

    write(tmp_path, CHECKOUT)
    install()
    sys.meta_path.append(Editable())
    assert imported("ltr", "OWN")


@pytest.mark.parametrize(("module", "name"), [("lib.extensions.switchable", "OWN"), ("ltr.models.head", "PrRoIPool2D")])
def test_a_script_may_put_its_checkout_on_the_path_after_an_import_has_failed(request, module, name):
    install()
    with pytest.raises(ModuleNotFoundError):
        imported(module, name)
    request.getfixturevalue("checkout")
    assert imported(module, name) and imported(module.partition(".")[0], "OWN")


def test_what_the_stand_ins_lack_fails_as_usual():
    install()
    with pytest.raises(ImportError, match="cannot import name 'DCN_sep' from 'dcn_v2'"):
        imported("dcn_v2", "DCN_sep")
    with pytest.raises(ModuleNotFoundError, match=r"lib\.extensions\.dcn\._ext"):
        importlib.import_module("lib.extensions.dcn._ext")


def test_a_second_call_changes_nothing():
    install()
    finders, module = list(sys.meta_path), importlib.import_module("dcn_v2")
    install()
    assert sys.meta_path == finders and importlib.import_module("dcn_v2") is module


def test_a_call_that_comes_too_late_warns(monkeypatch):
    monkeypatch.setitem(sys.modules, "centre.DCNv2.dcn_v2", _install)
    with pytest.warns(UserWarning, match=r"already imported, and so not replaced: centre\.DCNv2\.dcn_v2$"):
        install()


def test_a_whole_model_that_was_pickled_with_the_original_loads():
    layer, maps = dcn_v2.DCN(2, 3, 3, 1, 1), torch.randn(1, 2, 4, 4)
    pickled = pickle.dumps(layer, 2).replace(b"regionops.compat.dcn_v2", b"DCNv2.dcn_v2")
    with pytest.raises(ModuleNotFoundError):
        pickle.loads(pickled)
    install()
    assert torch.equal(pickle.loads(pickled)(maps), layer(maps))


def test_nothing_happens_before_the_call_and_no_framework_loads_before_a_use(fresh_process):
    script = """
        import importlib.util, inspect, sys
        import regionops.compat
        print(importlib.util.find_spec("dcn_v2"))
        regionops.compat.install()
        import dcn_v2, prroi_pool.functional, lib.extensions.dcn.modules, roi_pooling_layer.roi_pooling_op
        inspect.getmodule(inspect.currentframe(), "a file that makes it search all modules")
        print({"torch", "tensorflow", "keras", "numba"} & set(sys.modules))
    """
    assert fresh_process(script).split() == ["None", "set()"]


@pytest.fixture
def python(tmp_path):
    """Runs Python in a folder with these files, and returns its exit status, output and errors."""

    def run(files, *arguments, path=()):
        write(tmp_path, files)
        folders = [*(str(tmp_path / each) for each in path), *os.getenv("PYTHONPATH", "").split(os.pathsep)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, filter(None, folders)))}
        options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True, "timeout": 600}
        done = subprocess.run([sys.executable, *arguments], input="typed", **options)
        return done.returncode, done.stdout, done.stderr

    return run


RUN = "-m", "regionops", "run"
REPORT = """
    import sys
    print(sys.argv, sys.path, __name__, __file__, sys.modules["__main__"].__dict__ is globals(), input())
    print({"numpy", "torch", "torchvision"} & set(sys.modules))
"""


@pytest.mark.parametrize(
    ("command", "ending", "status"),
    [
        (["tools/train.py", "--", "--help", "-m", "--version", "two words"], "", 0),
        (["-m", "tools.train", "-h"], "sys.exit(3)", 3),
        (["--", "tools/train.py"], "1 / 0", 1),
    ],
)
def test_a_script_runs_as_it_does_without_us(python, command, ending, status):
    files = {"tools/train.py": f"{REPORT}    {ending}"}
    plain = python(files, *command)
    assert python(files, *RUN, *command) == plain and plain[0] == status and "typed\nset()" in plain[1]


@pytest.mark.parametrize(("command", "message"), [([], "name a script"), (["lost.py"], "there is no file lost.py")])
def test_a_missing_script(python, command, message):
    status, output, errors = python({}, *RUN, *command)
    assert (status, output, errors.count("\n")) == (1, "", 1) and errors.startswith(f"regionops run: {message}")


def test_workers_and_other_children_get_the_stand_ins_too(python):
    script = """
        import multiprocessing, subprocess, sys
        import dcn_v2

        def origin():
            print(dcn_v2.__spec__.origin, flush=True)

        if __name__ == "__main__":
            from regionops.compat import install

            install()
            for method in multiprocessing.get_all_start_methods():
                worker = multiprocessing.get_context(method).Process(target=origin)
                worker.start()
                worker.join()
            subprocess.run([sys.executable, "-c", "import train; train.origin()"])
    """
    status, output, errors = python({"train.py": script, "dcn_v2.py": UNBUILT}, *RUN, "train.py")
    assert status == 0 and output.split() == ["regionops.compat.dcn_v2"] * (len(get_all_start_methods()) + 1)
    assert errors == "regionops run: replaced dcn_v2 with regionops.compat.dcn_v2\n" * 2  # workers keep quiet


def test_a_sitecustomize_of_the_users_still_runs(python):
    files = {"site/sitecustomize.py": "OWN = True", "train.py": "import sitecustomize; print(sitecustomize.OWN)"}
    assert python(files, *RUN, "train.py", path=["site"]) == (0, "True\n", "")


SUPPRESS = """
    import torch
    from torchvision.ops import nms

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        kept = nms(torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5], [9, 9, 12, 12]]), torch.tensor([1.0, 3, 2]), 0.5)
    print(kept.tolist(), any(event.name.startswith("torchvision::") for event in profile.events()))
"""


@pytest.mark.parametrize("first", ["torchvision.ops", "regionops.compat.torchvision"])
def test_torchvision_is_patched_as_it_is_imported(python, first):
    # Without the patch, the profile does show torchvision's kernel.
    again = f"{SUPPRESS}\n    from regionops.compat.torchvision import unpatch\n    unpatch()\n{SUPPRESS}"
    status, output, errors = python({"detect.py": f"    import {first}\n{again}"}, *RUN, "detect.py")
    assert (status, output.splitlines()) == (0, ["[1, 2] False", "[1, 2] True"]), errors
    said = [line for line in errors.splitlines() if line.startswith("regionops run")]
    assert said == ["regionops run: replaced torchvision's region operators with regionops.compat.torchvision"]


def test_a_script_carries_on_with_a_torchvision_that_cannot_be_patched(python):
    files = {"torchvision.py": "__version__ = '99'", "detect.py": "import torchvision; print(torchvision.__version__)"}
    status, output, errors = python(files, *RUN, "detect.py")
    assert (status, output) == (0, "99\n") and errors.startswith("regionops run: torchvision is left as it is: ")
