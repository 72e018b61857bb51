"""The choice of backend, and the environment variables that bear on a call."""

import os
import warnings


def resolve_backend(operator: str, backend: object) -> str:
    """`"kernel"`, `"portable"`, or `"auto"` for the kernels wherever they can run."""
    source = "backend"
    if backend is None:
        source, backend = "REGIONOPS_BACKEND", os.environ.get("REGIONOPS_BACKEND")
        if not backend:
            return "auto"
    if not isinstance(backend, str) or backend not in ("kernel", "portable"):
        raise ValueError(f"{operator}: {source} must be 'kernel' or 'portable', got {backend!r}")
    return backend


def checks_on_device() -> bool:
    """Whether eager calls wait for a GPU in order to check values."""
    return os.environ.get("REGIONOPS_CHECK") == "1"


def fall_back(operator: str, backend: str, reason: str, *, mendable: bool = False) -> None:
    """Allow the portable path in place of kernels that cannot run, unless they were asked for by name."""
    if backend == "kernel":
        raise RuntimeError(f"{operator}: backend 'kernel' cannot run: {reason}")
    if mendable:
        warnings.warn(f"regionops takes its much slower portable path: {reason}", stacklevel=1)
