"""What `patch` puts in the place of torchvision's functions, and which calls it leaves to them."""

import importlib
import math
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.ops import poolers

from regionops.compat._devices import has_kernels
from regionops.compat._redirect import Redirect, exports_onnx
from regionops.compat.torchvision import _functions, _proposals, _pyramid
from regionops.compat.torchvision._iou_redirects import iou_redirects
from regionops.compat.torchvision._layout import OPERATORS, has_own_methods
from regionops.compat.torchvision._warmup import visible_capabilities
from regionops.frameworks.settings import host_unavailable_reason
from regionops.runtime.cuda import targets


def redirects() -> list[Redirect]:
    functions = {name: getattr(importlib.import_module(f"torchvision.{module}"), name) for module, name in OPERATORS}
    return [
        *(Redirect(function, getattr(_functions, name), _suits, _suits_script) for name, function in functions.items()),
        Redirect(poolers._multiscale_roi_align, _multiscale_roi_align, _suits_pyramid, _suits_script),
        Redirect(poolers._infer_scale, _infer_scale, _always, _always),
        # TorchScript compiles a class once, and cannot ask a network what it overrides.
        Redirect(RegionProposalNetwork.forward, _proposals.forward, _suits_network, None),
        *iou_redirects(),
    ]


def _suits(first: object, *_: object) -> bool:
    """torchvision keeps quantized tensors, its own export to ONNX, and devices where we have only the portable path."""
    if not isinstance(first, Tensor):
        return True  # `torch.fx`'s proxy, or a mistake that the stand-in will name
    return not first.is_quantized and not exports_onnx() and has_kernels(first, "torchvision's GPU kernels")


def _suits_script() -> bool:
    """A script cannot choose for each call, so it keeps torchvision's operators unless every device has kernels."""
    if exports_onnx() or torch.version.hip or torch.backends.mps.is_available() or torch.xpu.is_available():
        return False
    return not host_unavailable_reason() and not any(map(targets.unavailable_reason, visible_capabilities()))


def _always(*_: object) -> bool:
    return True


def _infer_scale(feature: Tensor, original_size: list[int]) -> float:
    return math.ldexp(1.0, -_pyramid.level_of(feature, original_size[0], original_size[1]))


def _suits_pyramid(maps: list[Tensor], *arguments: Any) -> bool:
    mapper = arguments[-1]
    return len(maps) > 0 and _suits(maps[0]) and has_own_methods(mapper, "LevelMapper", "__call__")


def _suits_network(network: Any, images: Any, features: dict[str, Tensor], targets: object) -> bool:
    return all(map(_suits, features.values())) and _proposals.can_fuse(network)


def _multiscale_roi_align(
    x_filtered: list[Tensor],
    boxes: list[Tensor],
    output_size: list[int],
    sampling_ratio: int,
    scales: list[float] | None,
    mapper: poolers.LevelMapper | None,
) -> Tensor:
    if scales is None or mapper is None:
        raise ValueError("MultiScaleRoIAlign: scales and map_levels must be set before pooling, got None")
    ours = _pyramid.LevelMapper(mapper.k_min, mapper.k_max, mapper.s0, mapper.lvl0, mapper.eps)
    return _pyramid.pool(x_filtered, boxes, output_size, sampling_ratio, scales, ours)
