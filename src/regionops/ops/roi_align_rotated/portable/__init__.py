"""Rotated RoI align in stock tensor operations. Each step of a loop takes one sample of every bin."""

from regionops.ops.roi_align_rotated.portable import maximum, mean

__all__ = ["maximum", "mean"]
