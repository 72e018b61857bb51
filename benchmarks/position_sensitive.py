"""The rows for `ps_roi_pool`, `ps_roi_align` and `deform_ps_roi_pool`."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torchvision

import regionops
from benchmarks.measure import Call, Row
from benchmarks.workloads import WORKLOADS, Workload

FIRST_CALLS = {
    "ps_roi_pool": "maps, boxes, 7",
    "ps_roi_align": "maps, boxes, 7",
    "deform_ps_roi_pool": "maps, boxes, trained(1, 2, 7, 7), 7",
}

TRANS_STD = 0.1
SCATTERED, PER_CLASS, ONE_PIXEL = "float32", "float32, offsets for each class", "float32, all bins on one pixel"


def rows(device: str) -> Iterator[Callable[[], Row]]:
    """Rows are built one at a time, since each holds its arrays."""
    for operator in "ps_roi_pool", "ps_roi_align":
        for passes in "forward", "forward and backward":
            yield partial(_rigid_row, operator, passes, device)
    for variant in SCATTERED, PER_CLASS, ONE_PIXEL:
        yield partial(_deformable_row, "deform_ps_roi_pool", "rfcn", 7, variant, device)
    for variant in SCATTERED, ONE_PIXEL:
        yield partial(_deformable_row, "deform_ps_roi_pool", "dcn", 1, variant, device)


def _rigid_row(operator: str, passes: str, device: str) -> Row:
    workload = WORKLOADS["rfcn"]
    maps, boxes, size = workload.maps(torch.float32, False, device), workload.boxes(device), workload.output_size
    if operator == "ps_roi_pool":
        # torchvision's gradient is wrong for bins that reach the last row or column, and could not be compared.
        for column, length in (1, maps.shape[3]), (2, maps.shape[2]):
            boxes[:, column::2].clamp_(max=(length - 2) * workload.stride)
    gradient = torch.randn(len(boxes), maps.shape[1] // size**2, size, size, device=device)

    def call(function: Callable[..., torch.Tensor]) -> Call:
        if passes == "forward":
            return partial(function, maps, boxes, size, 1 / workload.stride)
        variable = maps.detach().requires_grad_()
        return lambda: torch.autograd.grad(function(variable, boxes, size, 1 / workload.stride), variable, gradient)

    moved = (1 if passes == "forward" else 2) * (maps.nbytes + gradient.nbytes)
    ours, theirs = call(getattr(regionops, operator)), call(getattr(torchvision.ops, operator))
    return Row(operator, "rfcn", "float32", passes, ours, moved, {"torchvision": [theirs]}, theirs)


def _deformable_row(operator: str, name: str, group_size: int, variant: str, device: str) -> Row:
    workload = WORKLOADS[name]
    maps, boxes, size = workload.maps(torch.float32, False, device), workload.boxes(device), workload.output_size
    gradient = torch.randn(len(boxes), maps.shape[1] // group_size**2, size, size, device=device)
    if variant == ONE_PIXEL:
        offset = _towards_the_centre(workload, boxes)
    else:
        offset = 2 * torch.randn(len(boxes), 2 * gradient.shape[1] if variant == PER_CLASS else 2, size, size).to(
            device
        )
    variables = maps.requires_grad_(), offset.requires_grad_()

    def call(backend: str) -> tuple[torch.Tensor, ...]:
        output = regionops.deform_ps_roi_pool(
            maps, boxes, offset, size, 1 / workload.stride, group_size=group_size, trans_std=TRANS_STD, backend=backend
        )
        return torch.autograd.grad(output, variables, gradient)

    moved = 3 * (maps.nbytes + gradient.nbytes + offset.nbytes)
    passes = "forward and both gradients"
    return Row(operator, name, variant, passes, partial(call, "kernel"), moved, expected=partial(call, "portable"))


def _towards_the_centre(workload: Workload, boxes: torch.Tensor) -> torch.Tensor:
    """The offsets that put the first sample of every bin in the map's central pixel."""
    (_, _, height, width), size = workload.map_shape, workload.output_size
    start = boxes[:, 1:3, None, None].round() / workload.stride - 0.5
    extent = (boxes[:, 3:, None, None].round() + 1) / workload.stride - 0.5 - start
    bins = torch.stack(torch.meshgrid(*[torch.arange(size, device=boxes.device)] * 2, indexing="xy"))
    centre = boxes.new_tensor([width // 2 + 0.3, height // 2 + 0.3])[:, None, None]
    return ((centre - start) / extent - bins / size) / TRANS_STD
