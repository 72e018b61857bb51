"""What `regionops run` does inside each Python, which imports this file as it starts.

Nothing here imports the package before the script needs a stand-in. That would load NumPy, and a script may first want
to set the variables that NumPy reads as it loads.
"""

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_FOLDER = os.path.dirname(__file__)
_INSTALLER, _PATCHER = "regionops.compat._install", "regionops.compat.torchvision"


def _start() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
    if importlib.util.find_spec("regionops") is None:
        _say(f"nothing is replaced in {sys.executable}, which does not have regionops")
    else:
        installer = _load_installer()
        sys.modules[f"{_INSTALLER}.loaders"].LISTENERS.append(_announce)
        installer.install()
        # In two steps, because a script may import either module first, and the other is then only half loaded.
        actions = {"torchvision": _import_patcher, _PATCHER: _patch}
        sys.meta_path.insert(0, _AfterImport(actions))
    _import_the_hidden_sitecustomize()


def _load_installer() -> Any:
    """Under its own name, so that a script's call of `install` finds the work done."""
    path = os.path.join(os.path.dirname(os.path.dirname(_FOLDER)), "compat", "_install", "__init__.py")
    spec: Any = importlib.util.spec_from_file_location(_INSTALLER, path)
    module = sys.modules[_INSTALLER] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_the_hidden_sitecustomize() -> None:
    this = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__) is not None:
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)


def _import_patcher() -> None:
    with _carrying_on():
        importlib.import_module(_PATCHER)


def _patch() -> None:
    if importlib.util.find_spec("torchvision") is not None:  # its stand-ins work without it
        with _carrying_on():
            sys.modules[_PATCHER].patch()
            _announce("torchvision's region operators", _PATCHER)


@contextlib.contextmanager
def _carrying_on() -> Iterator[None]:
    """The script can do without the patch, so its import of torchvision must not fail for our sake."""
    try:
        yield
    except Exception as error:
        _say(f"torchvision is left as it is: {error}")


@functools.cache
def _announce(original: str, stand_in: str) -> None:
    # A data loader's workers would repeat it for every epoch.
    if not any(argument.startswith("from multiprocessing.") for argument in sys.orig_argv):
        _say(f"replaced {original} with {stand_in}")


def _say(message: str) -> None:
    print(f"regionops run: {message}", file=sys.stderr)


class _AfterImport:
    """A finder that runs an action as soon as a module has loaded, before its importer can take names from it."""

    def __init__(self, actions: dict[str, Callable[[], None]]) -> None:
        self.actions = actions

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name not in self.actions:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (each.find_spec(name, path) for each in later if hasattr(each, "find_spec"))), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _LoadThen(spec.loader, self.actions[name])  # type: ignore[assignment]
        return spec


class _LoadThen:
    def __init__(self, loader: Any, action: Callable[[], None]) -> None:
        self.loader, self.action = loader, action

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self.loader.exec_module(module)
        self.action()


if __name__ == "sitecustomize":
    _start()
