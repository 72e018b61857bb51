"""Marks that tests share. `tests/conftest.py` says what `only` does."""

import os
import sys

import pytest

only = pytest.mark.only
slow_in_the_interpreter = only("triton-interpreter", engine=[])
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits, /proc or a safe fork")
on_posix = pytest.mark.skipif(os.name != "posix", reason="needs signals, a shell or /dev/null")


def needing(framework):
    """A framework's name as a parameter that has its marker."""
    return pytest.param(framework, marks=getattr(pytest.mark, framework))
