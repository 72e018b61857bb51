"""The compiled module `_C` of maskrcnn-benchmark. faster-rcnn.pytorch builds its NMS and pooling as `model._C`."""

from regionops.compat._deform_conv_ext import (
    deform_conv_backward_input,
    deform_conv_backward_parameters,
    deform_conv_forward,
    modulated_deform_conv_backward,
    modulated_deform_conv_forward,
)

# It descends from the same code as openseg's, and takes the same arguments.
from regionops.compat.dcn_v2._ffi import deform_psroi_pooling_cuda_backward as deform_psroi_pooling_backward
from regionops.compat.dcn_v2._ffi import deform_psroi_pooling_cuda_forward as deform_psroi_pooling_forward
from regionops.compat.maskrcnn_benchmark._focal_loss import sigmoid_focalloss_backward, sigmoid_focalloss_forward
from regionops.compat.maskrcnn_benchmark._regions import (
    nms,
    roi_align_backward,
    roi_align_forward,
    roi_pool_backward,
    roi_pool_forward,
)

__all__ = [
    "deform_conv_backward_input",
    "deform_conv_backward_parameters",
    "deform_conv_forward",
    "deform_psroi_pooling_backward",
    "deform_psroi_pooling_forward",
    "modulated_deform_conv_backward",
    "modulated_deform_conv_forward",
    "nms",
    "roi_align_backward",
    "roi_align_forward",
    "roi_pool_backward",
    "roi_pool_forward",
    "sigmoid_focalloss_backward",
    "sigmoid_focalloss_forward",
]
