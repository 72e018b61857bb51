"""The `dcn_v2_func` module of DCNv2 for PyTorch 0.4, which CenterNet has. openseg's classes are copies of its two."""

from regionops.compat.openseg import DeformRoIPoolingFunction as DCNv2PoolingFunction
from regionops.compat.openseg import ModulatedDeformConvFunction as DCNv2Function

__all__ = ["DCNv2Function", "DCNv2PoolingFunction"]
