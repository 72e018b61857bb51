"""Finding a checkout's Python, and telling an original's from a fork's."""

import ast
import copy
import hashlib
import os
from collections.abc import Collection, Iterable, Iterator
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path


def source_of(spec: ModuleSpec) -> bytes:
    """The module's source, or nothing if it is not a plain file of Python."""
    return spec.loader.get_data(spec.loader.path) if type(spec.loader) is SourceFileLoader else b""


def digest(tree: ast.AST | list[ast.AST]) -> str:
    """The same for code that differs only in layout, comments and docstrings, under every version of Python."""
    return hashlib.sha256(" ".join(_words(tree)).encode()).hexdigest()[:16]


def function_digest(function: ast.FunctionDef) -> str:
    """That of its parameters and body, whatever its name, annotations and decorators."""
    parameters = copy.deepcopy(function.args)
    for each in ast.walk(parameters):
        if isinstance(each, ast.arg):
            each.annotation = None
    return digest([parameters, *function.body])


def is_among(spec: ModuleSpec, digests: Collection[str]) -> bool:
    try:
        return bool(digests) and digest(ast.parse(source_of(spec))) in digests
    except SyntaxError:
        return False  # importing it will say where


def is_empty_folder(spec: ModuleSpec) -> bool:
    """Whether Python made a package of folders with no Python in them, such as that of an uncloned submodule."""
    folders = spec.submodule_search_locations
    return spec.origin is None and folders is not None and not any(any(Path(each).rglob("*.py")) for each in folders)


def copies_near(starts: Iterable[str], folders: Iterable[str], name: str) -> list[Path]:
    """The nearest different files of this module that lie beside a `setup.py`, in the projects of these folders."""
    for folder in (each for start in starts for each in _up_to_root(Path(start).absolute())):
        files = sorted(file for pattern in folders for file in folder.glob(f"{pattern}/{name}.py"))
        ours = [
            file
            for file in files
            if os.path.exists(file.with_name("setup.py"))
            and (file.parents[1] == folder or not os.path.exists(file.parents[1] / ".git"))  # or is another project's
        ]
        if ours:
            return list({file.read_bytes(): file for file in ours}.values())
    return []


def _up_to_root(start: Path) -> list[Path]:
    """A project ends at its repository's root or, if it has none, at the working directory."""
    folders = [start, *start.parents][:-1]
    roots = [each for each in folders if os.path.exists(each / ".git")]
    roots += [each for each in folders if each == Path.cwd()]
    return folders[: folders.index(roots[0]) + 1] if roots else folders[:1]


def _words(value: object) -> Iterator[str]:
    if isinstance(value, list):
        for each in value:
            is_docstring = isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant)
            yield from () if is_docstring else _words(each)
    elif isinstance(value, ast.AST):
        yield type(value).__name__
        for field, content in sorted(ast.iter_fields(value)):
            if content is not None and content != []:  # new versions add fields
                yield from (field, "(", *_words(content), ")")
    else:
        yield ascii(value)
