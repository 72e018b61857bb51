"""Finding one framework's devices and checking each, in a process of its own."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from regionops import roi_align
from regionops.cli import child
from regionops.cli.errors import describe
from regionops.core.namespace import Array
from regionops.frameworks.settings import resolve_backend

_NUMBA, _TRITON, _PORTABLE = "Numba kernels", "Triton kernels", "portable path"


class Finding(NamedTuple):
    """What became of the self-check on one device."""

    device: str
    backend: str
    failure: str | None = None
    unavailable_reason: str | None = None
    """Why a GPU that could have had the Triton kernels does not."""


class Report(NamedTuple):
    findings: list[Finding]
    breakdown: str | None
    """Why the process ended early, if it did."""


def examine(framework: str) -> Report:
    """Check every device of `"numpy"`, `"torch"`, `"jax"` or `"tensorflow"`."""
    findings, breakdown = child.collect(_findings, framework)
    return Report([Finding(*finding) for finding in findings], breakdown)


def _findings(framework: str) -> Iterator[Finding]:
    for device in _DEVICES[framework]():
        backend = _PORTABLE if resolve_backend("info", None) == "portable" else device.backend
        yield Finding(device.name, backend, _self_check(device), device.unavailable_reason)


class _Device(NamedTuple):
    name: str
    backend: str
    place: Callable[[Array], Array]
    """Copies a NumPy array to the device."""
    unavailable_reason: str | None = None


def _self_check(device: _Device) -> str | None:
    """What goes wrong in pooling the quarters of a ramp, if anything."""
    ramp = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)
    boxes = np.array([[0, 0, 0, 4, 4]], np.float32)
    expected = [2.5, 4.5, 10.5, 12.5]
    try:
        pooled = roi_align(device.place(ramp), device.place(boxes), 2, aligned=True)
        values = [float(pooled[0, 0, row, column]) for row, column in np.ndindex(2, 2)]
    except Exception as error:
        return describe(error)
    return None if np.allclose(values, expected) else f"roi_align gave {values}, not {expected}"


def _gpu(name: str, place: Callable[[Array], Array], unavailable_reason: str | None) -> _Device:
    return _Device(name, _PORTABLE if unavailable_reason else _TRITON, place, unavailable_reason)


def _numpy_devices() -> Iterator[_Device]:
    yield _Device("cpu", _NUMBA, np.asarray)


def _torch_devices() -> Iterator[_Device]:
    import torch

    from regionops.frameworks.torch.execution import unavailable_reason

    def on(device: str) -> Callable[[Array], Array]:
        return functools.partial(torch.tensor, device=device)

    yield _Device("cpu", _NUMBA, on("cpu"))
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        name = f"cuda:{index}"
        yield _gpu(f"{name} ({torch.cuda.get_device_name(index)})", on(name), unavailable_reason(index))
    if torch.backends.mps.is_available():
        yield _Device("mps", _PORTABLE, on("mps"))


def _jax_devices() -> Iterator[_Device]:
    import jax

    def on(device: Any) -> Callable[[Array], Array]:
        return functools.partial(jax.device_put, device=device)

    # JAX_PLATFORMS may have ruled the CPU out.
    with contextlib.suppress(RuntimeError):
        yield _Device("cpu", _NUMBA, on(jax.local_devices(backend="cpu")[0]))
    for device in jax.local_devices():
        name = f"{device.platform}:{device.id} ({device.device_kind})"
        if device.platform == "gpu":
            from regionops.frameworks.jax.gpu import unavailable_reason

            yield _gpu(name, on(device), unavailable_reason())
        elif device.platform != "cpu":
            yield _Device(name, _PORTABLE, on(device))


def _tensorflow_devices() -> Iterator[_Device]:
    import tensorflow as tf

    from regionops.frameworks.tensorflow.gpu import unavailable_reason

    for device in tf.config.list_logical_devices():
        name = device.name.removeprefix("/device:").lower()
        # The scope, which stays open while the caller checks the device, decides where operations run.
        with tf.device(device.name):
            if device.device_type == "CPU":
                yield _Device("cpu", _NUMBA, tf.constant)
            elif device.device_type == "GPU":
                yield _gpu(name, tf.constant, unavailable_reason())
            else:
                yield _Device(name, _PORTABLE, tf.constant)


_DEVICES = {"numpy": _numpy_devices, "torch": _torch_devices, "jax": _jax_devices, "tensorflow": _tensorflow_devices}
