"""Time and peak memory at ten times the boxes, the channels or the map's area. The work grows at most tenfold."""

import math
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import regionops
from benchmarks import attention, measure, overlap, report
from benchmarks.convolution import LAYERS
from benchmarks.selection import THRESHOLD, boxes_and_scores
from benchmarks.workloads import WORKLOADS

Call = Callable[[], Sequence[Tensor]]

FACTOR = 10
CPU_REPEATS = 5


class Growth(NamedTuple):
    boxes: int = 1
    channels: int = 1
    area: int = 1

    def sides(self, height: int, width: int) -> tuple[int, int]:
        return round(height * math.sqrt(self.area)), round(width * math.sqrt(self.area))


def tables(device: str) -> Iterator[report.Table]:
    unit, scale = report.UNITS[device]
    rows = []
    for operator, workload, build, axes in _cases():
        seconds, peak = _cost(build(operator, workload, Growth(), device), device)
        for axis in axes:
            grown = _cost(build(operator, workload, Growth(**{axis: FACTOR}), device), device)
            usual, factors = (report.figure(seconds, scale), f"{peak / 1e6:.1f}"), (grown[0] / seconds, grown[1] / peak)
            rows.append([operator, workload, *usual, axis, *(f"{factor:.1f}" for factor in factors)])
    header = "Operator", "Workload", f"Time ({unit})", "Peak (MB)", f"{FACTOR} times the", "Time grows", "Peak grows"
    yield report.Table("growth", header, rows)


def _cases() -> list[tuple[str, str, Callable[[str, str, Growth, str], Call], Sequence[str]]]:
    return [
        ("roi_align", "box", _pooling, Growth._fields),
        ("multiscale_roi_align", "pyramid", _pooling, Growth._fields),
        ("prroi_pool", "vgg", _pooling, Growth._fields),
        ("roi_pool", "vgg", _pooling, Growth._fields),
        ("ps_roi_pool", "rfcn", _pooling, Growth._fields),
        ("ps_roi_align", "rfcn", _pooling, Growth._fields),
        ("deform_ps_roi_pool", "dcn", _pooling, Growth._fields),
        ("roi_align_rotated", "box", _pooling, Growth._fields),
        ("deform_conv2d", "small", _convolution, ["channels", "area"]),
        ("ms_deform_attn", "decoder", _attention, Growth._fields),
        ("box_iou", "scattered", _overlap, ["boxes"]),
        ("box_iou_rotated", "scattered", _overlap, ["boxes"]),
        ("nms_rotated", "rotated", _rotated_suppression, ["boxes"]),
        ("nms", "clusters", _suppression, ["boxes"]),
        ("batched_nms", "clusters", _suppression, ["boxes"]),
        ("padded_nms", "clusters", _suppression, ["boxes"]),
        ("soft_nms", "clusters", _suppression, ["boxes"]),
        ("proposal", "rpn", _proposal, Growth._fields),
    ]


def _pooling(operator: str, name: str, growth: Growth, device: str) -> Call:
    """A larger map has a finer stride, so each box covers that many more pixels."""
    workload = WORKLOADS[name]
    images, channels, height, width = workload.map_shape
    boxes = workload._replace(box_count=workload.box_count * growth.boxes).boxes(device)
    size, scale = workload.output_size, math.sqrt(growth.area) / workload.stride
    function = getattr(regionops, operator)

    def maps(level: int = 0) -> Tensor:
        sides = growth.sides(height >> level, width >> level)
        return torch.rand(images, channels * growth.channels, *sides, device=device)

    if operator == "multiscale_roi_align":
        scales = [scale / 2**level for level in range(4)]
        # Boxes stay on their levels.
        keywords = {"canonical_scale": 224 * math.sqrt(growth.area)}
        return _both_passes(lambda *levels: function(levels, boxes, size, scales, **keywords), *map(maps, range(4)))
    if operator == "deform_ps_roi_pool":
        offset = torch.randn(len(boxes), 2, size, size, device=device)
        return _both_passes(lambda maps, offset: function(maps, boxes, offset, size, scale), maps(), offset)
    if operator == "prroi_pool":
        return _both_passes(partial(function, output_size=size, spatial_scale=scale), maps(), boxes)
    if operator == "roi_align_rotated":
        angles = math.pi * torch.rand_like(boxes[:, :1])
        boxes = torch.cat([boxes[:, :1], (boxes[:, 1:3] + boxes[:, 3:]) / 2, boxes[:, 3:] - boxes[:, 1:3], angles], 1)
    ratio = [workload.sampling_ratio] if "align" in operator else []
    return _both_passes(lambda maps: function(maps, boxes, size, scale, *ratio), maps())


