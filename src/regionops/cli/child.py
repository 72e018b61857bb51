"""Calling a function in a process of its own.

A broken framework can crash as it is imported, and so can Triton after some versions of TensorFlow. A
separate process makes that a finding, keeps the framework's log out of the report, and gives GPU memory back.
"""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable
from typing import Any

from regionops.cli.errors import describe

_TIME_LIMIT_SECONDS = 300
# These mark our lines among whatever else a framework prints.
_RESULT, _BREAKDOWN = "regionops result: ", "regionops breakdown: "

Task = Callable[..., Iterable[object]]
"""A module's function that takes strings, and whose results JSON can hold."""


def collect(task: Task, *arguments: str) -> tuple[list[Any], str | None]:
    """The task's results, and why its process ended early if it did."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        # Both would otherwise claim most of a GPU on which someone may be training.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    }
    program = (
        # -c would put the working directory first, where a file may have a framework's name.
        "import sys; sys.path[:] = filter(None, sys.path); "
        f"from {__name__} import send; from {task.__module__} import {task.__name__} as task; send(task, *sys.argv[1:])"
    )
    try:
        child = subprocess.run(
            [sys.executable, "-c", program, *arguments],
            env=environment,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIME_LIMIT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return [], f"no answer in {_TIME_LIMIT_SECONDS} seconds"
    results, breakdown = [], None
    for line in child.stdout.splitlines():
        if line.startswith(_RESULT):
            results.append(json.loads(line.removeprefix(_RESULT)))
        elif line.startswith(_BREAKDOWN):
            breakdown = line.removeprefix(_BREAKDOWN)
    if child.returncode < 0:
        breakdown = f"the process crashed ({signal.strsignal(-child.returncode)})"
    elif child.returncode and not breakdown:
        breakdown = f"the process ended with status {child.returncode}"
    return results, breakdown


def send(task: Task, *arguments: str) -> None:
    """The other end of `collect`. Each result is sent at once, in case the next one crashes."""
    try:
        for result in task(*arguments):
            print(f"\n{_RESULT}{json.dumps(result)}", flush=True)
    except Exception as error:
        print(f"\n{_BREAKDOWN}{describe(error)}", flush=True)
