"""What the tests need that differs between the supported releases. Asking imports no framework."""

import importlib.metadata
import sys

import numpy as np
import pytest

from regionops.frameworks.releases import release_of

tomllib = importlib.import_module("tomllib" if sys.version_info >= (3, 11) else "tomli")  # pytest brings the latter


def is_older(package, release):
    """False for a package that is not installed, whose tests are left out by their marker."""
    return any(
        release_of(each.version) < release_of(release) for each in importlib.metadata.distributions(name=package)
    )


def since(package, release, feature):
    """A mark that skips a test on older releases."""
    return pytest.mark.skipif(is_older(package, release), reason=f"{feature} needs {package} {release}")


def before(package, release):
    """A mark for a test of what happens on older releases."""
    return pytest.mark.skipif(not is_older(package, release), reason=f"for {package} before {release}")


byte_bounds = np.byte_bounds if is_older("numpy", "2") else np.lib.array_utils.byte_bounds


def enable_x64(is_on):
    import jax.experimental

    return (jax.experimental.enable_x64 if is_older("jax", "0.8") else jax.enable_x64)(is_on)


def set_mesh(mesh):
    import jax

    return (jax.set_mesh if hasattr(jax, "set_mesh") else jax.sharding.use_mesh)(mesh)


def stop_listening_to_jax(listener):
    from jax._src import monitoring

    if hasattr(monitoring, "unregister_event_duration_listener"):
        monitoring.unregister_event_duration_listener(listener)
    else:
        monitoring._unregister_event_duration_listener_by_callback(listener)


def free_size():
    """For an axis that `torch.export` must not fix."""
    from torch.export import Dim

    return Dim.AUTO if is_older("torch", "2.6") else Dim.DYNAMIC
