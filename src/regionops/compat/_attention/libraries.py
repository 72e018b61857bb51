"""The libraries that have this attention, and where."""

from typing import NamedTuple


class Library(NamedTuple):
    name: str
    files: tuple[str, ...]
    """Glob patterns, within the package, for the modules that may define the attention."""
    sign: str
    """A pattern that the name of one of a module's classes or functions matches, if the module does."""
    is_timed: bool = False
    """Whether the library times a model's first call on the CPU, which must then find the kernel compiled."""


TRANSFORMERS = Library(
    "transformers",
    ("models/*/modeling_*.py", "models/deprecated/*/modeling_*.py"),
    r"\w*(Multi[Ss]caleDeformableAttention|multi_scale_deformable_attention)\w*",
)
ULTRALYTICS = Library("ultralytics", ("nn/modules/utils.py",), r"\w+", is_timed=True)

BY_NAME = {each.name: each for each in (TRANSFORMERS, ULTRALYTICS)}
