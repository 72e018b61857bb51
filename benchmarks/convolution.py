"""The rows for `deform_conv2d`: 3×3 modulated convolutions, whose floor is the plain convolution."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import torchvision

import regionops
from benchmarks import runtimes
from benchmarks.measure import Call, Row, variant_name

FLOAT64, FLOAT32, FLOAT16 = torch.float64, torch.float32, torch.float16
BOTH = "forward and backward"

FIRST_CALLS = {"deform_conv2d": "maps, trained(1, 18, 30, 30), trained(64, 196, 3, 3), trained(64)"}


class Layer(NamedTuple):
    map_shape: tuple[int, int, int, int]
    outputs: int
    offset_groups: int = 1
    groups: int = 1


LAYERS = {
    "res3": Layer((2, 128, 100, 152), 128),
    "res4": Layer((8, 256, 50, 76), 256),
    "centernet": Layer((16, 64, 128, 128), 64),
    "video": Layer((1, 128, 180, 320), 64, offset_groups=16),
    "small": Layer((2, 128, 64, 64), 128),
    "depthwise": Layer((2, 128, 64, 64), 128, groups=128),
}


def rows(device: str) -> Iterator[Callable[[], Row]]:
    """Rows are built one at a time, since each holds its arrays."""
    row = partial(_row, "deform_conv2d", device)
    names = ("res3", "res4", "centernet") if device == "cuda" else ("small",)
    forms = [(FLOAT16, True), (FLOAT32, True)] if device == "cuda" else [(FLOAT32, False)]
    for form in forms:
        for passes in "forward", "backward", BOTH:
            for name in names:
                yield partial(row, name, *form, passes)
    for name in names:
        yield partial(row, name, *forms[0], BOTH, piled=True)
    if device == "cuda":
        yield partial(row, "res3", FLOAT16, False, BOTH)
    yield partial(row, "depthwise", *forms[0], BOTH)
    # On the CPU, one backward pass of torchvision's takes over a minute in float16.
    for dtype in (FLOAT16, FLOAT32, FLOAT64) if device == "cuda" else (FLOAT32,):
        for channels_last in False, True:
            for passes in "forward", "backward":
                yield partial(row, "video", dtype, channels_last, passes)


def _row(
    operator: str, device: str, name: str, dtype: torch.dtype, channels_last: bool, passes: str, piled: bool = False
) -> Row:
    layer = LAYERS[name]
    images, channels, height, width = layer.map_shape
    samples = images, 9 * layer.offset_groups, height, width
    normal = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device)
    offset = _to_one_cell(*samples).to(device) if piled else 2 * normal(images, 2 * samples[1], height, width)
    weight = normal(layer.outputs, channels // layer.groups, 3, 3) / (9 * channels // layer.groups) ** 0.5
    mask = torch.special.ndtr(normal(samples))
    plain = [tensor.to(dtype) for tensor in (normal(layer.map_shape), offset, weight, normal(layer.outputs), mask)]
    plain.append(normal(images, layer.outputs, height, width).to(dtype))
    formatted = [
        tensor.contiguous(memory_format=torch.channels_last) if channels_last and tensor.ndim == 4 else tensor
        for tensor in plain
    ]

    def call(function: Callable[..., torch.Tensor], tensors: list[torch.Tensor]) -> Call:
        *arrays, grad_output = (tensor.detach() for tensor in tensors)
        forward = partial(function, *arrays[:4], 1, 1, 1, arrays[4])
        if passes == "forward":
            return forward
        backward = partial(
            torch.autograd.grad,
            inputs=[array.requires_grad_() for array in arrays],
            grad_outputs=grad_output,
            allow_unused=True,
        )
        if passes == "backward":
            return partial(backward, forward(), retain_graph=True)
        return lambda: backward(forward())

    def undeformed(
        input: torch.Tensor, _: object, weight: torch.Tensor, bias: torch.Tensor, *__: object
    ) -> torch.Tensor:
        return torch.nn.functional.conv2d(input, weight, bias, padding=1, groups=layer.groups)

    variant = variant_name(dtype, channels_last) + (", all samples on one pixel" if piled else "")
    row = Row(operator, name, variant, passes, call(regionops.deform_conv2d, formatted), 0)
    exact = FLOAT64 if dtype == FLOAT64 else FLOAT32
    # torchvision's atomics would queue up on piled samples, and its sums of so many terms are too rough a yardstick.
    reference = partial(regionops.deform_conv2d, backend="portable") if piled else torchvision.ops.deform_conv2d
    row.expected = call(reference, [tensor.to(exact) for tensor in plain])
    row.half_tolerance = 1e-3  # factors are rounded twice on the way to the input's gradient, and then the result
    if not piled:
        row.peers["torchvision"] = [call(torchvision.ops.deform_conv2d, plain)]
    row.floor = call(undeformed, formatted)
    if device == "cpu" and passes == "forward" and dtype == FLOAT32:
        inputs = {key: plain[place].numpy() for key, place in zip("xwobm", (0, 2, 1, 3, 4), strict=True)}
        attributes = {"kernel_shape": (3, 3), "pads": (1,) * 4, "offset_group": layer.offset_groups}
        row.peers |= runtimes.peers("DeformConv", inputs, torch.get_num_threads(), opset=19, **attributes)
    return row


def _to_one_cell(images: int, samples: int, height: int, width: int) -> torch.Tensor:
    """The offsets that send every tap of every position between the same four pixels."""
    tap = torch.arange(samples)[:, None, None] % 9
    down = height // 2 + 0.25 - (torch.arange(height)[:, None] + tap // 3 - 1)
    across = width // 2 + 0.5 - (torch.arange(width) + tap % 3 - 1)
    return torch.stack(torch.broadcast_tensors(down, across), 1).flatten(0, 1).repeat(images, 1, 1, 1)
