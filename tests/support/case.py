"""What a family tells the tests of every operator, and how they find it."""

import importlib
from pathlib import Path

OPS = Path(__file__).parents[1] / "ops"


def collect(name, module="cases"):
    """The entries of the list with this name in each family's module, where there is one."""
    families = sorted(path.parent.name for path in OPS.glob(f"*/{module}.py") if path.parent.name != "common")
    modules = [importlib.import_module(f"tests.ops.{family}.{module}") for family in families]
    return [entry for each in modules for entry in getattr(each, name, ())]
