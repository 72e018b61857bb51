"""What the first word after `regionops run` names: something for this Python to run, or a program."""

import os
import re
import shlex
import shutil

from regionops.cli.errors import CommandError

# The exit statuses of a shell.
CANNOT_RUN, NOT_FOUND = 126, 127

SHELLS = r"(ba|da|k|z)?sh"
SHELL_SUFFIXES = (".sh", ".bash")
_PYTHON_SUFFIXES = (".py", ".pyc", ".pyw", ".pyz", ".zip")


def find(word: str, search_path: str) -> str | None:
    """The path of the program, or `None` for a script, a folder or an archive that this Python is to run."""
    is_path, is_python = bool(os.path.dirname(word)), word.lower().endswith(_PYTHON_SUFFIXES)
    is_here = _has_main(word) if os.path.isdir(word) else os.path.exists(word)
    if is_here and is_python:
        return None
    command = shutil.which(word, path=search_path)
    if not is_here:
        if command:
            return command
        if os.path.isdir(word):
            no_command = "" if is_path else f", and there is no command {word} on PATH"
            raise CommandError(f"the folder {word} has no __main__.py{no_command}", CANNOT_RUN)
        if re.match(r"\w+=", word):
            raise CommandError(f"{word} is not a command; set variables before `regionops run`", NOT_FOUND)
        if is_python:
            raise CommandError(f"there is no file {word}")
        raise CommandError(f"there is no file {word}" + ("" if is_path else ", and no such command on PATH"), NOT_FOUND)

    path = word if is_path else os.path.join(os.curdir, word)
    if command and not os.path.samefile(command, word):
        raise CommandError(f"{word} could be {path} or {command}; write the one that you mean")
    if not os.path.isfile(word):  # a folder, or a pipe that must not be read here
        return None
    line = shebang(word)
    if re.search(r"python[\w.]*(\s|$)", line):
        # What a shell would start keeps its interpreter, which may be another environment's.
        return path if command and os.name == "posix" else None
    if not (line or is_shell_script(word) or _is_machine_code(word)):
        return None
    if not os.access(word, os.X_OK):
        interpreter = line.removeprefix("#!").strip() or ("bash" if is_shell_script(word) else "")
        other_way = f", or write: regionops run {interpreter} {shlex.quote(word)}" if interpreter else ""
        raise CommandError(f"{word} is not executable; use chmod +x{other_way}", CANNOT_RUN)
    return path


def shebang(path: str) -> str:
    """The file's `#!` line, or nothing."""
    head = _head(path)
    return os.fsdecode(head.partition(b"\n")[0]) if head.startswith(b"#!") else ""


def is_shell_script(path: str) -> bool:
    line = shebang(path)
    return bool(re.search(rf"[/ ]{SHELLS}(\s|$)", line)) if line else path.endswith(SHELL_SUFFIXES)


def _has_main(folder: str) -> bool:
    return any(os.path.isfile(os.path.join(folder, name)) for name in ("__main__.py", "__main__.pyc"))


def _is_machine_code(path: str) -> bool:
    """Source has no zero bytes. Zip archives and bytecode, whose first number ends in CR LF, are Python's too."""
    head = _head(path)
    return b"\0" in head and not head.startswith(b"PK") and head[2:4] != b"\r\n"


def _head(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(512)
    except OSError:  # a program may be executable and not readable
        return b""
