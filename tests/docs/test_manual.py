"""Every Python example in the manual runs, the API reference is complete, and the site has what the pages link to."""

import doctest
import importlib
import inspect
import pkgutil
import re

import pytest

import regionops
import regionops.compat
from tests.support.marks import needing, only
from tests.support.paths import ROOT


def marks_of(code):
    return [getattr(pytest.mark, name) for name in ("jax", "tensorflow", "keras", "onnx") if name in code]


EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}-{code.split()[1]}", marks=marks_of(code))
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL), 1)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example(code):
    exec(code, {})


@pytest.mark.parametrize("framework", [needing("jax"), needing("tensorflow")])
@only(framework=["jax"])
def test_the_readme_needs_only_one_framework(fresh_process, framework):
    (code,) = re.findall(rf"```python\n(import {framework}.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    blocked = dict.fromkeys({"torch", "jax", "tensorflow"} - {framework})
    script = f"import sys, numpy\nsys.modules.update({blocked})\n{code}print(round(numpy.sum(gradient, dtype=float)))"
    assert fresh_process(script) == str(7 * 7 * 256)


def exports(package):
    """Read from the source, so that collecting the tests loads no framework."""
    source = ROOT.joinpath("src", *package.split("."), "__init__.py").read_text("utf-8")
    return [f"{package}.{name}" for name in re.findall(r'"(\w+)"', re.search(r"__all__ = \[(.*?)\]", source, re.S)[1])]


def public(path):
    package, _, name = path.rpartition(".")
    return getattr(importlib.import_module(package), name)


def section(documented, title):
    """The lines under a heading of a Google-style docstring."""
    found = re.search(rf"^{title}:\n((?:    .*\n?)+)", inspect.cleandoc(documented.__doc__), re.M)
    return found[1] if found else ""


def entries(documented, title):
    return re.findall(r"^    \*{0,2}(\w+)(?: \(.*?\))?: ", section(documented, title), re.M)


def arguments(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


FUNCTIONS, MODULES, LAYERS = exports("regionops"), exports("regionops.torch"), exports("regionops.keras")
CLASSES = [*MODULES, *(pytest.param(path, marks=pytest.mark.keras) for path in LAYERS)]
STAND_INS = [
    f"regionops.compat.{module.name}"
    for module in pkgutil.iter_modules(regionops.compat.__path__)
    if not module.name.startswith("_")
]
PUBLIC = [*FUNCTIONS, *MODULES, *LAYERS, *exports("regionops.compat"), *STAND_INS]
REFERENCE = re.findall(
    r"^::: (\S+)", "".join(page.read_text("utf-8") for page in ROOT.glob("docs/reference/*.md")), re.M
)
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]


def test_every_public_name_is_in_the_reference():
    # A package that exports nothing is shown by its modules.
    shown = {*REFERENCE, *(path.rpartition(".")[0] for path in REFERENCE)}
    assert [path for path in PUBLIC if path not in shown] == []


def test_every_named_tuple_is_in_the_reference():
    files = [*ROOT.glob("src/regionops/ops/*/api.py"), *ROOT.glob("src/regionops/keras/*.py")]
    tuples = [
        ".".join([*file.relative_to(ROOT / "src").with_suffix("").parts, name])
        for file in files
        for name in re.findall(r"^class ([A-Z]\w*)\(NamedTuple", file.read_text("utf-8"), re.M)
    ]
    assert tuples and [path for path in tuples if path not in REFERENCE] == []


def test_every_public_name_is_in_the_overview():
    listed = re.findall(r"`(\w+)(?:\(\))?`", (ROOT / "docs/api.md").read_text("utf-8"))
    assert [path for path in PUBLIC if path.rpartition(".")[2] not in listed] == []


@pytest.mark.parametrize("path", [*FUNCTIONS, *CLASSES])
def test_each_docstring_describes_the_arguments(path):
    documented = public(path)
    assert entries(documented, "Args") == arguments(documented.__init__ if inspect.isclass(documented) else documented)


@pytest.mark.parametrize("path", CLASSES)
def test_each_class_gives_the_shapes_of_a_call(path):
    documented = public(path)
    call = documented.forward if path in MODULES else documented.call
    assert re.findall(r"^    - `?(\w+)`?: ", section(documented, "Shape"), re.M) == [*arguments(call), "Output"]


@pytest.mark.parametrize("path", [*FUNCTIONS, *CLASSES])
def test_the_example_in_each_docstring(path):
    """With no names given, so that the example also runs where a reader pastes it."""
    example = doctest.DocTestParser().get_doctest(section(public(path), "Examples"), {}, path, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


def test_the_navigation_has_every_page():
    listed = re.findall(r"^ +- .*: (\S+\.md)$", (ROOT / "mkdocs.yml").read_text("utf-8"), re.M)
    assert sorted(listed) == sorted(page.relative_to(ROOT).as_posix() for page in PAGES)


def test_linked_files_are_on_the_site():
    """`make docs` checks the links to pages and images, but not those to other files."""
    (copied,) = re.findall(r"cp -R (.*) build/manual", (ROOT / "Makefile").read_text("utf-8"))

    def is_on_the_site(file):
        return file.is_file() and any(file.is_relative_to(ROOT.resolve() / name) for name in copied.split())

    broken = [
        f"{page.name}: {target}"
        for page in PAGES
        for target in re.findall(r"\]\(([^)#:]+)[)#]", re.sub(r"(?s)```.*?```|`.*?`", "", page.read_text("utf-8")))
        if not is_on_the_site((page.parent / target).resolve())
    ]
    assert broken == []
