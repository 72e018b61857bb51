"""Which module is supplied to whom. Patterns must match a whole name, and stand-ins lie in `regionops.compat`.

A digest stands for Python that is known to be an original's. `sources.digest` computes it from the syntax tree.
"""

import re
from typing import NamedTuple


class Extension(NamedTuple):
    """A compiled module. Its stand-in's `__all__` has the functions that are supplied."""

    stand_in: str
    symbols: str
    """Names that only its callers use, by which they are recognised."""
    name: str = ""
    """What it is imported as, if it is imported at all."""
    is_common: bool = False
    """Whether unrelated modules have that name too, so that only a recognised caller may get the stand-in."""
    callers: str = ""
    """The modules that are edited as they load, if they are recognised. See `edits.py`."""
    operation: str = ""
    """For a TensorFlow library, the operation whose gradient the Python registers."""
    beside: tuple[str, ...] = ()
    """Sources that its package must hold, where neither its name nor its callers' names tell it from others."""

    def is_named(self, name: str) -> bool:
        return re.fullmatch(self.name, name) is not None


class Cython(NamedTuple):
    """A Cython module. Each function is supplied only if the checkout's source of it is among `CYTHON_FUNCTIONS`."""

    name: str
    stand_in: str
    sources: tuple[str, ...]
    """The `.pyx` in the folder where the module would be built, and any other file that decides its numbers."""
    is_published: bool = False
    """Whether it is a package of its own, which is supplied whole where there is neither it nor its source."""


class Module(NamedTuple):
    """A module of Python, which is supplied where it is missing or is one of the `originals`."""

    name: str
    stand_in: str
    originals: tuple[str, ...] = ()
    star: tuple[str, ...] = ()
    """What a star import gives, if not the stand-in's `__all__`."""
    folders: tuple[str, ...] = ()
    """Where in a project a copy may lie, which only its `setup.py` would have put on the path."""


# Projects keep their copies of the originals anywhere, so most names may follow any package. A bare `dcn_v2` or
# `prroi_pool` may not: other libraries have unrelated modules of those names.
_ANYWHERE = r"(.+\.)?"
_DCN = r"(?i).*(dcn|deform).*"
_OPENSEG = rf"{_ANYWHERE}lib\.extensions\.dcn"
_BASICSR = rf"{_ANYWHERE}basicsr(\.models)?\.ops\.dcn"
_CONVOLUTIONS = r"(modulated_)?deform_conv_(forward|backward(_input|_parameters|_filter)?)"
_MMCV_CALLERS = r"carafe|(modulated_)?deform_conv|(deform_|pr)?roi_pool|roi_align(_rotated)?|rotated_feature_align"
_PRECISE = r"(?i).*(pr_?roi|precise_?roi).*"

_DCN_V2 = "8d8e1f511e27800e", "0c38e223f380be6e", "72ee3c45326bcfbe"  # CharlesShang's, and lbin's two
_DCN_V2_FUNC = "870142b6adaf66fb", "83d15bf017022973"  # CharlesShang's for PyTorch 0.4, and CenterNet's
_MMCV_DIFF_IOU = ("b78ebe6f41a38f08",)
_OPENSEG_FUNCTIONS = "e270a2504713fb24", "dda1ab30cd77bcd4"
_PRROI_FUNCTIONAL = "5b655d5ce0c3e15f", "10e3fd6ed70a6045", "0e7c5a896cd7d9c2", "bc37762afc16d662", "c84bfa367d844278"

