"""The PyTorch names, where the original keeps its function."""

from regionops.compat.prroi_pool._torch import PrRoIPool2D, prroi_pool2d

__all__ = ["PrRoIPool2D", "prroi_pool2d"]
