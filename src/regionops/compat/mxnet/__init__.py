"""MXNet's region operators, with its names, keywords and defaults, for the arrays of any supported framework."""

from regionops.compat.mxnet._convolution import ModulatedDeformableConvolution
from regionops.compat.mxnet._pooling import DeformablePSROIPooling, PSROIPooling, ROIPooling
from regionops.compat.mxnet._proposal import MultiProposal, Proposal
from regionops.frameworks.autograph import leave_unconverted as _leave_unconverted

__all__ = [
    "DeformablePSROIPooling",
    "ModulatedDeformableConvolution",
    "MultiProposal",
    "PSROIPooling",
    "Proposal",
    "ROIPooling",
]

_leave_unconverted(globals()[name] for name in __all__)
