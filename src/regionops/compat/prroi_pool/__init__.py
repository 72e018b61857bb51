"""The `prroi_pool` package of PreciseRoIPooling. Each name loads its framework when it is first used."""

import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from regionops.compat.prroi_pool import functional as functional
    from regionops.compat.prroi_pool._keras import PreciseRoIPooling as PreciseRoIPooling
    from regionops.compat.prroi_pool._torch import PrRoIPool2D as PrRoIPool2D
    from regionops.compat.prroi_pool._torch import prroi_pool2d as prroi_pool2d
    from regionops.compat.prroi_pool.functional import PrRoIPool2DFunction as PrRoIPool2DFunction

_HOMES = {
    "PreciseRoIPooling": "_keras",
    "PrRoIPool2D": "_torch",
    "PrRoIPool2DFunction": "functional",
    "prroi_pool2d": "_torch",
}
_SUBMODULES = {"functional": "functional", "prroi_pool": "functional", "precise_roi_pooling_ops": "_keras"}


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return _star()
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{_SUBMODULES[name]}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def _star() -> list[str]:
    """The original is two packages of one name. A star import gives the names of the one whose framework is in use."""
    has_torch, has_keras = "torch" in sys.modules, "tensorflow" in sys.modules or "keras" in sys.modules
    if not has_torch and not has_keras:
        has_torch = importlib.util.find_spec("torch") is not None
        has_keras = not has_torch
    torch_names = ["PrRoIPool2D", "functional", "prroi_pool"] if has_torch else []
    return torch_names + (["PreciseRoIPooling", "precise_roi_pooling_ops"] if has_keras else [])
