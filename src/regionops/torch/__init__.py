"""PyTorch modules. Importing this registers the operators as `torch.ops.regionops.*`."""

from regionops.frameworks.torch import TorchFramework
from regionops.ops.roi_average.api import PRROI_POOL, ROI_ALIGN
from regionops.ops.roi_pool.api import ROI_POOL, ROI_POOL_WITH_WINNERS
from regionops.torch._pooling import PrRoIPool, RoIAlign, RoIPool

__all__ = ["PrRoIPool", "RoIAlign", "RoIPool"]

_FRAMEWORK = TorchFramework(ROI_ALIGN, PRROI_POOL, ROI_POOL, ROI_POOL_WITH_WINNERS)

# Pickles name a class by its module, and this is the name that will last.
for _module in PrRoIPool, RoIAlign, RoIPool:
    _module.__module__ = __name__
