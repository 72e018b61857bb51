"""Fixtures for the tests of `install()`."""

import sys

import pytest

from tests.compat.checkouts import write


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """Writes files into a folder on the path. Afterwards all is as if they and `install()` had never been."""
    roots = {"dcn_v2", "DCNv2", "DCNv2_latest", "prroi_pool", "PreciseRoIPooling", "roi_pooling_layer", "lib", "ltr"}
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))

    def add(files):
        write(tmp_path, files)
        roots.update(path.split("/")[0].removesuffix(".py") for path in files)
        monkeypatch.syspath_prepend(tmp_path)

    yield add
    for name in [name for name in sys.modules if name.split(".")[0] in roots]:
        del sys.modules[name]
