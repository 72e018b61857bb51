"""Deformable convolution on the GPU. Each matrix product is fused with its gather, so no im2col matrix is stored."""

from regionops.ops.deform_conv.cuda import backward, forward

__all__ = ["backward", "forward"]
