"""Running an action as soon as a module has been imported."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class AfterImport:
    """A finder that runs an action as soon as a module has loaded, before its importer can take names from it.

    Args:
        action_for: Takes a module's name, and gives `None` if there is nothing to do.
    """

    def __init__(self, action_for: Callable[[str], Callable[[], None] | None]) -> None:
        self.action_for = action_for

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        action = self.action_for(name)
        if action is None:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (each.find_spec(name, path) for each in later if hasattr(each, "find_spec"))), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _LoadThen(spec.loader, action)  # type: ignore[assignment]
        return spec


class _LoadThen:
    def __init__(self, loader: Any, action: Callable[[], None]) -> None:
        self.loader, self.action = loader, action

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self.loader.exec_module(module)
        self.action()
