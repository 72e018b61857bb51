"""NumPy arguments as the Cython modules take them."""

import numpy as np


def check_rows(operator: str, argument: str, value: object, dtype: str, columns: int) -> None:
    """Cython's typed buffers convert nothing. Columns beyond those that a function reads are allowed."""
    if not isinstance(value, np.ndarray):
        raise TypeError(f"{operator}: {argument} must be a NumPy array, got {type(value).__name__}")
    if value.dtype != dtype:
        raise ValueError(f"{operator}: {argument} must be {dtype}, got {value.dtype}")
    if value.ndim != 2 or (len(value) and value.shape[1] < columns):
        raise ValueError(f"{operator}: {argument} must have shape (N, {columns} or more), got {value.shape}")
