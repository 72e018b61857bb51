"""`regionops.compat.install()` and `regionops run`: which import gets what."""

import importlib
import importlib.util
import os
import pickle
import subprocess
import sys
from multiprocessing import get_all_start_methods

import pytest
import torch

from regionops.compat import dcn_v2, install, openseg, prroi_pool
from regionops.compat._install import table
from regionops.compat.dcn_v2 import _ext
from tests.compat.checkouts import DCN_FORK, digest, imported, write
from tests.support.marks import only

pytestmark = pytest.mark.usefixtures("checkout")

PROJECTS = {
    "centre/__init__.py": "",
    "centre/DCNv2/.keep": "",
    "centre/pose.py": "from .DCNv2.dcn_v2 import DCN",
    "uncloned/pose.py": "from .DCNv2 import dcn_v2\nDCN = dcn_v2.DCN",
    "ltr/__init__.py": "OWN = True",
    "ltr/external/PreciseRoIPooling/.keep": "",
    "ltr/models/head.py": "from ltr.external.PreciseRoIPooling.pytorch.prroi_pool import PrRoIPool2D",
    "prroi_pool/src/.keep": "",
    "lib/__init__.py": "OWN = True",
    "lib/extensions/switchable.py": "OWN = True",
    "lib/backbone.py": "from lib.extensions.dcn import DeformConv",
    "roi_pooling_layer/__init__.py": "OWN = True",
    "unrelated/dcn_v2.py": "OWN = True",
    "unrelated/prroi_pool.py": "OWN = True",
    "unrelated/DCNv2.py": "OWN = True",
}
USES_EXT = "import _ext\nforward = _ext.dcn_v2_forward"


@pytest.fixture(params=["alone", "in a checkout"])
def installed(request, checkout):
    if request.param != "alone":
        checkout(PROJECTS)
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
        ("ltr.external.PreciseRoIPooling.pytorch.prroi_pool.functional", "PrRoIPool2DFunction", prroi_pool),
        ("lib.extensions.dcn", "ModulatedDeformConvPack", openseg),
        ("lib.extensions.dcn.functions", "DeformConvFunction", openseg),
        ("lib.extensions.dcn.functions.deform_conv", "deform_conv_function", openseg),
        ("lib.extensions.dcn.functions.modulated_dcn_func", "DeformRoIPoolingFunction", openseg),
        ("lib.extensions.dcn.modules.deform_conv", "DeformConv", openseg),
        ("lib.extensions.dcn.modules.modulated_dcn", "ModulatedDeformConv", openseg),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_originals_imports(installed, module, name, stand_in):
    assert imported(module, name) is getattr(stand_in, name)


@pytest.mark.tensorflow
@pytest.mark.keras
def test_the_tensorflow_originals_imports(installed):
    import roi_pooling_layer.roi_pooling_op as operation
    import roi_pooling_layer.roi_pooling_op_grad  # noqa: F401

    from regionops.compat.roi_pooling_layer import roi_pooling_op

    assert operation.roi_pool is roi_pooling_op.roi_pool
    assert imported("roi_pooling_layer", "roi_pooling_op") is operation
    for module in "prroi_pool", "prroi_pool.precise_roi_pooling_ops", "PreciseRoIPooling.tensorflow.prroi_pool":
        assert imported(module, "PreciseRoIPooling") is prroi_pool.PreciseRoIPooling


def test_a_checkouts_own_modules_get_the_stand_ins_and_are_otherwise_left_alone(checkout):
    checkout(PROJECTS)
    with pytest.raises(ModuleNotFoundError):
        imported("centre.pose", "DCN")
    install()
    assert imported("centre.pose", "DCN") is imported("uncloned.pose", "DCN") is dcn_v2.DCN
    assert imported("ltr.models.head", "PrRoIPool2D") is prroi_pool.PrRoIPool2D
    assert imported("lib.backbone", "DeformConv") is openseg.DeformConv
    unrelated = [f"unrelated.{name}" for name in ("dcn_v2", "prroi_pool", "DCNv2")]
    for module in "ltr", "lib", "lib.extensions.switchable", "roi_pooling_layer", *unrelated:
        assert imported(module, "OWN")