def _convolution(operator: str, name: str, growth: Growth, device: str) -> Call:
    """Only the input gets more channels."""
    images, channels, height, width = LAYERS[name].map_shape
    channels, sides = channels * growth.channels, growth.sides(height, width)
    maps, offset, mask = (torch.randn(images, depth, *sides, device=device) for depth in (channels, 18, 9))
    weight = torch.randn(LAYERS[name].outputs, channels, 3, 3, device=device)

    def convolve(maps: Tensor, offset: Tensor, weight: Tensor, mask: Tensor) -> Tensor:
        return regionops.deform_conv2d(maps, offset, weight, padding=1, mask=mask)

    return _both_passes(convolve, maps, 2 * offset, weight, mask)


def _attention(operator: str, name: str, growth: Growth, device: str) -> Call:
    """More boxes are more queries, and more channels are more heads."""
    layer = attention.LAYERS[name]
    levels = tuple(growth.sides(*level) for level in layer.levels)
    *arrays, _ = attention.Layer(layer.images, levels, layer.queries * growth.boxes).tensors(device)
    arrays = [array.repeat_interleave(growth.channels, 2) for array in arrays]
    return _both_passes(lambda value, *samples: regionops.ms_deform_attn(value, levels, *samples), *arrays)


def _overlap(operator: str, name: str, growth: Growth, device: str) -> Call:
    """The forward pass, with more boxes in the first argument."""
    boxes = overlap.scattered_pairs((20_000 * growth.boxes, 100), device)
    boxes = boxes if operator == "box_iou_rotated" else [*map(overlap.upright, boxes)]
    return lambda: [getattr(regionops, operator)(*boxes)]


def _rotated_suppression(operator: str, name: str, growth: Growth, device: str) -> Call:
    """More boxes are copies of the scene side by side."""
    boxes, _ = overlap.rotated_clusters(12_000, device)
    boxes = torch.cat([boxes + boxes.new_tensor([2000 * copy, 0, 0, 0, 0]) for copy in range(growth.boxes)])
    scores = torch.rand(len(boxes), device=device)
    return lambda: [regionops.nms_rotated(boxes, scores, 0.5)]


def _suppression(operator: str, name: str, growth: Growth, device: str) -> Call:
    """More boxes are copies of the scene side by side, which keeps the number of each box's neighbours."""
    boxes, scores = boxes_and_scores(name, 12_000, device)
    boxes = torch.cat([boxes + 2000 * copy for copy in range(growth.boxes)])
    scores = torch.rand(len(boxes), device=device)
    classes = torch.randint(80, scores.shape, device=device)
    return {
        "nms": lambda: [regionops.nms(boxes, scores, THRESHOLD)],
        "batched_nms": lambda: [regionops.batched_nms(boxes, scores, classes, THRESHOLD)],
        "padded_nms": lambda: regionops.padded_nms(boxes[None], scores[None], THRESHOLD, 1000),
        "soft_nms": lambda: regionops.soft_nms(boxes, scores, max_output=300),
    }[operator]


def _proposal(operator: str, name: str, growth: Growth, device: str) -> Call:
    """More boxes are more of them before and after NMS, and more channels are more anchors."""
    images, sides = 2, growth.sides(100, 152)
    sizes = torch.linspace(32, 512, 3 * growth.channels).tolist()
    scores = torch.randn(images, 3 * len(sizes), *sides, device=device)
    deltas = 0.3 * torch.randn(images, 12 * len(sizes), *sides, device=device)
    anchors = regionops.anchor_grid(sides, 8, sizes, like=scores)
    counts = {"pre_nms_top_n": 6000 * growth.boxes, "post_nms_top_n": 300 * growth.boxes}
    return partial(regionops.proposal, scores, deltas, anchors, (8 * sides[0], 8 * sides[1]), **counts)


def _both_passes(function: Callable[..., Tensor], *variables: Tensor) -> Call:
    gradient = torch.rand_like(function(*variables))
    for variable in variables:
        variable.requires_grad_()

    def call() -> Sequence[Tensor]:
        output = function(*variables)
        return output, *torch.autograd.grad(output, variables, gradient)

    return call


def _cost(call: Call, device: str) -> tuple[float, int]:
    """Seconds, and the most bytes held at a time beyond the inputs."""
    call()
    if device == "cuda":
        return measure.device_times([call])[0], measure.peak_device_bytes(call)
    # All scratch is NumPy's, which is traced, and the results are PyTorch's.
    tracemalloc.start()
    peak = sum(result.untyped_storage().nbytes() for result in call()) + tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    times = []
    for _ in range(CPU_REPEATS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times), peak
