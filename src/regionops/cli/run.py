"""Run a Python script with the stand-ins in place of the originals, and with torchvision patched if it is imported."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from regionops.cli.errors import CommandError

_STARTUP = Path(__file__).with_name("startup")


def run(command: Sequence[str], is_module: bool) -> int:
    """Hand over to a new Python, which finds our `sitecustomize` on its path.

    The script then starts, fails and ends exactly as it would without us, and the Pythons that it starts in turn,
    such as spawned workers and the ranks of `torchrun`, get the same replacements.
    """
    command = command[1:] if command[:1] == ["--"] else command
    if not command:
        raise CommandError("name a script, as in: regionops run train.py --epochs 3")
    if not is_module and not os.path.exists(command[0]):
        raise CommandError(f"there is no file {command[0]}")
    arguments = [sys.executable, "-m" if is_module else "--", *command]
    path = os.pathsep.join(filter(None, [str(_STARTUP), os.getenv("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path}
    if os.name == "posix":
        os.execve(sys.executable, arguments, environment)
    return subprocess.call(arguments, env=environment)
