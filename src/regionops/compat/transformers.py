"""`patch`, which moves the deformable attention of transformers' models onto regionops."""

from regionops.compat._attention.libraries import TRANSFORMERS
from regionops.compat._attention.patch import Patch

__all__ = ["patch", "unpatch"]

_PATCH = Patch(TRANSFORMERS)


def patch() -> None:
    """Make all models of transformers run their multi-scale deformable attention on regionops.

    The patch also applies to models that exist already. It imports no model: each model's module is patched when it is
    imported. If a model's attention code differs from that of the known releases, the model is left unchanged, with a
    warning. A second call changes nothing.

    Raises:
        ImportError: transformers is not installed.
    """
    _PATCH.apply()


def unpatch() -> None:
    """Give transformers its own attention back. Without a `patch` before it, this does nothing."""
    _PATCH.undo()
