"""Answering the originals' imports with the stand-ins.

`regionops run` loads this package by itself, ahead of `regionops`, so it imports the standard library alone. Its
modules import names from each other, because `from package import module` would load `regionops` too.
"""

import sys
import warnings

from regionops.compat._install.finder import FINDER, is_too_late


def install() -> None:
    """Let existing projects and their forks run without building their extensions.

    This covers mmcv, detectron2, maskrcnn-benchmark, faster-rcnn.pytorch, BasicSR, DCNv2, PreciseRoIPooling, openseg's
    `dcn`, `roi_pooling_layer`, Deformable DETR, GroundingDINO, and the Cython modules for box overlap and NMS.

    Call `install` before you import any of these projects. The project's own Python code still runs, and its imports of
    compiled modules get regionops' stand-ins. A whole Python module is replaced only if it is missing or is the
    unchanged original.

    No framework is loaded until a stand-in is used. A second call changes nothing.
    """
    if FINDER in sys.meta_path:
        return
    if too_late := sorted(filter(is_too_late, list(sys.modules))):
        warnings.warn(f"install: already imported, and so not replaced: {', '.join(too_late)}", stacklevel=2)
    sys.meta_path.insert(0, FINDER)
