"""NMS suppresses above its threshold, and several originals at it too."""

import numpy as np


def just_below(threshold: float, dtype: str = "float32") -> float:
    """The number that an IoU of this type exceeds exactly when it is at least `threshold`."""
    if threshold <= 0:
        return -1.0  # no IoU is negative, and the float below zero is subnormal, which a device may read as zero
    nearest = np.dtype(dtype).type(threshold)
    return float(nearest if float(nearest) < float(threshold) else np.nextafter(nearest, -np.ones_like(nearest)))


def as_c_float(value: float) -> float:
    """What an argument that is declared `float` in C or Cython receives."""
    return float(np.float32(value))
