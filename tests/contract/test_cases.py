"""The families' cases leave out no operator and no module."""

import regionops
import regionops.torch
from tests.support.case import collect


def test_every_public_function_has_a_case():
    names = [case.name for case in collect("CASES")]
    assert len(set(names)) == len(names)
    assert not set(regionops.__all__) - set(names), "add one to the family's cases.py"


def test_every_pytorch_module_has_a_case():
    assert sorted(module.name for module in collect("MODULES")) == sorted(regionops.torch.__all__)
