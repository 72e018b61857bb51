"""What mmcv prints about its build."""


def get_compiling_cuda_version() -> str:
    """What a build of mmcv without CUDA says, since no toolkit is involved."""
    return "not available"
