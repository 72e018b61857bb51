"""Answering the originals' imports with the stand-ins.

`regionops run` loads this file by itself, ahead of the package, so it imports the standard library alone.
"""

import importlib
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Projects keep their copies of the originals anywhere, so most names may follow any package. A bare `dcn_v2` or
# `prroi_pool` may not: other libraries have unrelated modules of those names.
_ANYWHERE = r"(.+\.)?"
_STAND_INS = {
    rf"({_ANYWHERE}DCNv2(_latest)?\.)?dcn_v2": "dcn_v2",
    r"prroi_pool": "prroi_pool",
    rf"{_ANYWHERE}PreciseRoIPooling\.pytorch\.prroi_pool": "prroi_pool.functional",
    rf"{_ANYWHERE}prroi_pool\.(functional|prroi_pool)": "prroi_pool.functional",
    rf"{_ANYWHERE}PreciseRoIPooling\.tensorflow\.prroi_pool": "prroi_pool._keras",
    rf"{_ANYWHERE}prroi_pool\.precise_roi_pooling_ops": "prroi_pool._keras",
    rf"{_ANYWHERE}lib\.extensions\.dcn": "openseg",
    rf"{_ANYWHERE}lib\.extensions\.dcn\.functions(\.deform_conv|\.modulated_dcn_func)?": "openseg",
    rf"{_ANYWHERE}lib\.extensions\.dcn\.modules(\.deform_conv|\.modulated_dcn)?": "openseg",
    rf"{_ANYWHERE}roi_pooling_layer\.roi_pooling_op": "roi_pooling_layer.roi_pooling_op",
    rf"{_ANYWHERE}roi_pooling_layer\.roi_pooling_op_grad": "roi_pooling_layer.roi_pooling_op_grad",
}
# The packages on the way to those. Some are git submodules, or left for the user to clone.
_PARENTS = (
    rf"{_ANYWHERE}(DCNv2(_latest)?|PreciseRoIPooling(\.pytorch|\.tensorflow)?|roi_pooling_layer)"
    r"|ltr(\.external)?|lib(\.extensions)?"
)


def install() -> None:
    """Make imports of DCNv2, PreciseRoIPooling, openseg's `dcn` and `roi_pooling_layer` give the stand-ins.

    Call it before those imports. It takes precedence over any copy of an original, built or not, and leaves the
    modules around that copy alone. No framework is loaded until a stand-in is used, and a second call changes nothing.
    """
    if STAND_IN_FINDER in sys.meta_path:
        return
    if too_late := sorted(filter(_stand_in_for, list(sys.modules))):
        warnings.warn(f"install: already imported, and so not replaced: {', '.join(too_late)}", stacklevel=2)
    sys.meta_path.insert(0, STAND_IN_FINDER)
    sys.meta_path.append(_ParentFinder())


def _stand_in_for(name: str) -> str | None:
    if not name.startswith("regionops."):
        for pattern, stand_in in _STAND_INS.items():
            if re.fullmatch(pattern, name):
                return f"regionops.compat.{stand_in}"
    return None


class _StandInFinder:
    """Makes modules that hand on a stand-in's names.

    The stand-in itself will not do: the import system would rewrite its attributes, and it would load its framework.
    """

    def __init__(self) -> None:
        self.listeners: list[Callable[[str, str], None]] = []
        """Each is told the name of every module that is replaced, and that of its stand-in."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        stand_in = _stand_in_for(name)
        if stand_in is None:
            return None
        return ModuleSpec(name, self, origin=stand_in, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """A plain module will do."""

    def exec_module(self, module: ModuleType) -> None:
        stand_in = str(_stand_in_for(module.__name__))

        def hand_on(name: str) -> Any:
            # Tools search all modules for attributes such as `__file__`, which must not load a framework.
            if name.startswith("_") and name != "__all__":
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return vars(module).setdefault(name, getattr(importlib.import_module(stand_in), name))

        vars(module)["__getattr__"] = hand_on
        for listener in self.listeners:
            listener(module.__name__, stand_in.partition("._")[0])


class _ParentFinder:
    """Makes an empty package of a parent that no other finder has."""

    def __init__(self) -> None:
        self._empty: dict[str, ModuleSpec] = {}

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if not re.fullmatch(_PARENTS, name):
            self._withdraw(name.partition(".")[0])
            return None
        # One that came later, as for an editable install, may have the real package.
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path) for finder in later if hasattr(finder, "find_spec"))
        empty = self._empty[name] = ModuleSpec(name, None, is_package=True)
        return next(filter(None, specs), empty)

    def _withdraw(self, root: str) -> None:
        """An import from an empty package is failing. A script may put the real one on its path and try again."""
        if root in self._empty and getattr(sys.modules.get(root), "__spec__", None) is self._empty[root]:
            for name in [name for name in list(sys.modules) if name.partition(".")[0] == root]:
                del sys.modules[name]


STAND_IN_FINDER = _StandInFinder()
