"""`torch.ops.detectron2`, which detectron2's Python, its scripts and its traced models call."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import torch
from torch import Tensor

from regionops.compat.detectron2 import _rotated

_BINS = "Tensor rois, float spatial_scale, int pooled_height, int pooled_width"
_MAPS = "int batch_size, int channels, int height, int width"
_ARGUMENTS: dict[Callable[..., Tensor], str] = {
    _rotated.nms_rotated: "Tensor dets, Tensor scores, float iou_threshold",
    _rotated.box_iou_rotated: "Tensor boxes1, Tensor boxes2",
    _rotated.roi_align_rotated_forward: f"Tensor input, {_BINS}, int sampling_ratio",
    _rotated.roi_align_rotated_backward: f"Tensor grad_output, {_BINS}, {_MAPS}, int sampling_ratio",
}

_LIBRARY = torch.library.Library("detectron2", "FRAGMENT")


def load_build() -> bool:
    """Let detectron2's own extension define its operators, and tell whether there is one that loads.

    It must come first: a library that finds one of its operators defined throws as it loads, which ends the process.
    """
    for file in (Path(folder, f"_C{suffix}") for folder in _package_folders() for suffix in EXTENSION_SUFFIXES):
        if file.is_file():
            try:
                torch.ops.load_library(str(file))
            except OSError:
                return False  # built for another PyTorch or CUDA
            return True
    return False


def register() -> None:
    """Define the operators that no build has defined, and take over the others on the CPU and on GPUs."""
    for function, arguments in _ARGUMENTS.items():
        name = function.__name__
        if hasattr(torch.ops.detectron2, name):
            keys = ["CPU", "CUDA", "AutogradCPU", "AutogradCUDA"]  # each outranks a build's kernel for all devices
        else:
            _LIBRARY.define(f"{name}({arguments}) -> Tensor")
            keys = ["CompositeImplicitAutograd"]  # so gradients and fake tensors are those of our own operators
        for key in keys:
            _LIBRARY.impl(name, function, key)


def _package_folders() -> list[str]:
    """Those of the detectron2 that is imported, or that would be."""
    if "detectron2" in sys.modules:
        return list(getattr(sys.modules["detectron2"], "__path__", ()))
    spec = importlib.util.find_spec("detectron2")
    return list(spec.submodule_search_locations or ()) if spec else []
