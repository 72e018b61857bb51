"""Every Python example in the manual runs."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}-{code.split()[1]}")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL), 1)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example(code):
    exec(code, {})


@pytest.mark.parametrize("framework", ["jax", "tensorflow"])
def test_the_readme_needs_only_one_framework(fresh_process, framework):
    (code,) = re.findall(rf"```python\n(import {framework}.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    blocked = dict.fromkeys({"torch", "jax", "tensorflow"} - {framework})
    script = f"import sys, numpy\nsys.modules.update({blocked})\n{code}print(round(numpy.sum(gradient, dtype=float)))"
    assert fresh_process(script) == str(7 * 7 * 256)
