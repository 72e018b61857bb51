"""`install()` for the classic projects: `_C` and the Cython modules go only to checkouts that are theirs."""

import importlib
import importlib.machinery
import re
import sys
import warnings

import numpy as np
import pytest
import torch

from regionops.compat import centernet, cython_bbox, cython_nms, install, maskrcnn_benchmark
from regionops.compat._install import cython, table
from tests.compat.checkouts import imported

pytestmark = pytest.mark.usefixtures("checkout")

HEADERS = {f"model/csrc/{name}.h": "" for name in ("nms", "ROIAlign", "ROIPool")}
SHARED = "cimport numpy as np\nDTYPE = np.float\ncdef np.int_t margin():\n    return 1\n"
SUPPLIED = [
    ("utils.cython_bbox", "utils/bbox.pyx", "bbox_overlaps", cython_bbox),
    ("lib.utils.cython_nms", "lib/utils/nms.pyx", "nms_new", cython_nms),
    ("nms.cpu_nms", "nms/cpu_nms.pyx", "cpu_nms", cython_nms),
    ("nms.gpu_nms", "nms/gpu_nms.pyx", "gpu_nms", cython_nms),
    ("external.nms", "external/nms.pyx", "soft_nms_39", centernet),
]


def pyx(*functions):
    return SHARED + "".join(f"def {name}(rows,\n        limit\n):\n    return rows >= limit\n" for name in functions)


@pytest.fixture(autouse=True)
def forget_the_published_package():
    yield
    sys.modules.pop("cython_bbox", None)


@pytest.fixture
def original(checkout, tmp_path, monkeypatch):
    """Writes a module's sources, and has them count as an original's."""

    def add(module, files):
        checkout(files)
        (row,) = [each for each in table.CYTHON if re.fullmatch(each.name, module)]
        digests = cython.function_digests(row, (tmp_path / next(iter(files))).parent)
        monkeypatch.setattr(cython, "CYTHON_FUNCTIONS", set(digests.values()))
        install()

    return add


@pytest.mark.parametrize(("module", "file", "name", "stand_in"), SUPPLIED, ids=[row[0] for row in SUPPLIED])
def test_an_originals_source_gets_the_stand_in(original, module, file, name, stand_in):
    original(module, {file: pyx(name)})
    assert imported(module, name) is getattr(stand_in, name)
    assert sys.modules[module].__all__ == [name]


@pytest.mark.parametrize(("module", "file"), [row[:2] for row in SUPPLIED])
def test_a_package_of_that_name_without_the_source_is_left_alone(checkout, module, file):
    checkout({f"{file.rpartition('/')[0]}/__init__.py": ""})
    install()
    with warnings.catch_warnings(), pytest.raises(ModuleNotFoundError):
        warnings.simplefilter("error")
        importlib.import_module(module)


@pytest.mark.parametrize(
    ("old", "new"), [(">=", ">"), ("return 1", "return 0"), ("np.float", "np.float32"), ("    return r", "  return r")]
)
def test_a_changed_source_is_refused_with_a_warning(original, checkout, old, new):
    original("external.nms", {"external/nms.pyx": pyx("soft_nms")})
    checkout({"external/nms.pyx": pyx("soft_nms").replace(old, new)})
    with pytest.warns(UserWarning, match="nms.pyx is no original"), pytest.raises(ModuleNotFoundError):
        imported("external.nms", "soft_nms")


@pytest.mark.parametrize(
    ("old", "new"),
    [(" >= ", ">="), ("\n", "  # a remark\r\n\r\n"), ("np.float", "np.float64"), ("np.int_t", "np.intp_t")],
)
def test_comments_spaces_and_new_names_for_types_are_no_change(original, checkout, old, new):
    original("external.nms", {"external/nms.pyx": pyx("soft_nms")})
    checkout({"external/nms.pyx": pyx("soft_nms").replace(old, new)})
    assert imported("external.nms", "soft_nms") is centernet.soft_nms


