"""PyTorch modules. Importing this registers the operators as `torch.ops.regionops.*`."""

from regionops.frameworks.torch import TorchFramework
from regionops.ops.deform_conv.api import DEFORM_CONV
from regionops.ops.nms.kernels import BATCHED_NMS, NMS, PADDED_NMS, SOFT_NMS
from regionops.ops.proposal.kernels import MXNET_PROPOSAL, PROPOSAL
from regionops.ops.ps_pool.operators import DEFORM_PS_ROI_POOL, MXNET_PS_ROI_POOL, PS_ROI_ALIGN, PS_ROI_POOL
from regionops.ops.roi_average.api import PRROI_POOL, ROI_ALIGN
from regionops.ops.roi_average.pyramid import MULTISCALE_ROI_ALIGN
from regionops.ops.roi_pool.api import ROI_POOL, ROI_POOL_WITH_WINNERS
from regionops.torch._convolution import DeformConv2d, SelfDeformConv2d
from regionops.torch._pooling import (
    DeformPSRoIPool,
    MultiScaleRoIAlign,
    PrRoIPool,
    PSRoIAlign,
    PSRoIPool,
    RoIAlign,
    RoIPool,
)

__all__ = [
    "DeformConv2d",
    "DeformPSRoIPool",
    "MultiScaleRoIAlign",
    "PSRoIAlign",
    "PSRoIPool",
    "PrRoIPool",
    "RoIAlign",
    "RoIPool",
    "SelfDeformConv2d",
]

_FRAMEWORK = TorchFramework(
    ROI_ALIGN,
    MULTISCALE_ROI_ALIGN,
    PRROI_POOL,
    ROI_POOL,
    ROI_POOL_WITH_WINNERS,
    PS_ROI_POOL,
    PS_ROI_ALIGN,
    DEFORM_PS_ROI_POOL,
    MXNET_PS_ROI_POOL,
    DEFORM_CONV,
    NMS,
    BATCHED_NMS,
    PADDED_NMS,
    SOFT_NMS,
    PROPOSAL,
    MXNET_PROPOSAL,
)

# Pickles name a class by its module, and this is the name that will last.
for _name in __all__:
    globals()[_name].__module__ = __name__
