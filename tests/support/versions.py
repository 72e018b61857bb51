"""What the tests need that differs between the supported releases. Asking imports no framework."""

import importlib.metadata

import numpy as np
import pytest

from regionops.frameworks.releases import release_of


def is_older(package, release):
    """False for a package that is not installed, whose tests are left out by their marker."""
    return any(
        release_of(each.version) < release_of(release) for each in importlib.metadata.distributions(name=package)
    )


def since(package, release, feature):
    """A mark that skips a test on older releases."""
    return pytest.mark.skipif(is_older(package, release), reason=f"{feature} needs {package} {release}")


byte_bounds = np.byte_bounds if is_older("numpy", "2") else np.lib.array_utils.byte_bounds
