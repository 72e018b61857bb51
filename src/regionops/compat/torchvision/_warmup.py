"""Getting NMS ready before the patch takes effect.

Callers time it: ultralytics drops the rest of a batch once NMS has taken two seconds, which is less than compiling it.
"""

import contextlib
import os

import numpy as np
import torch

import regionops
from regionops.frameworks.precompile import compile_for_gpu
from regionops.frameworks.settings import host_unavailable_reason, resolve_backend
from regionops.ops.nms.op import UPRIGHT
from regionops.ops.nms.shapes import CLASS_TYPES, GEOMETRY_TYPES, NmsOptions
from regionops.runtime.cuda import targets
from regionops.runtime.cuda.lowering import KernelError
from regionops.runtime.spec import Spec


def warm_up_nms() -> None:
    """Compile or load every kernel that `nms` and `batched_nms` can need in this process. CUDA is not initialised."""
    if resolve_backend("patch", None) == "portable":
        return
    capabilities = [each for each in visible_capabilities() if targets.unavailable_reason(each) is None]
    for dtype in GEOMETRY_TYPES:  # all other types are converted to these
        if not host_unavailable_reason():
            regionops.nms(np.zeros((2, 4), dtype), np.zeros(2, dtype), 0.5)  # `batched_nms` has the same CPU kernels
        for capability in capabilities:
            with contextlib.suppress(KernelError):  # a call that needs the kernel will say so
                _compile_for_gpu(dtype, capability)


def visible_capabilities() -> list[int]:
    """Those of the NVIDIA GPUs that PyTorch may come to use."""
    are_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return [] if are_hidden or torch.version.cuda is None else targets.capabilities()


def _compile_for_gpu(dtype: str, capability: int) -> None:
    options, boxes, scores = NmsOptions(0.5, None, None, 0), Spec((2, 4), dtype), Spec((2,), dtype)
    compile_for_gpu(capability, UPRIGHT.plain, options, [boxes, scores])
    for class_type in CLASS_TYPES:
        compile_for_gpu(capability, UPRIGHT.batched, options, [boxes, scores, Spec((2,), class_type)])
