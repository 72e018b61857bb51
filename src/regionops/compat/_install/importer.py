"""Who is importing, and what. A finder is told neither, so both are read from the stack."""

import re
import sys
from collections.abc import Iterator
from types import CodeType, FrameType

_MACHINERY = r"importlib(\..+)?|_frozen_importlib\w*|pkgutil|regionops\.compat\._install(\..+)?"


def importer_uses(symbols: str) -> bool:
    """Whether the importer's code has a name that matches the pattern."""
    return any(re.fullmatch(symbols, name) for frame in _callers() for name in _names(frame.f_code))


def importer_global(name: str) -> str:
    """The importer's `__name__` or `__file__`, or nothing if it has none."""
    return str(next((frame.f_globals.get(name) for frame in _callers()), None) or "")


def import_targets() -> list[str]:
    """The modules that the import is for, as opposed to the packages on the way. Some may turn out to be attributes."""
    import dis

    name = None
    for frame in _stack():
        if not _is_machinery(frame):
            break
        if frame.f_code.co_name == "_find_and_load":
            name = frame.f_locals["name"]
    if name is None:
        return []
    # A statement's names after `import` are the constant that is loaded last.
    done = [each for each in dis.get_instructions(frame.f_code) if each.offset <= frame.f_lasti]
    done = [each for each in done if each.opname != "EXTENDED_ARG"]
    members = done[-2].argval if done and done[-1].opname == "IMPORT_NAME" else None
    return [name, *(f"{name}.{member}" for member in members or ())]


def _callers() -> Iterator[FrameType]:
    """The importer and the functions that called it, as far as the top level of a module."""
    for frame in _stack():
        if not _is_machinery(frame):
            yield frame
            if frame.f_code.co_name == "<module>":
                return


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_machinery(frame: FrameType) -> bool:
    return re.fullmatch(_MACHINERY, str(frame.f_globals.get("__name__"))) is not None


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
