"""Installing an extra leaves what is already installed as it is."""

import re

from tests.support.paths import ROOT
from tests.support.versions import tomllib

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]


def test_no_extra_upgrades_a_framework_or_chooses_a_build_of_tensorflow():
    requirements = {each.partition(";")[0] for extra, listed in EXTRAS.items() if extra != "demo" for each in listed}
    assert "torch" in requirements
    assert all(re.fullmatch(r"[\w-]+", each) and not each.startswith("tensorflow") for each in requirements)
