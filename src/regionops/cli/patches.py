"""Whether `regionops run` can patch a library, found out by reading its source or trying it in another process."""

import functools
import importlib
from collections.abc import Iterator

from regionops.cli import child
from regionops.cli.errors import describe, one_line
from regionops.cli.startup.libraries import Library
from regionops.compat._attention import layout, libraries

_survey = functools.cache(layout.survey)


def obstacle(library: Library) -> str | None:
    """Why it cannot."""
    if library.name in libraries.BY_NAME:
        modules = _survey(libraries.BY_NAME[library.name])
        if not modules:
            return "no deformable attention was found in it"
        return next(iter(modules.values())) if all(modules.values()) else None
    reasons, breakdown = child.collect(_obstacles, library.name, library.patcher)
    return reasons[0] if reasons else breakdown


def modules_left_out(library: Library) -> dict[str, str]:
    """Those that the patch would leave as they are, each with the reason."""
    modules = _survey(libraries.BY_NAME[library.name]) if library.name in libraries.BY_NAME else {}
    return {name: reason for name, reason in modules.items() if reason}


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
