"""Deformable attention on the GPU. The kernels read the levels' shapes themselves, so the host never waits for them."""

from regionops.ops.ms_deform_attn.cuda import backward, forward

__all__ = ["backward", "forward"]
