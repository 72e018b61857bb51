"""The `prroi_pool` package of PreciseRoIPooling. Each name loads its framework when it is first used."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from regionops.compat.prroi_pool import functional as functional
    from regionops.compat.prroi_pool._keras import PreciseRoIPooling as PreciseRoIPooling
    from regionops.compat.prroi_pool._torch import PrRoIPool2D as PrRoIPool2D
    from regionops.compat.prroi_pool._torch import prroi_pool2d as prroi_pool2d

# There is no `__all__`, with which a star import would need every framework.
_MODULES = {"PreciseRoIPooling": "_keras", "PrRoIPool2D": "_torch", "prroi_pool2d": "_torch"}


def __getattr__(name: str) -> Any:
    if name == "functional":
        return importlib.import_module(f"{__name__}.functional")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
