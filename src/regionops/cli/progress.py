"""Signs of life while kernels compile."""

import contextlib
import logging
import sys
from collections.abc import Iterator

from regionops.runtime import cache


@contextlib.contextmanager
def showing_compilations() -> Iterator[None]:
    """Print a line to standard error as each kernel starts to compile."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("  %(message)s (first run only) ..."))
    level = cache.compilations.level
    cache.compilations.addHandler(handler)
    cache.compilations.setLevel(logging.INFO)
    try:
        yield
    finally:
        cache.compilations.setLevel(level)
        cache.compilations.removeHandler(handler)