def test_a_parent_that_only_a_later_finder_has_is_the_real_one(tmp_path):
    class Editable:
        def find_spec(self, name, path=None, target=None):
            return importlib.machinery.PathFinder.find_spec(name, [str(tmp_path)]) if name == "ltr" else None

    write(tmp_path, PROJECTS)
    install()
    sys.meta_path.append(Editable())
    assert imported("ltr.external.PreciseRoIPooling.pytorch.prroi_pool", "PrRoIPool2D") and imported("ltr", "OWN")


@pytest.mark.parametrize(("module", "name"), [("lib.extensions.switchable", "OWN"), ("ltr.models.head", "PrRoIPool2D")])
def test_a_script_may_put_its_checkout_on_the_path_after_an_import_has_failed(checkout, module, name):
    install()
    with pytest.raises(ModuleNotFoundError):
        imported(module, name)
    checkout(PROJECTS)
    assert imported(module, name) and imported(module.partition(".")[0], "OWN")


@pytest.mark.parametrize("name", ["lib", "lib.extensions", "ltr", "DCNv2", "json.DCNv2", "roi_pooling_layer", "_ext"])
def test_a_name_that_is_no_stand_ins_is_still_missing(name):
    install()
    with pytest.raises(ModuleNotFoundError):
        exec(f"import {name}", {})
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(name)
    assert name.startswith("lib.") or importlib.util.find_spec(name) is None


@pytest.mark.parametrize(
    ("module", "loaded", "names"),
    [
        ("prroi_pool", "", {"PrRoIPool2D", "functional", "prroi_pool"}),
        pytest.param("prroi_pool", "keras", {"PreciseRoIPooling", "precise_roi_pooling_ops"}, marks=pytest.mark.keras),
        ("prroi_pool.functional", "", {"prroi_pool2d"}),
        ("PreciseRoIPooling.pytorch.prroi_pool", "", {"PrRoIPool2D", "functional", "prroi_pool"}),
    ],
)
def test_a_star_import_gives_the_originals_names(monkeypatch, module, loaded, names):
    if loaded:
        importlib.import_module(loaded)
        names = names | {"PrRoIPool2D", "functional", "prroi_pool"}  # this process has PyTorch too
    else:
        for framework in "tensorflow", "keras":
            monkeypatch.delitem(sys.modules, framework, raising=False)
    install()
    found = {}
    exec(f"from {module} import *", found)
    assert set(found) - {"__builtins__"} == names
    assert "functional" not in names or found["functional"].prroi_pool2d is prroi_pool.prroi_pool2d


def test_only_an_unchanged_original_is_replaced_whole(checkout, monkeypatch):
    known = [module._replace(originals=(digest(DCN_FORK),)) for module in table.MODULES]
    monkeypatch.setattr(table, "MODULES", known)
    reworded = f'    "A docstring."  # and a comment\n{DCN_FORK.replace("*geometry, 1", "*geometry,  1")}'
    checkout({"dcn_v2.py": reworded, "DCNv2/dcn_v2.py": DCN_FORK.replace("2 *", "3 *")})
    install()
    assert imported("dcn_v2", "DCN") is dcn_v2.DCN
    assert imported("dcn_v2", "Convolve").__module__ == "dcn_v2"  # which the stand-in lacks
    assert imported("DCNv2.dcn_v2", "DCN").__module__ == "DCNv2.dcn_v2"


def test_digests_are_the_same_under_every_python():
    assert (
        digest("class A(B):\n    def f(self, x=1, *y): return g(x[0], z=None) if not x else ()") == "86c76f13c9b521cc"
    )


@pytest.mark.parametrize("name", ["dcn_v2", "prroi_pool", "lib.extensions.dcn", "roi_pooling_layer.roi_pooling_op"])
def test_a_module_that_fails_is_not_passed_over(checkout, name):
    checkout({f"{name.replace('.', '/')}.py": "import a_forks_own_extension"})
    install()
    with pytest.raises(ModuleNotFoundError, match="a_forks_own_extension"):
        importlib.import_module(name)


