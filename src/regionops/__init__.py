"""The region operators of object detection, for PyTorch, TensorFlow, JAX and NumPy.

Every function takes the arrays of any one of these frameworks and returns that framework's arrays, on the
same device and with gradients. Importing this package imports no framework and compiles nothing.
"""

import importlib as _importlib
import sys as _sys
import typing as _typing

from regionops.frameworks.autograph import leave_unconverted as _leave_unconverted
from regionops.ops.box_iou.api import box_iou, box_iou_rotated
from regionops.ops.deform_conv.api import deform_conv2d
from regionops.ops.ms_deform_attn.api import ms_deform_attn
from regionops.ops.nms.api import (
    batched_nms,
    batched_nms_rotated,
    nms,
    nms_rotated,
    padded_nms,
    padded_nms_rotated,
    soft_nms,
)
from regionops.ops.proposal.api import anchor_grid, proposal, to_rois
from regionops.ops.ps_roi_pool.api import deform_ps_roi_pool, ps_roi_align, ps_roi_pool
from regionops.ops.roi_align.api import multiscale_roi_align, prroi_pool, roi_align
from regionops.ops.roi_align_rotated.api import roi_align_rotated
from regionops.ops.roi_pool.api import roi_pool

__version__ = "0.2.0"
__all__ = [
    "anchor_grid",
    "batched_nms",
    "batched_nms_rotated",
    "box_iou",
    "box_iou_rotated",
    "deform_conv2d",
    "deform_ps_roi_pool",
    "ms_deform_attn",
    "multiscale_roi_align",
    "nms",
    "nms_rotated",
    "padded_nms",
    "padded_nms_rotated",
    "proposal",
    "prroi_pool",
    "ps_roi_align",
    "ps_roi_pool",
    "roi_align",
    "roi_align_rotated",
    "roi_pool",
    "soft_nms",
    "to_rois",
]

_leave_unconverted(globals()[name] for name in __all__)

# Pickles name a function by its module, and this is the name that will last. Those of 0.1.0 have private names.
for _name in __all__:
    globals()[_name].__module__ = __name__
for _name in "roi_average", "roi_average.api", "roi_average.pyramid", "ps_pool", "ps_pool.api", "proposal.boxes":
    _sys.modules[f"{__name__}.ops.{_name}"] = _sys.modules[__name__]

if _typing.TYPE_CHECKING:
    from regionops import compat as compat
    from regionops import keras as keras
    from regionops import torch as torch
else:

    def __getattr__(name: str) -> object:
        """Import a public subpackage at its first use. `dir` leaves them out, so that a scan loads no framework."""
        if name not in ("compat", "keras", "torch"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            return _importlib.import_module(f"{__name__}.{name}")
        except ModuleNotFoundError as error:  # `hasattr` must answer, and not raise
            raise AttributeError(f"{__name__}.{name} needs {error.name}, which is not installed") from error
