"""Deciding what an import gets."""

import copy
import importlib.util
import os
import re
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from types import ModuleType
from typing import Any

from regionops.compat._install.importer import import_targets, importer_global, importer_uses
from regionops.compat._install.loaders import CallerLoader, EditedLoader, Loader, hand_on, load_aside, supply
from regionops.compat._install.table import (
    CYTHON,
    EXTENSIONS,
    MISREADS_VERSION,
    PARENTS,
    Cython,
    Extension,
    Module,
    module_for,
)


class Finder:
    """Stands first among the finders, and asks those behind it what the checkout has."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name.startswith("regionops."):
            return None
        if extension := _extension_for(name, path or ()):
            own = self._ask_others(name, path)
            return own if own and _is_written_in_python(own, extension) else _compiled(name, extension, own)
        if cython := next((each for each in CYTHON if re.fullmatch(each.name, name)), None):
            return _from_cython(name, cython, self._ask_others(name, path), sys.path if path is None else path)
        if re.fullmatch(MISREADS_VERSION[0], name) and (mended := _mended(self._ask_others(name, path))):
            return mended
        module, is_parent = module_for(name), re.fullmatch(PARENTS, name)
        called = [each for each in EXTENSIONS if re.fullmatch(each.callers, name)]
        if not (module or is_parent or called):
            return None

        # Only now, since most programs never get here.
        from regionops.compat._install.sources import is_among, is_empty_folder

        own = self._ask_others(name, path)
        if module and (own is None or is_empty_folder(own)):
            own = _off_the_path(name, module)
        if module and (own is None or is_among(own, module.originals)):
            fill = partial(hand_on, module, own and _edited(own, called))
            return _spec(name, fill, module.stand_in, is_package=True)
        if own is None:
            return ModuleSpec(name, None, is_package=True) if is_parent and _is_on_the_way(name) else None
        return _edited(own, called)

    def _ask_others(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        return next(filter(None, (each.find_spec(name, path) for each in later if hasattr(each, "find_spec"))), None)


FINDER = Finder()


def _extension_for(name: str, folders: Sequence[str] = ()) -> Extension | None:
    named = (each for each in EXTENSIONS if each.is_named(name) and _holds(folders, each.beside))
    return next((each for each in named if not each.is_common or importer_uses(each.symbols)), None)


def is_too_late(name: str) -> bool:
    """Whether this module, which has been imported, would have been replaced or edited."""
    if module_for(name):
        return True
    named = [each for each in EXTENSIONS if each.is_named(name) and not each.is_common]
    called = [each for each in EXTENSIONS if re.fullmatch(each.callers, name)]
    cython = [each for each in CYTHON if re.fullmatch(each.name, name)]
    if name.startswith("regionops.") or not (named or called or cython):
        return False
    spec = getattr(sys.modules[name], "__spec__", None)
    if spec is None or not spec.has_location:
        return False

    from regionops.compat._install.cython import folder_of, original_functions

    folders = [os.path.dirname(spec.origin)]
    return (
        any(_holds(folders, each.beside) and not _is_written_in_python(spec, each) for each in named)
        or any((folder := folder_of(each, folders)) and original_functions(each, folder) for each in cython)
        or _edited(copy.copy(spec), called).loader is not spec.loader
    )


def _is_written_in_python(spec: ModuleSpec, extension: Extension) -> bool:
    """Whether a fork defines the extension's functions itself. Python that only loads or builds them does not count."""
    from regionops.compat._install.sources import source_of

    return re.search(rf"(?m)^def ({extension.symbols})\(".encode(), source_of(spec)) is not None


def _holds(folders: Sequence[str], files: Sequence[str]) -> bool:
    return all(any(os.path.isfile(os.path.join(folder, file)) for folder in folders) for file in files)


def _from_cython(name: str, row: Cython, own: ModuleSpec | None, folders: Sequence[str]) -> ModuleSpec | None:
    from regionops.compat._install.cython import folder_of, original_functions

    folder = folder_of(row, folders)
    if folder is None:
        if own is not None or not row.is_published:
            return own
        return _spec(name, partial(supply, row.stand_in, name, partial(load_aside, name, None)), row.stand_in)
    if own is not None and not isinstance(own.loader, ExtensionFileLoader):
        return own  # a fork has put Python in its place
    source, originals = folder / row.sources[0], original_functions(row, folder)
    if not originals:
        if own is None:  # projects catch the error, and report that nothing was built
            warnings.warn(f"{name} is not supplied, since {source} is no original that regionops knows", stacklevel=2)
        return own

    def load_built() -> ModuleType:
        if own is None:
            raise ImportError(f"of {source}, regionops knows only {', '.join(originals)} as the original's")
        return load_aside(name, own)

    return _spec(name, partial(supply, row.stand_in, name, load_built, only=originals), row.stand_in)


def _compiled(name: str, extension: Extension, built: ModuleSpec | None) -> ModuleSpec:
    fill = partial(supply, extension.stand_in, name, partial(load_aside, name, built))
    # Python files a module under its spec's name. Under a common one, every later importer would find it.
    is_hidden = extension.is_common and "." not in name
    return _spec(f"regionops{name}" if is_hidden else name, fill, extension.stand_in)


def _spec(name: str, fill: Any, stand_in: str, is_package: bool = False) -> ModuleSpec:
    loader: Any = Loader(fill)
    return ModuleSpec(name, loader, origin=f"regionops.compat.{stand_in}", is_package=is_package)


def _is_on_the_way(package: str) -> bool:
    """Whether the import under way is that of a stand-in in this package."""
    inside = (name for name in import_targets() if name.startswith(f"{package}."))
    return any(module_for(name) or _extension_for(name) for name in inside)


def _off_the_path(name: str, module: Module) -> ModuleSpec | None:
    """The project's own copy of a module, which would be on the path if its extension had been built."""
    from regionops.compat._install.sources import copies_near

    starts = [os.path.dirname(file)] if (file := importer_global("__file__")) else []
    copies = copies_near(starts + sys.path[:1], module.folders, name) if module.folders else []
    if len(copies) > 1:
        return _spec(name, partial(_refuse, [str(each.parent) for each in copies]), module.stand_in)
    return importlib.util.spec_from_file_location(name, str(copies[0])) if copies else None


def _refuse(folders: list[str], module: ModuleType) -> None:
    message = f"{module.__name__} has different copies in {' and '.join(folders)}; put the right one on PYTHONPATH"
    warnings.warn(message, stacklevel=2)  # projects catch the error, and report that nothing was built
    raise ImportError(message, name=module.__name__)


def _mended(spec: ModuleSpec | None) -> ModuleSpec | None:
    import ast

    from regionops.compat._install.edits import mend_version_tests
    from regionops.compat._install.sources import source_of

    if spec is None or MISREADS_VERSION[1] not in (source := source_of(spec)):
        return None
    if tree := mend_version_tests(ast.parse(source, str(spec.origin))):
        spec.loader = EditedLoader(spec.name, str(spec.origin), tree)
    return spec


def _edited(spec: ModuleSpec, called: list[Extension]) -> ModuleSpec:
    import ast

    from regionops.compat._install.edits import edit
    from regionops.compat._install.sources import source_of

    source, file = source_of(spec), str(spec.origin)
    for extension in called:
        if re.search(extension.symbols.encode(), source):
            tree = edit(ast.parse(source, file), extension, spec.parent or "", file)
            if tree is not None:
                spec.loader = CallerLoader(spec.name, file, tree, extension)
                break
    return spec
