"""mypy catches the mistakes that one makes in wiring up an operator."""

import importlib.util
import re
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

# By file: the text to replace, what replaces it, and the error that must follow.
MISTAKES = {
    "op.py": [
        ("cpu.backward.backward,", "cpu.backward.backwards,", 'Module has no attribute "backwards"'),
        ("cuda.forward.forward,", "cpu.forward.forward,", 'Argument "cuda" to "Primitive" has incompatible type'),
        ("y.argmax", "y.winners", '"OutputsWithArgmax[Any]" has no attribute "winners"'),
        ("BACKWARD, ctx.options,", "BACKWARD, ctx.specs,", '"call" of "Context"'),
    ],
    "api.py": [("(ROI_POOL, options, backend,", "(ROI_POOL, (7, 7), backend,", '"apply" of "Framework"')],
    "portable.py": [("options.pooled_height", "options.pooled_hieght", 'has no attribute "pooled_hieght"')],
    "cuda/backward.py": [("grid.supports,", "grid.index,", 'incompatible type "TileIndex"; expected "Supports"')],
}


@pytest.mark.jax
@pytest.mark.triton
@pytest.mark.skipif(not importlib.util.find_spec("mypy"), reason="needs mypy")
def test_planted_mistakes_are_errors(tmp_path):
    """One run, in which changed copies shadow the files. The cache is that of the plain run, so only these are new."""
    shadows = []
    for number, (name, mistakes) in enumerate(MISTAKES.items()):
        path = ROOT / "src/regionops/ops/roi_pool" / name
        source = path.read_text(encoding="utf-8")
        for old, new, _ in mistakes:
            assert old in source, (name, old)
            source = source.replace(old, new, 1)
        (copy := tmp_path / f"{number}.py").write_text(source, encoding="utf-8")
        shadows += "--shadow-file", str(path.relative_to(ROOT)), str(copy)
    printed = subprocess.run([sys.executable, "-m", "mypy", *shadows], cwd=ROOT, capture_output=True, text=True).stdout
    for name, mistakes in MISTAKES.items():
        for _, _, error in mistakes:
            assert re.search(rf"roi_pool/{name}:\d+: error: .*{re.escape(error)}", printed), (error, printed)
