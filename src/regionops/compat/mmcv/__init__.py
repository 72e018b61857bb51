"""mmcv's compiled module `mmcv._ext`, with the functions that mmdetection and mmrotate use, for CPU and GPU tensors.

mmcv's own Python calls these. Those that return nothing write into the tensors that the caller has made for them.
"""

from regionops.compat._compiler import get_compiler_version
from regionops.compat._deform_conv_ext import (
    deform_conv_backward_input,
    deform_conv_backward_parameters,
    deform_conv_forward,
    modulated_deform_conv_backward,
    modulated_deform_conv_forward,
)
from regionops.compat.deformable_detr import ms_deform_attn_forward
from regionops.compat.mmcv._attention import ms_deform_attn_backward
from regionops.compat.mmcv._box_iou import box_iou_rotated
from regionops.compat.mmcv._carafe import carafe_backward, carafe_forward, carafe_naive_backward, carafe_naive_forward
from regionops.compat.mmcv._deform_roi_pool import deform_roi_pool_backward, deform_roi_pool_forward
from regionops.compat.mmcv._feature_align import rotated_feature_align_backward, rotated_feature_align_forward
from regionops.compat.mmcv._focal_loss import sigmoid_focal_loss_backward, sigmoid_focal_loss_forward
from regionops.compat.mmcv._info import get_compiling_cuda_version
from regionops.compat.mmcv._masked_conv import masked_col2im_forward, masked_im2col_forward
from regionops.compat.mmcv._nms import nms, nms_match, nms_rotated, softnms
from regionops.compat.mmcv._prroi_pool import prroi_pool_backward, prroi_pool_coor_backward, prroi_pool_forward
from regionops.compat.mmcv._roi_align import (
    roi_align_backward,
    roi_align_forward,
    roi_align_rotated_backward,
    roi_align_rotated_forward,
)
from regionops.compat.mmcv._roi_pool import roi_pool_backward, roi_pool_forward
from regionops.compat.mmcv._rotated_filter import active_rotated_filter_backward, active_rotated_filter_forward
from regionops.compat.mmcv._sort_vertices import diff_iou_rotated_sort_vertices_forward

__all__ = [
    "active_rotated_filter_backward",
    "active_rotated_filter_forward",
    "box_iou_rotated",
    "carafe_backward",
    "carafe_forward",
    "carafe_naive_backward",
    "carafe_naive_forward",
    "deform_conv_backward_input",
    "deform_conv_backward_parameters",
    "deform_conv_forward",
    "deform_roi_pool_backward",
    "deform_roi_pool_forward",
    "diff_iou_rotated_sort_vertices_forward",
    "get_compiler_version",
    "get_compiling_cuda_version",
    "masked_col2im_forward",
    "masked_im2col_forward",
    "modulated_deform_conv_backward",
    "modulated_deform_conv_forward",
    "ms_deform_attn_backward",
    "ms_deform_attn_forward",
    "nms",
    "nms_match",
    "nms_rotated",
    "prroi_pool_backward",
    "prroi_pool_coor_backward",
    "prroi_pool_forward",
    "roi_align_backward",
    "roi_align_forward",
    "roi_align_rotated_backward",
    "roi_align_rotated_forward",
    "roi_pool_backward",
    "roi_pool_forward",
    "rotated_feature_align_backward",
    "rotated_feature_align_forward",
    "sigmoid_focal_loss_backward",
    "sigmoid_focal_loss_forward",
    "softnms",
]
