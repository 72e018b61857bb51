"""Recognising a library's attention by its source. A function is replaced only if all of its code is known."""

import ast
import fnmatch
import functools
import importlib.util
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, ModuleType

from regionops.compat._attention.libraries import Library
from regionops.compat._install.sources import function_digest
from regionops.compat._install.table import GRID_SAMPLE_ATTENTION

_UNKNOWN = "its attention is not written as in the releases that regionops knows"


class LayoutError(Exception):
    """Says why a module's attention cannot be replaced."""


def may_have_attention(library: Library, module_name: str) -> bool:
    package, _, rest = module_name.partition(".")
    return package == library.name and any(
        fnmatch.fnmatchcase(f"{rest.replace('.', '/')}.py", pattern) for pattern in library.files
    )


def functions_of(library: Library, module: ModuleType) -> dict[FunctionType, str]:
    """Those to replace, each with the name of its replacement. A module without the attention has none."""
    named = [value for name, value in list(vars(module).items()) if re.fullmatch(library.sign, name)]
    defined = [each for each in named if isinstance(each, (type, FunctionType)) and each.__module__ == module.__name__]
    if not defined:
        return {}
    try:
        known = _known_functions(inspect.getsource(module))
    except (OSError, TypeError):
        raise LayoutError("its source cannot be read") from None
    if not known:
        raise LayoutError(_UNKNOWN)
    return {_function(module, path): replacement for path, replacement in known.items()}


def survey(library: Library) -> dict[str, str | None]:
    """For each installed module that has the attention, why it cannot be replaced. None of them is imported."""
    spec = importlib.util.find_spec(library.name)
    folders = [Path(each) for each in spec.submodule_search_locations or ()] if spec else []
    found = {}
    for folder in folders:
        for file in sorted(file for pattern in library.files for file in folder.glob(pattern)):
            source = file.read_text("utf-8")
            if re.search(rf"\n(class|def) {library.sign}\b", f"\n{source}"):
                name = ".".join([library.name, *file.relative_to(folder).with_suffix("").parts])
                found[name] = None if _known_functions(source) else _UNKNOWN
    return found


def _known_functions(source: str) -> dict[tuple[str, ...], str]:
    """By the attributes that lead to them from the module."""
    digests = _digests(source).items()
    return {path: GRID_SAMPLE_ATTENTION[each] for path, each in digests if each in GRID_SAMPLE_ATTENTION}


@functools.cache
def _digests(source: str) -> dict[tuple[str, ...], str]:
    """Of the functions that call `grid_sample`. Parsing a model's file takes some 50 ms."""
    return {path: function_digest(node) for path, node in _definitions(ast.parse(source).body) if _samples(node)}


def _definitions(body: list[ast.stmt], *outer: str) -> Iterator[tuple[tuple[str, ...], ast.FunctionDef]]:
    for node in body:
        if isinstance(node, ast.FunctionDef):
            yield (*outer, node.name), node
        elif isinstance(node, ast.ClassDef):
            yield from _definitions(node.body, *outer, node.name)


def _samples(function: ast.FunctionDef) -> bool:
    return any(isinstance(node, ast.Attribute) and node.attr == "grid_sample" for node in ast.walk(function))


def _function(module: ModuleType, path: tuple[str, ...]) -> FunctionType:
    """It is told by its globals and its code, which a wrapper does not take over as it does a name."""
    found: object = module
    for name in path:
        found = getattr(found, name, None)
    if (
        isinstance(found, FunctionType)
        and found.__globals__ is vars(module)
        and "grid_sample" in found.__code__.co_names
    ):
        return found
    raise LayoutError(f"{'.'.join(path)} has been wrapped or replaced")
