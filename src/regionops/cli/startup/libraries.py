"""The libraries that `regionops run` patches as they are imported, and that `regionops info` reports on."""

from typing import NamedTuple


class Library(NamedTuple):
    name: str
    """What it is imported as."""
    patcher: str
    """Our module with its `patch`, which raises if it cannot be applied."""
    replaced: str | None
    """What the patch replaces, in words. `None` if it patches each module as that loads, and announces it then."""
    framework: str
    """On the GPUs where this has no kernels of ours, the library keeps its own."""


LIBRARIES = (
    Library("torchvision", "regionops.compat.torchvision", "torchvision's region operators", "torch"),
    Library("transformers", "regionops.compat.transformers", None, "torch"),
    Library("ultralytics", "regionops.compat.ultralytics", None, "torch"),
)
