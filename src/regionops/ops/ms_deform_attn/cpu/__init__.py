"""Deformable attention on the CPU: one head of one image at a time, and its queries a block at a time."""

from regionops.ops.ms_deform_attn.cpu import backward, forward

__all__ = ["backward", "forward"]
