"""The region operators of object detection, for PyTorch, TensorFlow, JAX and NumPy.

Every function takes the arrays of any one of these frameworks and returns that framework's arrays, on the
same device and with gradients. Importing this package imports no framework and compiles nothing.
"""

from regionops.ops.deform_conv.api import deform_conv2d
from regionops.ops.nms.api import batched_nms, nms, padded_nms, soft_nms
from regionops.ops.proposal.api import proposal
from regionops.ops.proposal.boxes import anchor_grid, to_rois
from regionops.ops.ps_pool.api import deform_ps_roi_pool, ps_roi_align, ps_roi_pool
from regionops.ops.roi_average.api import prroi_pool, roi_align
from regionops.ops.roi_average.pyramid import multiscale_roi_align
from regionops.ops.roi_pool.api import roi_pool

__version__ = "0.1.0"
__all__ = [
    "anchor_grid",
    "batched_nms",
    "deform_conv2d",
    "deform_ps_roi_pool",
    "multiscale_roi_align",
    "nms",
    "padded_nms",
    "proposal",
    "prroi_pool",
    "ps_roi_align",
    "ps_roi_pool",
    "roi_align",
    "roi_pool",
    "soft_nms",
    "to_rois",
]
