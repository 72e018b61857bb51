"""`patch`, which moves the deformable attention of ultralytics' RT-DETR onto regionops."""

from regionops.compat._attention.libraries import ULTRALYTICS
from regionops.compat._attention.patch import Patch

__all__ = ["patch", "unpatch"]

_PATCH = Patch(ULTRALYTICS)


def patch() -> None:
    """Make ultralytics' RT-DETR run its multi-scale deformable attention on regionops.

    The patch also applies to models that exist already, and does not import ultralytics. If the attention code differs
    from that of the known releases, the code is left unchanged, with a warning. A second call changes nothing.

    The CPU's forward kernel is compiled or loaded when the patch takes effect. So the times that ultralytics reports do
    not include the compilation.

    Raises:
        ImportError: ultralytics is not installed.
    """
    _PATCH.apply()


def unpatch() -> None:
    """Give ultralytics its own attention back. Without a `patch` before it, this does nothing."""
    _PATCH.undo()
