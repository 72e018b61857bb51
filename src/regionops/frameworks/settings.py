"""The choice of backend, and the environment variables that bear on a call."""

import functools
import os
import sys
import warnings

_KEYS = {name: name if os.name == "nt" else name.encode() for name in ("REGIONOPS_BACKEND", "REGIONOPS_CHECK")}

_reasons_given: set[str] = set()
"""Python would repeat a warning after every change to its filters, and frameworks make those all the time."""


def _variable(name: str) -> str | None:
    """`os.environ.get` takes 0.8 µs to find that a variable is not set, and the dict behind it a tenth of that."""
    behind = getattr(os.environ, "_data", None)  # a program may have put a plain dict in its place
    return os.environ.get(name) if behind is None or _KEYS[name] in behind else None


# As `torch.compiler.assume_constant_result` does. Any other variable that is set would otherwise cause a recompilation.
_variable._dynamo_marked_constant = True  # type: ignore[attr-defined]


def resolve_backend(operator: str, backend: object) -> str:
    """`"kernel"`, `"portable"`, or `"auto"` for the kernels wherever they can run."""
    source = "backend"
    if backend is None:
        source, backend = "REGIONOPS_BACKEND", _variable("REGIONOPS_BACKEND")
        if not backend:
            return "auto"
    if not isinstance(backend, str) or backend not in ("kernel", "portable"):
        raise ValueError(f"{operator}: {source} must be 'kernel' or 'portable', got {backend!r}")
    return backend


def checks_on_device() -> bool:
    """Whether eager calls wait for a GPU in order to check values."""
    return _variable("REGIONOPS_CHECK") == "1"


def fall_back(operator: str, backend: str, reason: str, *, mendable: bool = False) -> None:
    """Allow the portable path in place of kernels that cannot run, unless they were asked for by name."""
    if backend == "kernel":
        raise RuntimeError(f"{operator}: backend 'kernel' cannot run: {reason}")
    if mendable:
        warn_once("takes its much slower portable path", reason)


def warn_once(consequence: str, reason: str) -> None:
    if reason not in _reasons_given:
        warnings.warn(f"regionops {consequence}: {reason}", stacklevel=1)
        _reasons_given.add(reason)


@functools.cache
def host_unavailable_reason() -> str | None:
    """Why the Numba kernels cannot run in this process, if they cannot. Asking does not import Numba."""
    variable = os.environ.get("NUMBA_DISABLE_JIT", "").strip()
    # A program that has imported Numba may have changed the setting there.
    is_disabled = getattr(sys.modules.get("numba.core.config"), "DISABLE_JIT", variable.isdecimal() and int(variable))
    return "NUMBA_DISABLE_JIT is set, so Numba compiles no kernels" if is_disabled else None


def uses_host_kernels(operator: str, backend: str) -> bool:
    """Whether a call on the CPU takes the Numba kernels, or else the portable path."""
    if backend == "portable":
        return False
    reason = host_unavailable_reason()
    if reason is not None:
        fall_back(operator, backend, reason, mendable=True)
    return reason is None
