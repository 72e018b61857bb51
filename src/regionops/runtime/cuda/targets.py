"""Which GPUs this machine has, and whether the kernels can run on them. Nothing here initialises CUDA.

A process that has initialised CUDA cannot fork children that use it.
"""

import ctypes
import importlib.util
import sys
from ctypes import byref, c_int, c_uint, c_void_p

from regionops.runtime.cuda import lowering, versions
from regionops.runtime.loading import compile_lock

_KNOWN_TO_EVERY_TRITON = (75, 80, 86, 89, 90)


def capabilities() -> list[int]:
    """The distinct compute capabilities of this machine's NVIDIA GPUs, whichever of them CUDA is allowed to see."""
    try:
        nvml = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
    except OSError:  # no driver
        return []
    if nvml.nvmlInit_v2():
        return []
    found, count = set(), c_uint()
    nvml.nvmlDeviceGetCount_v2(byref(count))
    for index in range(count.value):
        device, major, minor = c_void_p(), c_int(), c_int()
        if not nvml.nvmlDeviceGetHandleByIndex_v2(index, byref(device)):  # a container may be denied some
            nvml.nvmlDeviceGetCudaComputeCapability(device, byref(major), byref(minor))
            found.add(10 * major.value + minor.value)
    nvml.nvmlShutdown()
    return sorted(found)


def unavailable_reason(capability: int) -> str | None:
    """Why kernels cannot run on an NVIDIA GPU of this compute capability, and how to mend it."""
    if capability < 75:
        return f"the kernels need compute capability 7.5 or later, and this GPU has {capability / 10}"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed; install regionops with its 'cuda' extra"
    tensorflow = getattr(sys.modules.get("tensorflow"), "__version__", "")
    if tensorflow.startswith(("2.20.", "2.21.")) and "triton" not in sys.modules:
        return f"importing Triton after TensorFlow {tensorflow} crashes; import triton first, or upgrade TensorFlow"
    with compile_lock():
        try:
            import triton

            if versions.installed() < versions.OLDEST:
                return f"Triton {triton.__version__} is too old; {versions.HOW_TO_UPGRADE}"
            importlib.import_module("regionops.runtime.cuda.language")
        except ImportError as error:
            return f"Triton cannot be imported ({error}); {versions.HOW_TO_UPGRADE}"
        except (OSError, ValueError) as error:  # from `triton.jit`
            return f"Triton cannot read the kernels' source ({error}); ship the .py files of regionops and Triton"
        if capability not in _KNOWN_TO_EVERY_TRITON and not lowering.knows(capability):
            return "the installed Triton knows no such GPU"
    return None
