"""PyTorch modules. Importing this registers the operators as `torch.ops.regionops.*`."""

import regionops.frameworks.torch  # noqa: F401  (which registers them)
from regionops.torch._attention import MSDeformAttn
from regionops.torch._convolution import DeformConv2d, SelfDeformConv2d
from regionops.torch._pooling import (
    DeformPSRoIPool,
    MultiScaleRoIAlign,
    PrRoIPool,
    PSRoIAlign,
    PSRoIPool,
    RoIAlign,
    RoIAlignRotated,
    RoIPool,
)

__all__ = [
    "DeformConv2d",
    "DeformPSRoIPool",
    "MSDeformAttn",
    "MultiScaleRoIAlign",
    "PSRoIAlign",
    "PSRoIPool",
    "PrRoIPool",
    "RoIAlign",
    "RoIAlignRotated",
    "RoIPool",
    "SelfDeformConv2d",
]

# Pickles name a class by its module, and this is the name that will last.
for _name in __all__:
    globals()[_name].__module__ = __name__
