"""Signs of life while kernels compile."""

import contextlib
import logging
import sys
from collections.abc import Iterator

from regionops.runtime import notice


@contextlib.contextmanager
def showing_compilations() -> Iterator[None]:
    """Print a line to standard error as each kernel starts to compile."""
    notice.silence()
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("  %(message)s (first run only) ..."))
    level = notice.logger.level
    notice.logger.addHandler(handler)
    notice.logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        notice.logger.setLevel(level)
        notice.logger.removeHandler(handler)
