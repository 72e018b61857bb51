"""Warnings for commands that start a Python which our `sitecustomize` does not reach.

Such a Python cannot say so itself. The command line and the shell scripts that it names are therefore read beforehand.
"""

import os
import re
from collections.abc import Iterator, Sequence

from regionops.cli import programs

_SETS_PATH = re.compile(r"(?<![\w${])PYTHONPATH=")
_KEEPS_PATH = re.compile(r"\$\{?PYTHONPATH\b|\bregionops run\b")
_UNSETS_PATH = re.compile(r"\b(unset( +[\w-]+)*|env +-u) +PYTHONPATH\b|\benv +-i\b")
# Only the interpreter's own options count, which end at the script, at -c or at -m.
_FLAGS = "[bBdiOPqRsuvx]"
_IGNORES_PATH = re.compile(rf"\bpython[\d.]*(?:\.exe)?(?: +-(?:{_FLAGS}*[WX] *\S+|{_FLAGS}+))* +-{_FLAGS}*([EIS])")


def warnings_for(arguments: Sequence[str]) -> Iterator[str]:
    for place, line in _lines(arguments):
        if _SETS_PATH.search(line) and not _KEEPS_PATH.search(line):
            yield (
                f"{place} overwrites PYTHONPATH, so nothing is replaced in a Python that gets the new value; "
                "end it with :$PYTHONPATH"
            )
        elif _UNSETS_PATH.search(line):
            yield f"{place} unsets PYTHONPATH, so nothing is replaced in a Python that starts without it"
        if option := _IGNORES_PATH.search(line):
            yield f"{place} starts Python with -{option[1]}, so nothing is replaced in it; leave that option out"


def _lines(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each with its place, in words."""
    yield "the command", " ".join(arguments)
    if not programs.is_shell_script(arguments[0]):
        yield f"line 1 of {arguments[0]}", programs.shebang(arguments[0])
    for script in _shell_scripts(arguments):
        with open(script, encoding="utf-8", errors="replace") as file:
            for number, line in enumerate(file, 1):
                yield f"line {number} of {script}", re.sub(r"(^|\s)#.*", "", line)


def _shell_scripts(arguments: Sequence[str]) -> list[str]:
    program, *rest = arguments
    scripts = [program] if programs.is_shell_script(program) else []
    if re.fullmatch(programs.SHELLS, os.path.basename(program)):
        scripts += [word for word in rest if not word.startswith("-")][:1]
    scripts += [word for word in rest if word.endswith(programs.SHELL_SUFFIXES)]
    return [path for path in dict.fromkeys(scripts) if os.path.isfile(path) and os.access(path, os.R_OK)]
