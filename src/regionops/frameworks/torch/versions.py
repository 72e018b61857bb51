"""What differs between the supported releases of PyTorch. Importing this refuses an older one."""

from collections.abc import Callable

import torch
from torch import Tensor

from regionops.frameworks.releases import check_floor, release_of

check_floor("PyTorch", torch.__version__, "2.5")


def lacking(feature: str, first: str) -> str | None:
    """Why a feature that came with this release cannot be used, if it cannot."""
    if release_of(torch.__version__) >= release_of(first):
        return None
    return f"{feature} needs PyTorch {first} or later, and {torch.__version__} is installed"


ONNX_UNAVAILABLE_REASON = lacking("export to ONNX", "2.8")


def _any_requires_grad(*tensors: Tensor) -> bool:
    for tensor in tensors:  # noqa: SIM110  (`any` takes twice as long)
        if tensor.requires_grad:
            return True
    return False


def _unwrap(tensor: Tensor) -> Tensor:
    """The plain tensor inside the wrappers of `torch.func`."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


any_requires_grad: Callable[..., bool] = getattr(torch._C, "_any_requires_grad", _any_requires_grad)
unwrap: Callable[[Tensor], Tensor] = getattr(torch.func, "debug_unwrap", _unwrap)
