"""Telling which functions of an unbuilt Cython module are an original's, from the sources that lie in its place."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

from regionops.compat._install.table import CYTHON_FUNCTIONS, Cython

# NumPy has dropped names that the originals use, and forks spell the same types in other ways.
_SAME_TYPES = {
    r"\bnp\.(int|int64|intp)_t\b": "np.int_t",
    r"\bdtype=(int|np\.(int_?|int64|intp))\b": "dtype=int",
    r"\bnp\.float(64)?_t\b": "np.float_t",
    r"\bDTYPE=(float|np\.float(_|64)?)\b": "DTYPE=float",
}


def folder_of(module: Cython, folders: Iterable[str]) -> Path | None:
    """The first that has the module's `.pyx`."""
    return next((Path(each) for each in folders if Path(each, module.sources[0]).is_file()), None)


def original_functions(module: Cython, folder: Path) -> list[str]:
    return [name for name, digest in function_digests(module, folder).items() if digest in CYTHON_FUNCTIONS]


def function_digests(module: Cython, folder: Path) -> dict[str, str]:
    """Each `def`'s digest covers it and all that is in no `def`: types, C functions and the module's other sources."""
    functions: dict[str, list[str]] = {}
    shared = [line for name in module.sources[1:] for line in _lines(folder / name, "//")]
    block = shared
    for line in _lines(folder / module.sources[0], "#"):
        if header := re.match(r"def (\w+)", line):
            block = functions.setdefault(header[1], [])
        elif not line.startswith((" ", ")")):
            block = shared
        block.append(line)
    return {
        name: hashlib.sha256("\n".join(shared + lines).encode()).hexdigest()[:16] for name, lines in functions.items()
    }


def _lines(file: Path, comment: str) -> list[str]:
    """Without comments and empty lines, and with no spaces but those that indent or that part two words."""
    lines = []
    for line in file.read_text(encoding="utf-8", errors="replace").splitlines() if file.is_file() else []:
        code = line.partition(comment)[0].expandtabs().rstrip()
        words = re.sub(r"(?<!\w) | (?!\w)", "", " ".join(code.split()))
        for spelling, same in _SAME_TYPES.items():
            words = re.sub(spelling, same, words)
        if words:
            lines.append(" " * (len(code) - len(code.lstrip())) + words)
    return lines
