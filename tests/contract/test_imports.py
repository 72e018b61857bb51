"""The direction of imports, as docs/architecture.md draws it."""

import ast
import graphlib
from pathlib import Path

import pytest

import regionops

SOURCE = Path(regionops.__file__).parent
FILES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE.rglob("*.py")
}
FAMILIES = sorted(path.parent.name for path in SOURCE.glob("ops/*/api.py"))

LAYERS = ["runtime", "core", "frameworks", "ops.common", "ops"]
"""Lowest first. Everything else lies above them."""
BETWEEN_FAMILIES = {("proposal", "nms"), ("ps_roi_pool", "roi_align")}
OPEN_MODULES = {"api", "shapes", "op", "warmup"}
"""Of a family, to the packages above it."""


def imports_of(module, *, at_run_time=True):
    """The modules of this package that one imports, with or without those in functions and for the type checker."""
    tree = ast.parse(FILES[module].read_text(encoding="utf-8"))
    names = set()
    for node in ast.walk(tree) if at_run_time else tree.body:
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module}: the kernel cache can follow only absolute imports"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                names.add(submodule if submodule.removeprefix("regionops.") in FILES else node.module)
    return {name.partition(".")[2] or "__init__" for name in names if name.split(".")[0] == "regionops"}


def layer_of(module):
    return next((level for level, name in enumerate(LAYERS) if f"{module}.".startswith(f"{name}.")), len(LAYERS))


def family_of(module):
    package, _, rest = module.partition(".")
    name = rest.partition(".")[0]
    return name if package == "ops" and name in FAMILIES else None


def is_allowed(module, imported):
    own, other = family_of(module), family_of(imported)
    if own and other:
        return own == other or (own, other) in BETWEEN_FAMILIES
    if other and layer_of(module) == len(LAYERS):
        return imported.removeprefix(f"ops.{other}.") in OPEN_MODULES
    return layer_of(imported) <= layer_of(module)


def test_imports_point_downwards():
    pairs = [(module, imported) for module in FILES for imported in imports_of(module)]
    assert len(pairs) > len(FILES)
    assert [pair for pair in pairs if not is_allowed(*pair)] == []


def test_there_is_no_import_cycle():
    sorter = graphlib.TopologicalSorter({module: imports_of(module, at_run_time=False) for module in FILES})
    assert set(sorter.static_order()) == set(FILES)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_has_the_same_files(family):
    modules = {module.removeprefix(f"ops.{family}.") for module in FILES if family_of(module) == family}
    assert {*OPEN_MODULES, "portable", "cpu.forward", "cuda.forward"} <= modules
    has_gradients = "core.op" in imports_of(f"ops.{family}.op")
    for backend in "cpu", "cuda":
        assert any(module.startswith(f"{backend}.backward") for module in modules) == has_gradients
