"""Keras 3 layers, for the TensorFlow, JAX and PyTorch backends. Importing this lets saved models find them."""

from regionops.keras import _versions  # noqa: F401  (first, since it refuses a release that is too old)

# isort: split
from regionops.keras._attention import MSDeformAttn
from regionops.keras._convolution import DeformConv2D, SelfDeformConv2D
from regionops.keras._nms import NonMaxSuppression, NonMaxSuppressionRotated
from regionops.keras._pooling import (
    DeformPSRoIPool,
    PrRoIPool,
    PSRoIAlign,
    PSRoIPool,
    RoIAlign,
    RoIAlignRotated,
    RoIPool,
)
from regionops.keras._proposal import Proposal
from regionops.keras._pyramid import MultiScaleRoIAlign

__all__ = [
    "DeformConv2D",
    "DeformPSRoIPool",
    "MSDeformAttn",
    "MultiScaleRoIAlign",
    "NonMaxSuppression",
    "NonMaxSuppressionRotated",
    "PSRoIAlign",
    "PSRoIPool",
    "PrRoIPool",
    "Proposal",
    "RoIAlign",
    "RoIAlignRotated",
    "RoIPool",
    "SelfDeformConv2D",
]
