"""Bundle the whole library, but of the frameworks only those that the program imports for itself."""

import ast
from collections.abc import Iterator
from importlib.metadata import packages_distributions
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).parents[1]
_SOURCES = {
    ".".join(path.relative_to(_PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(_PACKAGE.rglob("*.py"))
    if path.relative_to(_PACKAGE).parts[0] not in ("cli", "_pyinstaller", "__main__.py")
}

# Backends and stand-ins are imported by name, and the kernel cache hashes modules that are not imported at all.
hiddenimports = list(_SOURCES)
excludedimports = ["jax", "keras", "tensorflow", "torch", "torchvision", "triton"]
# Triton compiles a kernel from its source file.
module_collection_mode = "pyz+py"
# `hook` cannot tell a module from any other imported name, and Triton need not be installed.
warn_on_missing_hiddenimports = False


def hook(api: Any) -> None:
    """PyInstaller calls this once the program's own imports are known."""
    from PyInstaller.utils.hooks import copy_metadata

    def is_found(name: str) -> bool:
        return getattr(api.module_graph.find_node(name), "filename", None) is not None

    names = imports_for(set(filter(is_found, excludedimports)))
    api.add_imports(*names)
    if "triton" in names:  # it finds its backends through entry points
        for distribution in set(packages_distributions().get("triton", [])):
            api.add_datas(copy_metadata(distribution))


def imports_for(frameworks: set[str]) -> list[str]:
    """What we import of these, and of Triton if they can use it."""
    if frameworks & {"jax", "tensorflow", "torch"}:
        frameworks = frameworks | {"triton"}
    return sorted({name for name in _imported_names() if name.partition(".")[0] in frameworks})


def _imported_names() -> Iterator[str]:
    for path in _SOURCES.values():
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module:
                yield node.module
                yield from (f"{node.module}.{alias.name}" for alias in node.names)
