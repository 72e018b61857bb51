"""Where a patch takes over. On a device for which we have only the portable path, a library's own code is faster."""

import torch
from torch import Tensor

from regionops.frameworks.settings import host_unavailable_reason, warn_once
from regionops.frameworks.torch.execution import unavailable_reason


def has_kernels(tensor: Tensor, otherwise: str) -> bool:
    """Whether the kernels run on its device. `otherwise` names what stays in place, for the warning on a GPU."""
    if tensor.is_cuda:
        return bool(_has_gpu_kernels(tensor.device.index, otherwise))
    return tensor.is_cpu and bool(_has_host_kernels())


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_gpu_kernels(gpu: int, otherwise: str) -> bool:
    if (reason := unavailable_reason(gpu)) and not torch.version.hip:
        warn_once(f"leaves {otherwise} in place", reason)
    return reason is None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_host_kernels() -> bool:
    return host_unavailable_reason() is None
