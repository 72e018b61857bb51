"""Deformable convolution on the CPU: samples are gathered a tile at a time, and multiplied while in cache."""

from regionops.ops.deform_conv.cpu import backward, forward

__all__ = ["backward", "forward"]
