"""What mmcv and detectron2 log as the compiler of their extensions."""

import regionops


def get_compiler_version() -> str:
    """In the place of a compiler's name and version, that there was none."""
    return f"none (regionops {regionops.__version__})"
