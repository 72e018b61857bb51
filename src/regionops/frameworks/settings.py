"""The choice of backend, and the environment variables that bear on a call."""

import os
import warnings

# `os.environ.get` takes 0.8 µs to find that a variable is not set, and the dict behind it a twentieth of that.
_VARIABLES = os.environ._data  # type: ignore[attr-defined]
_BACKEND, _CHECK = map(os.environ.encodekey, ("REGIONOPS_BACKEND", "REGIONOPS_CHECK"))


def resolve_backend(operator: str, backend: object) -> str:
    """`"kernel"`, `"portable"`, or `"auto"` for the kernels wherever they can run."""
    source = "backend"
    if backend is None:
        if not _VARIABLES.get(_BACKEND):
            return "auto"
        source, backend = "REGIONOPS_BACKEND", os.environ["REGIONOPS_BACKEND"]
    if not isinstance(backend, str) or backend not in ("kernel", "portable"):
        raise ValueError(f"{operator}: {source} must be 'kernel' or 'portable', got {backend!r}")
    return backend


def checks_on_device() -> bool:
    """Whether eager calls wait for a GPU in order to check values."""
    return _CHECK in _VARIABLES and os.environ["REGIONOPS_CHECK"] == "1"


def fall_back(operator: str, backend: str, reason: str, *, mendable: bool = False) -> None:
    """Allow the portable path in place of kernels that cannot run, unless they were asked for by name."""
    if backend == "kernel":
        raise RuntimeError(f"{operator}: backend 'kernel' cannot run: {reason}")
    if mendable:
        warnings.warn(f"regionops takes its much slower portable path: {reason}", stacklevel=1)
