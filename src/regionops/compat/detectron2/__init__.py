"""detectron2's compiled module `detectron2._C`. As with the original, importing it registers `torch.ops.detectron2`."""

from regionops.compat._compiler import get_compiler_version
from regionops.compat._deform_conv_ext import (
    deform_conv_backward_input,
    deform_conv_forward,
    modulated_deform_conv_backward,
)
from regionops.compat._deform_conv_ext import deform_conv_backward_parameters as deform_conv_backward_filter
from regionops.compat.detectron2 import _library
from regionops.compat.detectron2._coco import COCOevalAccumulate, COCOevalEvaluateImages, InstanceAnnotation
from regionops.compat.detectron2._convolution import modulated_deform_conv_forward
from regionops.compat.detectron2._rotated import (
    box_iou_rotated,
    nms_rotated,
    roi_align_rotated_backward,
    roi_align_rotated_forward,
)

__all__ = [
    "box_iou_rotated",
    "deform_conv_backward_filter",
    "deform_conv_backward_input",
    "deform_conv_forward",
    "get_compiler_version",
    "get_cuda_version",
    "has_cuda",
    "modulated_deform_conv_backward",
    "modulated_deform_conv_forward",
    "nms_rotated",
    "roi_align_rotated_backward",
    "roi_align_rotated_forward",
]

# A build keeps its evaluator, which is faster than pycocotools.
if not _library.load_build():
    __all__ += ["COCOevalAccumulate", "COCOevalEvaluateImages", "InstanceAnnotation"]
_library.register()


def get_cuda_version() -> str:
    """What detectron2 logs as the CUDA compiler of its extension."""
    return get_compiler_version()


def has_cuda() -> bool:
    """Whether there is a binary with CUDA code, which `collect_env` would disassemble. GPUs work without one."""
    return False