EXTENSIONS = (
    Extension(
        "dcn_v2._ext", r"dcn_v2_(psroi_pooling_)?(forward|backward)", rf"{_ANYWHERE}_ext", is_common=True, callers=_DCN
    ),
    Extension(
        "dcn_v2._ffi",
        r"(dcn_v2|dcn_v2_psroi_pooling|modulated_deform_conv|deform_psroi_pooling)_cuda_(forward|backward)",
        rf"{_ANYWHERE}_ext\.(dcn_v2(_double)?|modulated_dcn)",
        is_common=True,
        callers=_DCN,
    ),
    # Other projects have a module of this name, and functions of these names with other arguments.
    Extension(
        "dcn_v2._ffi",
        r"deform_conv_(forward|backward_input|backward_parameters)_cuda",
        rf"{_OPENSEG}\._ext\.deform_conv",
        callers=rf"{_OPENSEG}\..+",
    ),
    Extension(
        "prroi_pool._prroi_pooling",
        r"prroi_pooling_(forward|backward|coor_backward)_cuda",
        rf"{_ANYWHERE}_prroi_pooling",
        callers=_PRECISE,
    ),
    Extension(
        "deformable_detr",
        r"ms_deform_attn_(forward|backward)",
        rf"MultiScaleDeformableAttention|{_ANYWHERE}groundingdino\._C",
        callers=r"(?i).*ms_?deform.*",
    ),
    # These of mmcv's modules keep CPU tensors from the extension, or have a `symbolic` for ONNX.
    Extension(
        "mmcv",
        rf"({_MMCV_CALLERS}|ms_deform_attn|masked_im2col)_forward|softnms",
        r"mmcv\._ext",
        callers=rf"mmcv\.ops\.({_MMCV_CALLERS}|multi_scale_deform_attn|masked_conv|nms)",
    ),
    Extension(
        "maskrcnn_benchmark",
        r"nms|(roi_align|(modulated_)?deform_(conv|psroi_pooling))_forward",
        rf"{_ANYWHERE}maskrcnn_benchmark\._C",
        callers=rf"{_ANYWHERE}maskrcnn_benchmark\.layers\.dcn\..+",
    ),
    Extension(
        "maskrcnn_benchmark._regions",
        r"nms|roi_(align|pool)_forward",
        rf"{_ANYWHERE}model\._C",
        beside=("csrc/nms.h", "csrc/ROIAlign.h", "csrc/ROIPool.h"),
    ),
    Extension("detectron2", _CONVOLUTIONS, r"detectron2\._C", callers=r"detectron2\.layers\.deform_conv"),
    Extension("basicsr", _CONVOLUTIONS, rf"{_BASICSR}\.deform_conv_ext", callers=rf"{_BASICSR}\.deform_conv"),
    Extension("prroi_pool._library", r"precise_ro_i_pooling(_grad)?", callers=_PRECISE, operation="PreciseRoIPooling"),
    Extension(
        "roi_pooling_layer._library",
        r"roi_pool(_grad)?|roi_pooling_op(_grad)?",
        callers=rf"{_ANYWHERE}(roi_pooling_layer(\..+)?|roi_pooling_op(_grad)?)",
        operation="RoiPool",
    ),
)

CYTHON = (
    Cython("cython_bbox", "cython_bbox", ("cython_bbox.pyx",), is_published=True),
    Cython(rf"{_ANYWHERE}utils\.cython_bbox", "cython_bbox", ("bbox.pyx",)),
    Cython(rf"{_ANYWHERE}utils\.cython_nms", "cython_nms", ("nms.pyx",)),
    Cython(rf"{_ANYWHERE}nms\.cpu_nms", "cython_nms", ("cpu_nms.pyx",)),
    Cython(rf"{_ANYWHERE}nms\.gpu_nms", "cython_nms", ("gpu_nms.pyx", "nms_kernel.cu")),
    Cython(rf"{_ANYWHERE}external\.nms", "centernet", ("nms.pyx",)),
)

CYTHON_FUNCTIONS = {
    "f929869230729782",  # bbox_overlaps
    "99b1e253544a303f",  # bbox_overlaps
    "8a722af6c1ef3571",  # nms
    "97e16ca737638c04",  # soft_nms
    "447e036cb0e0eaaf",  # soft_nms_39
    "3bae003af1760b4b",  # soft_nms_merge
    "6c4a7254124c7618",  # nms_new
    "2f87f1177c6f1081",  # cpu_nms
    "79a2fe4febf234de",  # gpu_nms
}
"""The originals' functions, by the digests of `cython.function_digests`."""