def test_edits_reach_neither_the_file_nor_its_bytecode(checkout, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    source = f"{USES_EXT}\ndef check(maps):\n    assert maps.is_cuda\n    return maps"
    checkout({"dcn_v2.py": source})
    install()
    assert imported("dcn_v2", "check")(torch.ones(())) == 1
    assert (tmp_path / "dcn_v2.py").read_text() == source and not os.path.exists(sys.modules["dcn_v2"].__cached__)


def test_ext_is_supplied_to_dcnv2_alone(checkout):
    checkout({"first.py": USES_EXT, "other.py": "import _ext", "dcn_v2.py": "import _ext"})  # Deep & Cross, say
    install()
    assert imported("first", "forward") is _ext.dcn_v2_forward
    with pytest.raises(ModuleNotFoundError, match="_ext"):
        importlib.import_module("other")
    with pytest.raises(ModuleNotFoundError, match="_ext"):
        importlib.import_module("dcn_v2")
    missing = imported("first", "_ext").dcn_v3_forward
    with pytest.raises(NotImplementedError, match=r"dcn_v3_forward: .* _ext is not built$"):
        missing()


@pytest.mark.parametrize("order", [("dcn_v2", "other"), ("other", "dcn_v2")])
def test_a_built_ext_keeps_its_other_functions_and_importers(checkout, order):
    checkout({"_ext.py": "dcn_v2_forward = added = 'own'", "dcn_v2.py": USES_EXT, "other.py": "import _ext"})
    install()
    found = {name: imported(name, "_ext") for name in order}
    assert (found["dcn_v2"].dcn_v2_forward, found["dcn_v2"].added) == (_ext.dcn_v2_forward, "own")
    assert found["other"].dcn_v2_forward == "own" and sys.modules["_ext"] is found["other"]
    assert not hasattr(found["dcn_v2"], "dcn_v3_forward")


def test_a_projects_copy_that_only_its_build_would_put_on_the_path(checkout, tmp_path):
    def copy(folder):
        return {f"{folder}/setup.py": "", f"{folder}/dcn_v2.py": f"{USES_EXT}\nDCN = {folder!r}"}

    checkout({".git/HEAD": "", "src/net.py": "from dcn_v2 import DCN", **copy("external/DCNv2")})
    checkout({"another/.git/HEAD": "", **copy("another/DCNv2")})
    install()
    assert imported("src.net", "DCN") == "external/DCNv2"

    del sys.modules["src.net"], sys.modules["dcn_v2"]
    checkout(copy("DCNv2_new"))
    with pytest.raises(ImportError, match=r"different copies in .*DCNv2_new and .*external"), pytest.warns(UserWarning):
        imported("src.net", "DCN")


def test_what_the_stand_ins_lack_fails_as_usual():
    install()
    with pytest.raises(ImportError, match="cannot import name 'DCN_sep' from 'dcn_v2'"):
        imported("dcn_v2", "DCN_sep")
    with pytest.raises(ModuleNotFoundError, match=r"dcn_v2\.test"):
        importlib.import_module("dcn_v2.test")


def test_a_second_call_changes_nothing():
    install()
    finders, module = list(sys.meta_path), importlib.import_module("dcn_v2")
    install()
    assert sys.meta_path == finders and importlib.import_module("dcn_v2") is module


def test_a_call_that_comes_too_late_warns(monkeypatch):
    monkeypatch.setitem(sys.modules, "centre.DCNv2.dcn_v2", table)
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
    status, output, errors = python({"train.py": script}, *RUN, "train.py")
    assert status == 0 and output.split() == ["regionops.compat.dcn_v2"] * (len(get_all_start_methods()) + 1)
    assert errors == "regionops run: replaced dcn_v2 with regionops.compat.dcn_v2\n" * 2  # workers keep quiet


def test_a_fork_runs_unedited_and_nothing_is_loaded_before_it(python):
    script = """
        import sys, lib.dcn_settings
        print("numpy" in sys.modules)
        import dcn_v2
        print(dcn_v2.DCN_sep.__name__, dcn_v2.compiled.dcn_v2_forward.__module__)
    """
    said = "regionops run: replaced _ext with regionops.compat.dcn_v2\n"
    done = python({"train.py": script, "dcn_v2.py": DCN_FORK, "lib/dcn_settings.py": ""}, *RUN, "train.py")
    assert done == (0, "False\nDCN_sep regionops.compat.dcn_v2._ext\n", said)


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
@only(first=["torchvision.ops"])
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
