"""The functions. Python calls our public ones, which skip the dispatcher, and TorchScript the registered operators."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import torch
from torch import Tensor

import regionops
import regionops.torch  # registers the operators, which TorchScript looks up as it compiles
from regionops.compat.torchvision._arguments import as_geometry, as_rois, for_every_image, overlap_limit, widened
from regionops.compat.torchvision._fx import fx_leaf
from regionops.ops.common.arguments import number

if TYPE_CHECKING:
    Side = TypeVar("Side")
    BroadcastingList2: TypeAlias = Side | Sequence[Side]
else:
    from torch.jit.annotations import BroadcastingList2


@fx_leaf
def roi_align(
    input: Tensor,
    boxes: Tensor | list[Tensor],
    output_size: BroadcastingList2[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """`torchvision.ops.roi_align`. See `regionops.roi_align`."""
    if not torch.jit.is_scripting():
        boxes = for_every_image(boxes, input)
        return regionops.roi_align(input, boxes, output_size, spatial_scale, sampling_ratio, aligned)
    height, width = output_size  # type: ignore[misc]
    return torch.ops.regionops.roi_align(
        input, as_rois(boxes, input), height, width, spatial_scale, "NCHW", sampling_ratio, aligned, False, "auto"
    )


@fx_leaf
def roi_pool(
    input: Tensor, boxes: Tensor | list[Tensor], output_size: BroadcastingList2[int], spatial_scale: float = 1.0
) -> Tensor:
    """`torchvision.ops.roi_pool`. See `regionops.roi_pool`."""
    if not torch.jit.is_scripting():
        return regionops.roi_pool(input, for_every_image(boxes, input), output_size, spatial_scale)
    height, width = output_size  # type: ignore[misc]
    return torch.ops.regionops.roi_pool(input, as_rois(boxes, input), height, width, spatial_scale, "NCHW", "auto")


@fx_leaf
def ps_roi_align(
    input: Tensor,
    boxes: Tensor | list[Tensor],
    output_size: BroadcastingList2[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
) -> Tensor:
    """`torchvision.ops.ps_roi_align`. See `regionops.ps_roi_align`."""
    if not torch.jit.is_scripting():
        return regionops.ps_roi_align(input, for_every_image(boxes, input), output_size, spatial_scale, sampling_ratio)
    height, width = output_size  # type: ignore[misc]
    return torch.ops.regionops.ps_roi_align(
        input, as_rois(boxes, input), height, width, spatial_scale, "NCHW", sampling_ratio, "auto"
    )


@fx_leaf
def ps_roi_pool(
    input: Tensor, boxes: Tensor | list[Tensor], output_size: BroadcastingList2[int], spatial_scale: float = 1.0
) -> Tensor:
    """`torchvision.ops.ps_roi_pool`. See `regionops.ps_roi_pool`."""
    if not torch.jit.is_scripting():
        return regionops.ps_roi_pool(input, for_every_image(boxes, input), output_size, spatial_scale)
    height, width = output_size  # type: ignore[misc]
    return torch.ops.regionops.ps_roi_pool(input, as_rois(boxes, input), height, width, spatial_scale, "NCHW", "auto")


@fx_leaf
def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """`torchvision.ops.nms`, whose threshold is not rounded to float32 on the CPU. See `regionops.nms`."""
    if not torch.jit.is_scripting():
        return regionops.nms(boxes, scores, _checked_limit("nms", iou_threshold, boxes))
    limit = overlap_limit(iou_threshold, boxes)
    kept, count = torch.ops.regionops.nms(widened(boxes), widened(scores), limit, None, None, 0, "auto")
    return kept[: int(count)]


@fx_leaf
def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """`torchvision.ops.batched_nms`, whose threshold works as in `nms` here. See `regionops.batched_nms`."""
    if isinstance(boxes, Tensor) and boxes.dim() == 1 and boxes.numel() == 0:  # `torch.tensor` of an empty list
        return torch.empty(0, dtype=torch.int64, device=boxes.device)
    if not torch.jit.is_scripting():
        idxs = idxs.long() if isinstance(idxs, Tensor) and idxs.dtype == torch.bool else idxs
        return regionops.batched_nms(boxes, scores, idxs, _checked_limit("batched_nms", iou_threshold, boxes))
    limit = overlap_limit(iou_threshold, boxes)
    classes = widened(idxs) if idxs.is_floating_point() else idxs.long()
    kept, count = torch.ops.regionops.batched_nms(
        widened(boxes), widened(scores), classes, limit, None, None, 0, "auto"
    )
    return kept[: int(count)]


def _checked_limit(operator: str, iou_threshold: object, boxes: object) -> float:
    if not isinstance(boxes, Tensor):
        raise TypeError(f"{operator}: boxes must be a PyTorch tensor, got {type(boxes).__name__}")
    return overlap_limit(number(operator, "iou_threshold", iou_threshold), boxes)


@fx_leaf
def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: tuple[int, int] = (1, 1),
    padding: tuple[int, int] = (0, 0),
    dilation: tuple[int, int] = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """`torchvision.ops.deform_conv2d`, whose result is always contiguous and of the type of `input`.

    See `regionops.deform_conv2d`.
    """
    if not torch.jit.is_scripting():
        result = regionops.deform_conv2d(input, offset, weight, bias, stride, padding, dilation, mask).contiguous()
        return result if result.dtype == input.dtype else result.to(input.dtype)
    absent = input.new_empty(0)
    return torch.ops.regionops.deform_conv2d(
        input,
        as_geometry(offset, input),
        weight.to(input.dtype),
        absent if bias is None else bias.to(input.dtype),
        absent if mask is None else as_geometry(mask, input),
        *stride,
        *padding,
        *dilation,
        "NCHW",
        True,
        "auto",
    ).contiguous()
