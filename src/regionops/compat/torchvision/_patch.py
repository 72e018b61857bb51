"""`patch` and `unpatch`."""

import threading

import torch

from regionops.compat._redirect import Redirect
from regionops.compat.torchvision._warmup import warm_up_nms

_applied: list[Redirect] = []
_lock = threading.Lock()


def patch() -> None:
    """Make torchvision's region operators and IoU functions run on regionops, and with them its detectors.

    The patch also applies to models that exist already, and to names that were imported earlier. It compiles the NMS
    kernels, or loads them from the cache, so that no later call of NMS has to. A second call changes nothing.

    Raises:
        ImportError: torchvision is not installed.
        RuntimeError: The code of this torchvision differs from that of the known releases. Nothing has been changed.
    """
    with _lock:
        if _applied:
            return
        from regionops.compat.torchvision._layout import check_layout

        check_layout()
        from regionops.compat.torchvision._replacements import redirects

        warm_up_nms()
        _applied.extend(redirects())
        for redirect in _applied:
            redirect.apply()
        _forget_scripts()


def unpatch() -> None:
    """Give torchvision its own operators back. Without a `patch` before it, this does nothing."""
    with _lock:
        if _applied:
            _forget_scripts()
        while _applied:
            _applied.pop().undo()


def _forget_scripts() -> None:
    """TorchScript would reuse what it has compiled of a function or a class, with the other operators inside."""
    torch.jit._state._jit_caching_layer.clear()
    torch.jit._recursive.concrete_type_store.type_store.clear()