MODULES = (
    Module("dcn_v2", "dcn_v2", _DCN_V2, folders=("DCNv2*", "*/DCNv2", "*/DCNv2_latest")),
    Module(rf"{_ANYWHERE}DCNv2(_latest)?\.dcn_v2", "dcn_v2", _DCN_V2),
    Module(rf"({_ANYWHERE}DCNv2\.)?dcn_v2_func", "dcn_v2._functions", _DCN_V2_FUNC),
    Module(rf"{_OPENSEG}(\.functions|\.modules(\.deform_conv|\.modulated_dcn)?)?", "openseg"),
    Module(rf"{_OPENSEG}\.functions\.(deform_conv|modulated_dcn_func)", "openseg", _OPENSEG_FUNCTIONS),
    Module(r"mmcv\.ops\.diff_iou_rotated", "mmcv._diff_iou", _MMCV_DIFF_IOU),
    Module("prroi_pool", "prroi_pool"),
    Module(
        rf"{_ANYWHERE}PreciseRoIPooling\.pytorch\.prroi_pool",
        "prroi_pool.functional",
        star=("PrRoIPool2D", "functional", "prroi_pool"),
    ),
    Module(rf"{_ANYWHERE}prroi_pool\.prroi_pool", "prroi_pool.functional", star=("PrRoIPool2D",)),
    Module(rf"{_ANYWHERE}prroi_pool\.functional", "prroi_pool.functional", _PRROI_FUNCTIONAL, star=("prroi_pool2d",)),
    Module(
        rf"{_ANYWHERE}PreciseRoIPooling\.tensorflow\.prroi_pool",
        "prroi_pool._keras",
        star=("PreciseRoIPooling", "precise_roi_pooling_ops"),
    ),
    Module(rf"{_ANYWHERE}prroi_pool\.precise_roi_pooling_ops", "prroi_pool._keras", ("7cb4f0c61ffb4ba5",)),
    Module(rf"{_ANYWHERE}roi_pooling_layer\.roi_pooling_op", "roi_pooling_layer.roi_pooling_op"),
    Module(rf"{_ANYWHERE}roi_pooling_layer\.roi_pooling_op_grad", "roi_pooling_layer.roi_pooling_op_grad"),
)

PARENTS = (
    rf"{_ANYWHERE}(DCNv2(_latest)?|PreciseRoIPooling(\.pytorch|\.tensorflow)?|roi_pooling_layer|_ext)"
    r"|ltr(\.external)?|lib(\.extensions)?"
)
"""Packages on the way to those, which may be missing: git submodules, or folders that a build would have made."""

AUTOGRAD_FUNCTIONS = {
    "869cb27cac148c6e": "dcn_v2.dcn_v2_conv",
    "292b8d284024abfb": "dcn_v2.dcn_v2_pooling",
    "ae307f408b8f89f4": "prroi_pool.prroi_pool2d",
    "acde3458a8693a81": "prroi_pool.prroi_pool2d",
    "754b2b3ba1fa9e15": "prroi_pool.prroi_pool2d",
    "1fef812236ffe233": "deformable_detr.ms_deform_attn_forward",
    "a1f4bf7bd192c62f": "deformable_detr.ms_deform_attn_forward",
}
"""Stand-ins for the `apply` of the originals' autograd functions, by the digest of the class without `symbolic`."""

GRADIENTS = {"8270ba9b9e81e611", "f1e2a5ee365d6bd8"}
"""The digests of the originals' gradient functions for TensorFlow, without their decorators."""

GRID_SAMPLE_ATTENTION = {
    "4746c7aa435ca223": "level_axis",  # Deformable DETR
    "0f3f319468460d6d": "level_axis",  # mmcv, GroundingDINO and ultralytics
    "47cb7cb8435e012f": "merged_axes",  # ultralytics, from a release of 8.4 on
    "328f866099b9c86a": "level_axis",  # transformers, as are the rest
    "af3f2efbefc4d641": "level_axis",
    "70ccf7ff07eebe91": "module_forward",
    "50bfe91777ab6b56": "unequal_points",
    "9d73b50b2e1a2412": "unequal_points",
}
"""The functions in `_attention/replacements.py`, by the `function_digest` of each function that they replace."""

CPU_FALLBACKS = {"c27ccab7e7756611"}  # detectron2's, which calls torchvision and refuses deformable groups
"""The digests of statements under `if not input.is_cuda` that do part of what the extension does under its `else`."""

NEEDS_GRAD_TESTS = {
    "features.requires_grad or TORCH_VERSION == 'parrots'": 0,
    "rois.requires_grad or TORCH_VERSION == 'parrots'": 1,
}
"""Tests in the `backward` of mmcv's `prroi_pool`, and the argument that each means. It asks them of contiguous copies,
and so loses the gradients of strided tensors."""

MISREADS_VERSION = rf"{_ANYWHERE}util\.misc", b"def get_total_grad_norm("
"""Deformable DETR's module that takes torchvision 0.20 for 0.2: its name, and what tells it from its namesakes."""


def module_for(name: str) -> Module | None:
    if name.startswith("regionops."):
        return None
    return next((module for module in MODULES if re.fullmatch(module.name, name)), None)
