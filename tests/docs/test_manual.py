"""Every Python example in the manual runs."""

import doctest
import inspect
import re

import pytest

import regionops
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


@pytest.mark.parametrize("name", regionops.__all__)
def test_the_example_in_each_docstring(name):
    (example,) = doctest.DocTestFinder().find(getattr(regionops, name), globs=vars(regionops).copy())
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


@pytest.mark.parametrize("name", regionops.__all__)
def test_the_reference_has_each_functions_arguments(name):
    (row,) = re.findall(rf"\| \[`{name}`\].*`\(.*", (ROOT / "docs/api.md").read_text(encoding="utf-8"))
    listed = re.findall(r"(?:`\(|, )([a-z_]\w*)(?=[,=)])", row)
    assert listed == list(inspect.signature(getattr(regionops, name)).parameters)
