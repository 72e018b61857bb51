"""Getting NMS ready before the patch takes effect.

Callers time it: ultralytics drops the rest of a batch once NMS has taken two seconds, which is less than compiling it.
"""

import contextlib
import os

import torch
from torch import Tensor

import regionops
from regionops.frameworks.settings import resolve_backend
from regionops.frameworks.torch import execution
from regionops.frameworks.torch.namespace import DTYPES
from regionops.ops.nms.kernels import BATCHED_NMS, CLASS_TYPES, GEOMETRY_TYPES, NMS, NmsOptions
from regionops.runtime.cuda import launcher, targets
from regionops.runtime.cuda.compiler import KernelError


def warm_up_nms() -> None:
    """Compile or load every kernel that `nms` and `batched_nms` can need in this process. CUDA is not initialised."""
    if resolve_backend("patch", None) == "portable":
        return
    capabilities = [each for each in visible_capabilities() if targets.obstacle(each) is None]
    for dtype in GEOMETRY_TYPES:  # all other types are converted to these
        boxes, scores = _zeros((2, 4), dtype), _zeros((2,), dtype)
        regionops.nms(boxes, scores, 0.5)  # on the CPU, `batched_nms` has the same kernels
        for capability in capabilities:
            with contextlib.suppress(KernelError):  # a call that needs the kernel will say so
                _compile_for_gpu(boxes, scores, capability)


def visible_capabilities() -> list[int]:
    """Those of the NVIDIA GPUs that PyTorch may come to use."""
    are_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return [] if are_hidden or torch.version.cuda is None else targets.capabilities()


def _compile_for_gpu(boxes: Tensor, scores: Tensor, capability: int) -> None:
    options = NmsOptions(0.5, None, None, 0)
    launcher.prepare(execution.record(NMS, options, (boxes, scores), (), capability), capability)
    for dtype in CLASS_TYPES:
        tensors = boxes, scores, _zeros((2,), dtype)
        launcher.prepare(execution.record(BATCHED_NMS, options, tensors, (), capability), capability)


def _zeros(shape: tuple[int, ...], dtype: str) -> Tensor:
    return torch.zeros(shape, dtype=DTYPES[dtype], device="cpu")
