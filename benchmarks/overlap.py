"""The rows for `box_iou`, and for the operators on rotated boxes.

mmcv and detectron2 need a build. So the peer of rotated pooling is `grid_sample`. The floor of rotated NMS and pooling
is our upright operator, on the same boxes with their angles set to zero.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torchvision
from torch import Tensor

import regionops
from benchmarks.measure import Call, Row, variant_name
from benchmarks.workloads import Workload

FLOAT32, FLOAT16 = torch.float32, torch.float16
IMAGE_SIDE = 1024
POOLING = Workload((2, 256, 256, 256), 4, 1024, (16, 112), 7, sampling_ratio=2)

FIRST_CALLS = {
    "box_iou": "trained(9, 4), trained(9, 4)",
    "box_iou_rotated": "trained(9, 5), trained(9, 5)",
    "nms_rotated": "boxes, boxes[:, 0], 0.5",
    "roi_align_rotated": "maps, boxes[:, [0, 3, 3, 3, 3, 1]], 7",
}


def rows(device: str) -> Iterator[Callable[[], Row]]:
    for sizes in (200_000, 100), (100, 200_000):
        yield partial(_upright_row, "box_iou", sizes, device)
    yield partial(_loss_row, "box_iou", device)
    for sizes in (196_416 if device == "cuda" else 20_000, 100), (2000, 2000):
        yield partial(_rotated_row, "box_iou_rotated", sizes, device)
    for count in 2000, 12_000:
        yield partial(_nms_row, "nms_rotated", count, device)
    variants = [(FLOAT32, False), (FLOAT32, True), *([(FLOAT16, True)] if device == "cuda" else [])]
    for passes in "forward", "backward":
        for dtype, channels_last in variants:
            yield partial(_pooling_row, "roi_align_rotated", dtype, channels_last, passes, device)


def rotated_boxes(count: int, sides: tuple[int, int], seed: int, device: str) -> Tensor:
    """Anywhere in the image, at any angle. The square root of the area and the aspect, up to 5, are log-uniform."""
    uniform = torch.rand(5, count, generator=torch.Generator().manual_seed(seed))
    side, stretch = sides[0] * (sides[1] / sides[0]) ** uniform[2], 5 ** (uniform[3] / 2)
    columns = *(IMAGE_SIDE * uniform[:2]), side * stretch, side / stretch, math.pi * (2 * uniform[4] - 1)
    return torch.stack(columns, 1).to(device)


def upright(boxes: Tensor) -> Tensor:
    return torch.cat([boxes[:, :2] - boxes[:, 2:4] / 2, boxes[:, :2] + boxes[:, 2:4] / 2], 1)


def scattered_pairs(sizes: tuple[int, int], device: str) -> tuple[Tensor, Tensor]:
    return rotated_boxes(sizes[0], (16, 400), 0, device), rotated_boxes(sizes[1], (16, 200), 1, device)


def _all_pairs_row(operator: str, sizes: tuple[int, int], ours: Call) -> Row:
    return Row(operator, "scattered", f"{sizes[0]:,} × {sizes[1]:,}", "forward", ours, 4 * math.prod(sizes))


def _upright_row(operator: str, sizes: tuple[int, int], device: str) -> Row:
    boxes = [*map(upright, scattered_pairs(sizes, device))]
    row = _all_pairs_row(operator, sizes, partial(regionops.box_iou, *boxes))
    row.expected = partial(torchvision.ops.box_iou, *boxes)
    row.peers["torchvision"] = [row.expected]
    return row


def _loss_row(operator: str, device: str) -> Row:
    targets = upright(rotated_boxes(4096, (16, 400), 0, device))
    predictions = (targets + torch.rand(targets.shape, device=device)).requires_grad_()

    def step(loss: Callable[[Tensor, Tensor], Tensor]) -> tuple[Tensor, ...]:
        return torch.autograd.grad(loss(predictions, targets).sum(), predictions)

    ours = partial(step, lambda *boxes: 1 - regionops.box_iou(*boxes, mode="ciou", aligned=True))
    host_time = device == "cuda"  # where launching takes both far longer than computing
    passes = "host time, forward and backward" if host_time else "forward and backward"
    row = Row(operator, "loss", "4,096 pairs, CIoU", passes, ours, 5 * targets.nbytes, host_time=host_time)
    row.expected = partial(step, torchvision.ops.complete_box_iou_loss)
    row.peers["torchvision"] = [row.expected]
    return row


def _rotated_row(operator: str, sizes: tuple[int, int], device: str) -> Row:
    boxes = scattered_pairs(sizes, device)
    for each in boxes:
        each[:, 4].rad2deg_()
    ours = partial(regionops.box_iou_rotated, *boxes, degrees=True, clockwise=False)
    row = _all_pairs_row(operator, sizes, ours)
    row.expected = partial(ours, backend="portable")
    if "cxcywhr" in inspect.getsource(torchvision.ops.box_iou):
        row.peers["torchvision"] = [partial(torchvision.ops.box_iou, *boxes, "cxcywhr")]
        row.peer_tolerance = 1e-2  # it clips polygons in float32
    return row


def rotated_clusters(count: int, device: str) -> tuple[Tensor, Tensor]:
    """Twenty copies of each object, with their centres, sides and angles moved by 8%."""
    generator = torch.Generator().manual_seed(2)
    boxes = rotated_boxes(count // 20, (16, 200), 0, "cpu").repeat(20, 1)
    scales = torch.cat([boxes[:, 2:4].prod(1, True).sqrt().expand(-1, 2), boxes[:, 2:4], torch.ones(count, 1)], 1)
    boxes = (boxes + 0.08 * scales * torch.randn(count, 5, generator=generator)).to(device)
    return boxes, torch.rand(count, generator=generator).to(device)


def _nms_row(operator: str, count: int, device: str) -> Row:
    boxes, scores = rotated_clusters(count, device)
    ours = partial(regionops.nms_rotated, boxes, scores, 0.5)
    row = Row(operator, "rotated", f"{count:,} boxes", "forward", ours, 0, tolerance=0)
    row.expected, row.floor = partial(ours, backend="portable"), partial(regionops.nms, upright(boxes), scores, 0.5)
    return row


def _pooling_row(operator: str, dtype: torch.dtype, channels_last: bool, passes: str, device: str) -> Row:
    maps, size = POOLING.maps(dtype, channels_last, device), POOLING.output_size
    boxes = rotated_boxes(POOLING.box_count, POOLING.box_sides, 0, device)
    images = (torch.arange(len(boxes), device=device) * len(maps) // len(boxes))[:, None]
    gradient = torch.randn(len(boxes), maps.shape[1], size, size, device=device).to(dtype)

    def call(function: Callable[..., Tensor], maps: Tensor, boxes: Tensor) -> Call:
        maps = maps.detach().requires_grad_(passes == "backward")
        options = size, 1 / POOLING.stride, POOLING.sampling_ratio, True
        forward = partial(function, maps, torch.cat([images, boxes], 1), *options)
        if passes == "forward":
            return forward
        return partial(torch.autograd.grad, forward(), maps, gradient.to(maps.dtype), retain_graph=True)

    ours = call(regionops.roi_align_rotated, maps, boxes)
    row = Row(operator, "rotated", variant_name(dtype, channels_last), passes, ours, 0)
    row.expected = call(partial(regionops.roi_align_rotated, backend="portable"), maps.float(), boxes)
    row.floor = call(regionops.roi_align, maps, upright(boxes))
    if dtype == FLOAT32:  # in float16, `grid_sample` would round the coordinates
        row.peers["grid_sample"], row.peer_tolerance = [call(_with_grid_sample, maps, boxes)], 1e-4
    return row


def _with_grid_sample(maps: Tensor, boxes: Tensor, size: int, scale: float, ratio: int, aligned: bool) -> Tensor:
    """Rotated RoI align in stock PyTorch, for boxes that are shared equally by the images and in their order."""
    images, channels, height, width = maps.shape
    x, y, box_width, box_height = (scale * boxes[:, 1:5, None, None]).unbind(1)
    cos, sin = boxes[:, 5, None, None].cos(), boxes[:, 5, None, None].sin()
    steps = (torch.arange(size * ratio, device=maps.device) + 0.5) / (size * ratio) - 0.5
    along, down = box_width * steps, box_height * steps[:, None]
    x, y = x + along * cos - down * sin, y + along * sin + down * cos
    on_map = (x >= -0.5) & (x <= width + 0.5) & (y >= -0.5) & (y <= height + 0.5)
    grid = torch.stack([2 * x / width - 1, 2 * y / height - 1], 3).view(images, -1, size * ratio, 2)
    samples = torch.nn.functional.grid_sample(maps, grid, padding_mode="border", align_corners=False)
    pooled = torch.nn.functional.avg_pool2d(samples * on_map.view(images, 1, -1, size * ratio), ratio)
    return pooled.view(images, channels, -1, size, size).transpose(1, 2).flatten(0, 1)
