"""The `dcn_v2` module of DCNv2, for PyTorch: its names, arguments, initial values and checkpoints."""

from regionops.compat.dcn_v2._convolution import DCN, DCNv2, dcn_v2_conv
from regionops.compat.dcn_v2._pooling import DCNPooling, DCNv2Pooling, dcn_v2_pooling

__all__ = ["DCN", "DCNPooling", "DCNv2", "DCNv2Pooling", "dcn_v2_conv", "dcn_v2_pooling"]

# Pickles name a class by its module, and this is the name that will last.
for _class in DCN, DCNPooling, DCNv2, DCNv2Pooling:
    _class.__module__ = __name__
