"""Whether `regionops run` can patch a library, found out by trying it in a process of its own."""

import importlib
from collections.abc import Iterator

from regionops.cli import child
from regionops.cli.errors import describe, one_line
from regionops.cli.startup.libraries import Library


def obstacle(library: Library) -> str | None:
    """Why it cannot."""
    reasons, breakdown = child.collect(_obstacles, library.name, library.patcher)
    return reasons[0] if reasons else breakdown


def _obstacles(name: str, patcher: str) -> Iterator[str]:
    try:
        importlib.import_module(name)
    except Exception as error:
        yield f"it cannot be imported ({describe(error)})"
        return
    try:
        importlib.import_module(patcher).patch()
    except Exception as error:
        yield one_line(error).removeprefix("patch: ")
