"""What mmcv prints about its build."""

import regionops


def get_compiler_version() -> str:
    return f"none (regionops {regionops.__version__})"


def get_compiling_cuda_version() -> str:
    """What a build of mmcv without CUDA says, since no toolkit is involved."""
    return "not available"
