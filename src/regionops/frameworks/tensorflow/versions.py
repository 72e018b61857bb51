"""What differs between the supported releases of TensorFlow. Importing this refuses an older one."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from regionops.core.namespace import Array
from regionops.frameworks.releases import check_floor, release_of
from regionops.runtime.cpu.memory import HostArray

check_floor("TensorFlow", tf.__version__, "2.19")


def _through_buffer(tensor: Array) -> HostArray:
    return np.asarray(memoryview(tensor))


view: Callable[[Array], HostArray] = _through_buffer if release_of(tf.__version__) < (2, 20) else np.from_dlpack
"""An eager tensor in host memory, without a copy."""
