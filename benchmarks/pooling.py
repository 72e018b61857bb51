"""The rows for `roi_align`, `roi_pool` and `prroi_pool`."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torchvision

import regionops
from benchmarks import runtimes
from benchmarks.measure import Call, Row, variant_name
from benchmarks.workloads import WORKLOADS, Workload

FLOAT32, FLOAT16 = torch.float32, torch.float16

FIRST_CALLS = dict.fromkeys(("roi_align", "roi_pool", "prroi_pool"), "maps, boxes, 7")
FIRST_CALLS["multiscale_roi_align"] = "[maps, maps], boxes, 7, (1, 0.5)"


def rows(device: str) -> Iterator[Callable[[], Row]]:
    """Rows are built one at a time, since each holds its arrays."""
    variants = [(FLOAT32, False), (FLOAT32, True), *([(FLOAT16, False), (FLOAT16, True)] if device == "cuda" else [])]
    for passes in "forward", "backward":
        for dtype, channels_last in variants:
            yield partial(_row, "roi_align", "box", dtype, channels_last, passes, device)
    for operator, workload in ("roi_align", "c4"), ("roi_pool", "vgg"):
        for passes in "forward", "backward":
            yield partial(_row, operator, workload, FLOAT32, False, passes, device)
    yield partial(_row, "roi_align", "box", FLOAT32, False, "forward and backward", device)
    yield partial(_row, "roi_align", "masks", FLOAT32, False, "forward", device)
    for dtype, channels_last in variants:
        for passes in "forward", "forward and backward":
            yield partial(_pyramid_row, "multiscale_roi_align", dtype, channels_last, passes, device)
    yield partial(_row, "prroi_pool", "box", FLOAT32, False, "forward and both gradients", device)
    yield partial(_row, "prroi_pool", "tracker", FLOAT32, False, "forward and box gradient", device)
    if device == "cuda":
        yield partial(_row, "roi_align", "tiny", FLOAT32, False, "host time", device)


def _row(operator: str, name: str, dtype: torch.dtype, channels_last: bool, passes: str, device: str) -> Row:
    workload = WORKLOADS[name]
    maps, boxes = workload.maps(dtype, channels_last, device), workload.boxes(device)
    size = workload.output_size
    gradient = torch.randn(len(boxes), maps.shape[1], size, size, device=device).to(dtype)
    options = (size, 1 / workload.stride, *((workload.sampling_ratio, True) if operator == "roi_align" else ()))

    def call(function: Callable[..., torch.Tensor], maps: torch.Tensor, boxes: torch.Tensor) -> Call:
        if passes in ("forward", "host time"):
            return partial(function, maps, boxes, *options)
        maps = maps.detach().requires_grad_("box gradient" not in passes)
        boxes = boxes.detach().requires_grad_(operator == "prroi_pool")
        variables = [tensor for tensor in (maps, boxes) if tensor.requires_grad]
        grad_output = gradient.to(maps.dtype)
        if passes == "backward":
            return partial(
                torch.autograd.grad, function(maps, boxes, *options), variables, grad_output, retain_graph=True
            )
        return lambda: torch.autograd.grad(function(maps, boxes, *options), variables, grad_output)

    trips = 3 if "both" in passes else 2 if " and " in passes else 1
    variant = variant_name(dtype, channels_last)
    ours = getattr(regionops, operator)
    row = Row(operator, name, variant, passes, call(ours, maps, boxes), trips * (maps.nbytes + gradient.nbytes))
    row.host_time = passes == "host time"
    if operator == "prroi_pool":
        row.expected = call(partial(ours, backend="portable"), maps, boxes)
        return row

    theirs = getattr(torchvision.ops, operator)
    row.expected = call(theirs, maps.float(), boxes)
    # torchvision wants boxes of the maps' type, and copies channels-last maps before it starts.
    row.peers["torchvision"] = [call(theirs, maps.contiguous(), boxes.to(dtype))]
    if device == "cpu" and passes == "forward":
        row.peers |= _runtime_peers(operator, workload, maps.contiguous(), boxes)
    return row


def _pyramid_row(operator: str, dtype: torch.dtype, channels_last: bool, passes: str, device: str) -> Row:
    workload = WORKLOADS["pyramid"]
    (images, channels, height, width), size = workload.map_shape, workload.output_size
    shapes = [(images, channels, height >> level, width >> level) for level in range(4)]
    pyramid = [workload._replace(map_shape=shape).maps(dtype, channels_last, device) for shape in shapes]
    scales = [1 / (workload.stride << level) for level in range(4)]
    boxes = list(workload.boxes(device)[:, 1:].contiguous().chunk(images))
    gradient = torch.randn(workload.box_count, channels, size, size, device=device).to(dtype)
    pooler = torchvision.ops.MultiScaleRoIAlign(list("0123"), size, workload.sampling_ratio)

    def ours(maps: list[torch.Tensor]) -> torch.Tensor:
        return regionops.multiscale_roi_align(maps, boxes, size, scales, workload.sampling_ratio)

    def theirs(maps: list[torch.Tensor]) -> torch.Tensor:
        # It takes float32 boxes with half maps only under autocast, which is how detectors call it.
        with torch.autocast(device, enabled=maps[0].dtype == FLOAT16):
            image_size = height * workload.stride, width * workload.stride
            return pooler(dict(zip("0123", maps, strict=True)), boxes, [image_size])

    def call(function: Callable[..., torch.Tensor], maps: list[torch.Tensor]) -> Call:
        if passes == "forward":
            return partial(function, maps)
        maps, grad_output = [level.detach().requires_grad_() for level in maps], gradient.to(maps[0].dtype)
        return lambda: torch.autograd.grad(function(maps), maps, grad_output)

    moved = (1 if passes == "forward" else 2) * sum(array.nbytes for array in (*pyramid, gradient))
    row = Row(operator, "pyramid", variant_name(dtype, channels_last), passes, call(ours, pyramid), moved)
    row.expected = call(theirs, [level.float() for level in pyramid])
    row.peers["torchvision"] = [call(theirs, [level.contiguous() for level in pyramid])]
    return row


def _runtime_peers(operator: str, workload: Workload, maps: torch.Tensor, boxes: torch.Tensor) -> dict[str, list[Call]]:
    size, scale, threads = workload.output_size, 1 / workload.stride, torch.get_num_threads()
    if operator == "roi_pool":
        inputs = {"maps": maps.numpy(), "boxes": boxes.numpy()}
        return runtimes.peers("MaxRoiPool", inputs, threads, pooled_shape=(size, size), spatial_scale=scale)
    inputs = {"maps": maps.numpy(), "boxes": boxes[:, 1:].contiguous().numpy(), "images": boxes[:, 0].long().numpy()}
    return runtimes.peers(
        "RoiAlign",
        inputs,
        threads,
        output_height=size,
        output_width=size,
        spatial_scale=scale,
        sampling_ratio=max(workload.sampling_ratio, 0),
        coordinate_transformation_mode="half_pixel",
    )
