"""The Numba code that families share."""
