"""The rows for `ms_deform_attn`: 8 heads of 32 channels, with 4 points on each level, as in Deformable DETR."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

import regionops
from benchmarks.measure import Call, Row, variant_name

FLOAT32, FLOAT16 = torch.float32, torch.float16
HEADS, CHANNELS, POINTS = 8, 32, 4

FIRST_CALLS = {
    "ms_deform_attn": "trained(1, 80, 8, 32), [(8, 8), (4, 4)], trained(1, 30, 8, 2, 4, 2), trained(1, 30, 8, 2, 4)"
}

Levels = tuple[tuple[int, int], ...]


class Layer(NamedTuple):
    images: int
    levels: Levels
    queries: int | None = None
    """`None` for a query on each pixel."""

    def tensors(self, device: str) -> list[torch.Tensor]:
        """The value, locations, weights and `grad_output`, in float32.

        A query on a pixel looks about 3 pixels around it on each level. Others lie anywhere, and look a twentieth of
        the image around them.
        """
        generator = torch.Generator(device).manual_seed(0)
        normal = partial(torch.randn, generator=generator, device=device)
        if self.queries is None:
            references = torch.cat([_pixel_centres(*level) for level in self.levels]).to(device)[None]
            spread = 3 / torch.tensor(self.levels, device=device).flip(1)[:, None]
        else:
            references = torch.rand(self.images, self.queries, 2, generator=generator, device=device)
            spread = torch.tensor(0.05, device=device)
        rows, levels = (self.images, references.shape[1], HEADS), len(self.levels)
        return [
            normal(self.images, sum(height * width for height, width in self.levels), HEADS, CHANNELS),
            references[:, :, None, None, None] + spread * normal(*rows, levels, POINTS, 2),
            normal(*rows, levels * POINTS).softmax(-1).unflatten(-1, (levels, POINTS)),
            normal(*rows, CHANNELS).flatten(2),
        ]


PYRAMID = (100, 152), (50, 76), (25, 38), (13, 19)
LAYERS = {
    "encoder": Layer(2, PYRAMID),
    "decoder": Layer(2, PYRAMID, 900),
    "realtime": Layer(8, ((80, 80), (40, 40), (20, 20)), 300),
}


def rows(device: str) -> Iterator[Callable[[], Row]]:
    """Rows are built one at a time, since each holds its arrays."""
    for dtype in (FLOAT32, FLOAT16) if device == "cuda" else (FLOAT32,):
        for name in LAYERS:
            for passes in "forward", "backward":
                yield partial(_row, "ms_deform_attn", device, name, dtype, passes)


def with_grid_sample(
    value: torch.Tensor, levels: Levels, locations: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """What models fall back on without a compiled extension: each head of each level is an image for `grid_sample`."""
    images, queries, heads = weights.shape[:3]
    maps = value.permute(0, 2, 3, 1).split([height * width for height, width in levels], 3)
    grids = (2 * locations - 1).to(value.dtype).transpose(1, 2).unbind(3)
    samples = [
        torch.nn.functional.grid_sample(
            pixels.reshape(images * heads, -1, *level), grid.flatten(0, 1), align_corners=False
        )
        for pixels, level, grid in zip(maps, levels, grids, strict=True)
    ]
    factors = weights.to(value.dtype).transpose(1, 2).reshape(images * heads, 1, queries, -1)
    sums = (torch.stack(samples, 3).flatten(3) * factors).sum(3)
    return sums.view(images, -1, queries).transpose(1, 2).contiguous()


def _row(operator: str, device: str, name: str, dtype: torch.dtype, passes: str) -> Row:
    """Locations and weights stay float32, as they do under autocast."""
    layer = LAYERS[name]
    value, locations, weights, grad_output = layer.tensors(device)
    value, grad_output = value.to(dtype), grad_output.to(dtype)
    locations = _off_pixel_centres(locations, layer.levels)

    def call(function: Callable[..., torch.Tensor], shapes: object, value_type: torch.dtype) -> Call:
        arrays = [tensor.detach() for tensor in (value.to(value_type), locations, weights)]
        forward = partial(function, arrays[0], shapes, *arrays[1:])
        if passes == "forward":
            return forward
        inputs = [array.requires_grad_() for array in arrays]
        return partial(torch.autograd.grad, forward(), inputs, grad_output.to(value_type), retain_graph=True)

    ours = call(regionops.ms_deform_attn, torch.tensor(layer.levels, device=device), dtype)
    input_bytes = value.nbytes + locations.nbytes + weights.nbytes
    moved_bytes = grad_output.nbytes + input_bytes * (1 if passes == "forward" else 2)
    row = Row(operator, name, variant_name(dtype, False), passes, ours, moved_bytes)
    peer = call(with_grid_sample, layer.levels, dtype)
    row.peers["grid_sample"] = [peer]
    row.expected = peer if dtype == FLOAT32 else call(with_grid_sample, layer.levels, FLOAT32)
    return row


def _pixel_centres(height: int, width: int) -> torch.Tensor:
    """`(height * width, 2)` locations `(x, y)`, in row-major order."""
    return torch.cartesian_prod((torch.arange(height) + 0.5) / height, (torch.arange(width) + 0.5) / width).flip(1)


def _off_pixel_centres(locations: torch.Tensor, levels: Levels) -> torch.Tensor:
    """Move the few samples that nearly have a whole coordinate. There rounding would decide between two derivatives."""
    sides = torch.tensor(levels, device=locations.device).flip(1)[:, None]
    coordinates = locations * sides - 0.5
    return torch.where((coordinates - coordinates.round()).abs() < 1e-3, locations + 2e-3 / sides, locations)
