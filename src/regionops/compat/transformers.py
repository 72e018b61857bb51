"""`patch`, which moves the deformable attention of transformers' models onto regionops."""

from regionops.compat._attention.libraries import TRANSFORMERS
from regionops.compat._attention.patch import Patch

__all__ = ["patch", "unpatch"]

_PATCH = Patch(TRANSFORMERS)


def patch() -> None:
    """Make every model of transformers that has multi-scale deformable attention run it on regionops.

    It reaches models that exist already. It imports none: a model's module is patched when it loads. One whose
    attention is not written as in the known releases is left as it is, with a warning. A second call changes nothing.

    Raises:
        ImportError: transformers is not installed.
    """
    _PATCH.apply()


def unpatch() -> None:
    """Give transformers its own attention back. Without a `patch` before it, this does nothing."""
    _PATCH.undo()
