"""The shapes of feature maps: their layouts and their limits."""

from collections.abc import Sequence
from typing import Any

from regionops.core.check import Check
from regionops.runtime.spec import FLOAT_TYPES, Spec

MAX_MAP_SIDE = 2**20  # float32 still resolves an eighth of a pixel there
MAX_COUNT = 2**31 - 1  # of pixels in an image, of channels, and of bins in a call


def map_sizes(shape: Sequence[Any], layout: str) -> tuple[Any, Any, Any, Any]:
    """A shape as `(N, C, H, W)`."""
    first, second, third, fourth = shape
    return (first, second, third, fourth) if layout == "NCHW" else (first, fourth, second, third)


def in_layout(layout: str, images: Any, channels: Any, height: Any, width: Any) -> tuple[Any, Any, Any, Any]:
    """The reverse of `map_sizes`."""
    return (images, channels, height, width) if layout == "NCHW" else (images, height, width, channels)


def like_maps(maps: Spec, layout: str) -> Spec:
    """A result with the shape, type and memory format of some maps. Kernels write rows of adjacent pixels.

    PyTorch's channels-last format moves axis 1, which in NHWC maps is not the channels but the rows.
    """
    return Spec(maps.shape, maps.dtype, maps.channels_last and layout == "NCHW")


def check_layout(check: Check, layout: str) -> None:
    if layout not in ("NCHW", "NHWC"):
        raise ValueError(f"{check.operator}: layout must be 'NCHW' or 'NHWC', got {layout!r}")


def check_maps(check: Check, argument: str, maps: Spec, layout: str) -> None:
    check_layout(check, layout)
    if len(maps.shape) != 4:
        check.shape(argument, maps, *layout)
    check.dtype(argument, maps, *FLOAT_TYPES)


def check_map_limits(check: Check, argument: str, height: int, width: int) -> None:
    check.at_most(MAX_MAP_SIDE, f"rows in {argument}", height)
    check.at_most(MAX_MAP_SIDE, f"columns in {argument}", width)
    check.at_most(MAX_COUNT, f"pixels in an image of {argument}", height, width)
