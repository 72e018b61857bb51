"""The region operators of `torchvision.ops`, and `patch`, which moves torchvision itself onto them."""

from regionops.compat.torchvision._functions import (
    batched_nms,
    deform_conv2d,
    nms,
    ps_roi_align,
    ps_roi_pool,
    roi_align,
    roi_pool,
)
from regionops.compat.torchvision._iou import box_iou, complete_box_iou, distance_box_iou, generalized_box_iou
from regionops.compat.torchvision._modules import DeformConv2d, PSRoIAlign, PSRoIPool, RoIAlign, RoIPool
from regionops.compat.torchvision._patch import patch, unpatch
from regionops.compat.torchvision._pyramid import MultiScaleRoIAlign

__all__ = [
    "DeformConv2d",
    "MultiScaleRoIAlign",
    "PSRoIAlign",
    "PSRoIPool",
    "RoIAlign",
    "RoIPool",
    "batched_nms",
    "box_iou",
    "complete_box_iou",
    "deform_conv2d",
    "distance_box_iou",
    "generalized_box_iou",
    "nms",
    "patch",
    "ps_roi_align",
    "ps_roi_pool",
    "roi_align",
    "roi_pool",
    "unpatch",
]

# Pickles name a class or a function by its module, and this is the name that will last.
for _name in __all__:
    globals()[_name].__module__ = __name__
