"""The `prroi_pool` package of PreciseRoIPooling. Each name loads its framework when it is first used."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from regionops.compat.prroi_pool._keras import PreciseRoIPooling as PreciseRoIPooling

# There is no `__all__`, with which a star import would need every framework.
_MODULES = {"PreciseRoIPooling": "_keras"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
