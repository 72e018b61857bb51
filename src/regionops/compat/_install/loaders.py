"""Making the modules that are supplied. A stand-in itself will not do: importing would rewrite its attributes."""

import contextlib
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Collection, Iterator
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

from regionops.compat._install.table import Extension, Module, module_for

if TYPE_CHECKING:
    import ast

LISTENERS: list[Callable[[str, str], None]] = []
"""Each is told the name of every module that is replaced, and what takes its place."""


def announce(original: str, replacement: str) -> None:
    for listener in LISTENERS:
        listener(original, replacement)


class Loader:
    """Makes a module by calling a function with an empty one."""

    def __init__(self, fill: Callable[[ModuleType], None]) -> None:
        self.exec_module = fill

    def create_module(self, spec: ModuleSpec) -> None:
        """A plain module will do."""


def hand_on(row: Module, original: ModuleSpec | None, module: ModuleType) -> None:
    """Give a module its stand-in's names as they are asked for. Any other is the original's, if it is there."""
    stand_in = f"regionops.compat.{row.stand_in}"
    load_original = functools.cache(lambda: load_aside(module.__name__, original))

    def find(name: str) -> Any:
        if name == "__all__":
            return list(row.star or importlib.import_module(stand_in).__all__)
        if module_for(f"{module.__name__}.{name}"):
            return importlib.import_module(f"{module.__name__}.{name}")
        # Tools search all modules for attributes such as `__file__`, which must not load a framework.
        if not name.startswith("_") and hasattr(ours := importlib.import_module(stand_in), name):
            return vars(module).setdefault(name, getattr(ours, name))
        if not name.startswith("__") and _defines(original, name):
            return getattr(load_original(), name)
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    vars(module)["__getattr__"] = find
    announce(module.__name__, stand_in.partition("._")[0])


def _defines(spec: Any, name: str) -> bool:
    return spec is not None and name in spec.loader.get_code(spec.name).co_names


def supply(
    stand_in: str, name: str, load_built: Callable[[], object], module: ModuleType, only: Collection[str] | None = None
) -> None:
    """Give a module its stand-in's functions. Any other is the built extension's, which is loaded only for that."""
    ours = importlib.import_module(f"regionops.compat.{stand_in}")
    names = [each for each in ours.__all__ if only is None or each in only]

    @functools.cache
    def built() -> object:
        try:
            return load_built()
        except Exception as error:
            return error

    def find(function: str) -> Any:
        if function.startswith("_"):
            raise AttributeError(f"module {module.__name__!r} has no attribute {function!r}")
        found = built()
        if not isinstance(found, Exception):
            return getattr(found, function)

        def missing(*arguments: object, **keywords: object) -> NoReturn:
            is_absent = isinstance(found, ModuleNotFoundError) and found.name == name
            reason = "is not built" if is_absent else f"is not built or does not load: {found}"
            raise NotImplementedError(f"{function}: regionops has no stand-in for it, and {name} {reason}") from found

        return missing

    vars(module).update({each: getattr(ours, each) for each in names}, __all__=names, __getattr__=find)
    announce(name, ours.__name__.partition("._")[0])


def in_place_of(stand_in: str, load_built: Callable[[], object]) -> ModuleType:
    """What edited code calls where it would have built or loaded an extension."""
    module = ModuleType(stand_in.rpartition(".")[2])
    supply(stand_in, f"the extension of {stand_in.partition('.')[0]}", load_built, module)
    return module


def load_aside(name: str, spec: ModuleSpec | None) -> ModuleType:
    """Load a module, and leave `sys.modules` as it was."""
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    with _hiding([name]):
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return sys.modules[name]


class EditedLoader(SourceFileLoader):
    """Runs a module's edited tree. Its bytecode is neither read from the cache nor written to it."""

    def __init__(self, name: str, path: str, tree: "ast.Module") -> None:
        super().__init__(name, path)
        self.tree = tree

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.tree, self.path, "exec", dont_inherit=True)


class CallerLoader(EditedLoader):
    """Runs the edited tree of an extension's caller."""

    def __init__(self, name: str, path: str, tree: "ast.Module", extension: Extension) -> None:
        super().__init__(name, path, tree)
        self.extension = extension

    def exec_module(self, module: ModuleType) -> None:
        # An unrelated module may have taken the extension's name, and no finder is then asked.
        with _hiding([name for name in list(sys.modules) if "." not in name and self.extension.is_named(name)]):
            super().exec_module(module)


@contextlib.contextmanager
def _hiding(names: list[str]) -> Iterator[None]:
    hidden = {name: sys.modules.pop(name) for name in names if name in sys.modules}
    try:
        yield
    finally:
        for name in names:
            sys.modules.pop(name, None)
        sys.modules.update(hidden)
