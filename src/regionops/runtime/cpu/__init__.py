"""The Numba side of the runtime."""
