"""Run a script or any command, with the stand-ins in place of the originals and libraries patched in each Python."""

import errno
import os
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from regionops.cli import programs, unreached
from regionops.cli.errors import CommandError, one_line
from regionops.cli.startup import say

_SITECUSTOMIZE_FOLDER = str(Path(__file__).with_name("startup") / "path")


def run(command: Sequence[str], is_module: bool) -> int:
    """Hand over to the command, with our `sitecustomize` on `PYTHONPATH`.

    It then starts, fails and ends exactly as it would without us, and the Pythons that it starts in turn, such as
    spawned workers and the ranks of `torchrun`, get the same replacements.
    """
    command = command[1:] if command[:1] == ["--"] else command
    if not command or not command[0]:
        raise CommandError("name a script or a command, as in: regionops run train.py --epochs 3")
    python_path = os.pathsep.join(filter(None, [_SITECUSTOMIZE_FOLDER, os.getenv("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": python_path}
    search_path = _search_path()
    program = None if is_module else programs.find(command[0], search_path)
    if program is None:
        return _hand_over([sys.executable, "-m" if is_module else "--", *command], environment)
    arguments = [program, *command[1:]]
    for warning in unreached.warnings_for(arguments):
        say(warning)
    return _hand_over(arguments, environment | {"PATH": search_path})


def _search_path() -> str:
    """`PATH`, led by this Python's own commands if it lacks them, as in an environment that is not activated."""
    folders, own = os.get_exec_path(), sysconfig.get_path("scripts")
    is_listed = os.path.realpath(own) in map(os.path.realpath, folders)
    return os.pathsep.join(folders if is_listed else [own, *folders])


def _hand_over(arguments: list[str], environment: dict[str, str]) -> int:
    try:
        if sys.platform == "win32":
            signal.signal(signal.SIGINT, lambda *_: None)  # the command gets Ctrl-C too, and decides whether to end
            return subprocess.call(arguments, env=environment)
        # Python ignores these two, and a program inherits what is ignored.
        for number in signal.SIGPIPE, signal.SIGXFSZ:
            signal.signal(number, signal.SIG_DFL)
        os.execve(arguments[0], arguments, environment)
    except OSError as error:
        program, reason = arguments[0], one_line(error)
        line = programs.shebang(program)
        if error.errno == errno.ENOEXEC and programs.is_shell_script(program) and sys.platform != "win32":
            return _hand_over(["/bin/sh", *arguments], environment)  # as a shell does without a #! line
        if error.errno == errno.ENOENT and line:
            reason = f"its first line, {line!r}, names an interpreter that does not exist"
        raise CommandError(f"cannot run {program}: {reason}", programs.CANNOT_RUN) from None