def test_a_forks_changed_and_added_functions_raise_when_called(original, checkout):
    original("external.nms", {"external/nms.pyx": pyx("nms", "soft_nms")})
    checkout({"external/nms.pyx": pyx("nms", "soft_nms", "vote").replace(">=", ">", 1)})
    assert imported("external.nms", "soft_nms") is centernet.soft_nms
    for name in "nms", "vote":
        with pytest.raises(NotImplementedError, match=f"^{name}: .*knows only soft_nms"):
            imported("external.nms", name)(np.zeros((0, 5), np.float32), 0.5)


def test_a_changed_cuda_kernel_is_refused(original, checkout):
    original("nms.gpu_nms", {"nms/gpu_nms.pyx": pyx("gpu_nms"), "nms/nms_kernel.cu": "#define MARGIN 1"})
    checkout({"nms/nms_kernel.cu": "#define MARGIN 0"})
    with pytest.warns(UserWarning, match="no original"), pytest.raises(ModuleNotFoundError):
        imported("nms.gpu_nms", "gpu_nms")


def test_python_in_the_modules_place_is_kept(original):
    original("external.nms", {"external/nms.pyx": pyx("soft_nms"), "external/nms.py": "soft_nms = 'own'"})
    assert imported("external.nms", "soft_nms") == "own"


def test_a_stale_build_of_an_original_is_passed_over(original):
    stale = f"nms/cpu_nms{importlib.machinery.EXTENSION_SUFFIXES[-1]}"
    original("nms.cpu_nms", {"nms/cpu_nms.pyx": pyx("cpu_nms"), stale: "for another Python"})
    assert imported("nms.cpu_nms", "cpu_nms") is cython_nms.cpu_nms


def test_the_published_package_is_supplied_where_it_is_missing():
    install()
    assert imported("cython_bbox", "bbox_overlaps") is cython_bbox.bbox_overlaps


def test_the_published_package_is_kept_where_it_is_installed(checkout):
    checkout({"cython_bbox.py": "bbox_overlaps = 'own'"})
    install()
    assert imported("cython_bbox", "bbox_overlaps") == "own"


def test_a_changed_copy_of_the_published_package_is_refused(checkout):
    checkout({"cython_bbox.pyx": pyx("bbox_overlaps")})
    install()
    with pytest.warns(UserWarning, match="no original"), pytest.raises(ModuleNotFoundError):
        imported("cython_bbox", "bbox_overlaps")


def test_model_gets_its_extension_only_beside_the_originals_headers(checkout):
    checkout({"model/__init__.py": "", "model/layers.py": "from model import _C\nnms = _C.nms"})
    install()
    with pytest.raises(ImportError):
        imported("model.layers", "nms")
    checkout(HEADERS)
    assert imported("model.layers", "nms") is maskrcnn_benchmark.nms
    with pytest.raises(NotImplementedError, match="deform_conv_forward"):
        imported("model._C", "deform_conv_forward")()


def test_maskrcnn_benchmarks_deformable_layers_run_on_the_cpu(checkout):
    caller = """
        from maskrcnn_benchmark import _C

        def convolve(maps, weight, offset):
            if not maps.is_cuda:
                raise NotImplementedError
            output = maps.new_empty(0)
            _C.deform_conv_forward(maps, weight, offset, output, None, None, 1, 1, 1, 1, 0, 0, 1, 1, 1, 1, 1)
            return output
    """
    checkout({"maskrcnn_benchmark/__init__.py": "", "maskrcnn_benchmark/layers/dcn/functions.py": caller})
    install()
    convolve, maps = imported("maskrcnn_benchmark.layers.dcn.functions", "convolve"), torch.rand(1, 1, 3, 3)
    assert convolve(maps, torch.ones(1, 1, 1, 1), torch.zeros(1, 2, 3, 3)).equal(maps)
    assert imported("maskrcnn_benchmark._C", "nms") is maskrcnn_benchmark.nms


@pytest.mark.parametrize("name", ["model", "model._C", "maskrcnn_benchmark._C", "_C", "nms.cpu_nms", "external.nms"])
def test_no_package_is_made_up(name):
    install()
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(name)
