"""What is installed, found out without importing it."""

import functools
import importlib.metadata
import importlib.util

_DEMO_PACKAGES = {"skimage": "scikit-image", "matplotlib": "matplotlib", "PIL": "pillow"}

# One module may come under several names, such as tensorflow and tensorflow-cpu.
_distributions = functools.cache(importlib.metadata.packages_distributions)


def is_installed(module: str) -> bool:
    spec = importlib.util.find_spec(module)
    # A bare folder of that name, as an uninstall may leave behind, has no origin.
    return spec is not None and spec.origin is not None


def version(module: str) -> str:
    if not is_installed(module):
        return "not installed"
    try:  # Python 3.10 does not find every distribution by its module
        return importlib.metadata.version(_distributions().get(module, [module])[0])
    except importlib.metadata.PackageNotFoundError:
        return "unknown version"


def demo_obstacle() -> str | None:
    """Why the demo cannot run, and how to mend it."""
    missing = [package for module, package in _DEMO_PACKAGES.items() if not is_installed(module)]
    if not missing:
        return None
    return f"the 'demo' extra is missing; add it with: pip install {' '.join(missing)}"
