"""What takes the place of each way to write the attention with `grid_sample`, and which calls it leaves alone."""

import functools
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from regionops.compat._devices import has_kernels
from regionops.compat._redirect import Redirect, exports_onnx
from regionops.frameworks.settings import host_unavailable_reason, resolve_backend
from regionops.frameworks.torch.versions import is_in_export
from regionops.ops.ms_deform_attn.api import attend, attention_options
from regionops.ops.ms_deform_attn.shapes import NAME

Shapes = Tensor | Sequence[Sequence[int]]

_BILINEAR = attention_options(NAME, None, "bilinear", like_grid_sample=True)


def level_axis(value: Tensor, shapes: Shapes, locations: Tensor, weights: Tensor) -> Tensor:
    """Deformable DETR's function, whose samples have one axis for the level and one for the point."""
    output: Tensor = attend(_BILINEAR, value, shapes, locations, weights, None)
    return output


def merged_axes(value: Tensor, shapes: Shapes, locations: Tensor, weights: Tensor) -> Tensor:
    """The same with those two axes merged."""
    sizes = len(shapes), -1
    return level_axis(value, shapes, locations.unflatten(3, sizes), weights.unflatten(3, sizes))


def unequal_points(
    value: Tensor, shapes: Shapes, locations: Tensor, weights: Tensor, points_per_level: Sequence[int], method: str
) -> Tensor:
    """RT-DETRv2's function."""
    mode = "bilinear" if method == "default" else method
    options = attention_options(NAME, points_per_level, mode, like_grid_sample=True)
    output: Tensor = attend(options, value, shapes, locations, weights, None)
    # Autocast runs `grid_sample` in float32. D-FINE has no projection next, which would make the type immaterial.
    is_widened = mode == "bilinear" and torch.is_autocast_enabled(value.device.type)
    return output.to(torch.promote_types(output.dtype, torch.float32 if is_widened else weights.dtype))


def module_forward(
    module: object,
    value: Tensor,
    shapes: Tensor | None,
    shapes_list: Shapes,
    level_start_index: object,
    locations: Tensor,
    weights: Tensor,
    im2col_step: object,
) -> Tensor:
    """The method of transformers' `MultiScaleDeformableAttention`. The tensor of shapes saves a copy to the GPU."""
    if isinstance(shapes, Tensor) and shapes.device == value.device:
        return level_axis(value, shapes, locations, weights)
    return level_axis(value, shapes_list, locations, weights)


_BY_NAME: dict[str, Callable[..., Tensor]] = {
    each.__name__: each for each in (level_axis, merged_axes, unequal_points, module_forward)
}


def redirect(function: FunctionType, replacement: str) -> Redirect:
    accepts = _suits_method if _BY_NAME[replacement] is module_forward else _suits
    return Redirect(function, _BY_NAME[replacement], accepts, lambda: False)


def steered(function: Callable[..., Tensor], replacement: str, *arguments: Any) -> Tensor:
    """What a checkout's edited code calls where it would have bypassed its extension."""
    return (_BY_NAME[replacement] if _suits(*arguments) else function)(*arguments)


def _suits(value: object, *_: object) -> bool:
    """Whatever is traced or exported keeps `grid_sample`, so that converters know it and it loads without us."""
    if not isinstance(value, Tensor) or torch.jit.is_tracing() or exports_onnx():
        return False
    if torch.compiler.is_compiling() and is_in_export():
        return False
    return has_kernels(value, "deformable attention by grid_sample")


def _suits_method(module: object, value: object, *_: object) -> bool:
    return _suits(value)


@functools.cache
def warm_up() -> None:
    """Compile or load the CPU's forward kernel for RT-DETR: 8 heads of 32 channels, and 3 levels of 4 points."""
    if resolve_backend("patch", None) != "portable" and not host_unavailable_reason():
        value, locations = np.zeros((1, 3, 8, 32), np.float32), np.zeros((1, 1, 8, 3, 4, 2), np.float32)
        attend(_BILINEAR, value, [(1, 1)] * 3, locations, locations[..., 0].copy(), None)
