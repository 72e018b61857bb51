"""The `regionops` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from regionops import __version__
from regionops.cli import demo, info, run, warmup
from regionops.cli.errors import CommandError
from regionops.frameworks.settings import resolve_backend

__all__ = ["main"]

# What a shell reports for a process ended by SIGINT and by SIGPIPE.
_INTERRUPTED, _READER_GONE = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.command is None:
        parser.print_help()
        return 0
    try:
        _check_backend()
        if arguments.command == "run":
            return run.run(arguments.words, arguments.is_module)
        if arguments.command == "warmup":
            status = warmup.run(arguments)
        else:
            status = info.run() if arguments.command == "info" else demo.run(arguments.image, arguments.out)
        sys.stdout.flush()
    except CommandError as error:
        print(f"regionops {arguments.command}: {error}", file=sys.stderr)
        return error.status
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # As after `regionops info | head`. Python flushes once more at exit, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _READER_GONE
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="regionops",
        description="The region operators of object detection, for PyTorch, TensorFlow, JAX and NumPy.",
    )
    parser.add_argument("--version", action="version", version=f"regionops {__version__}")
    commands = parser.add_subparsers(dest="command", title="commands")
    commands.add_parser("info", help="show versions, devices and backends, and check each", description=info.__doc__)
    demo_parser = commands.add_parser(
        "demo", help="draw the operators at work on photographs", description=demo.__doc__
    )
    demo_parser.add_argument(
        "--image", type=Path, metavar="FILE", help="your own photograph to pool boxes from (default: a portrait)"
    )
    demo_parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        default="regionops-demo.png",
        help=f"the picture to write, as {', '.join(demo.FORMATS)} (default: %(default)s)",
    )
    run_parser = commands.add_parser(
        "run",
        help="run an unedited script or command on these operators",
        description=run.__doc__,
        usage="%(prog)s [-h] [-m] COMMAND [ARGUMENT ...]",
    )
    run_parser.add_argument("-m", dest="is_module", action="store_true", help="COMMAND is a module, as in python -m")
    run_parser.add_argument(
        "words", nargs=argparse.REMAINDER, metavar="COMMAND", help="a Python script or any program, and its arguments"
    )
    warmup.add_arguments(
        commands.add_parser("warmup", help="compile kernels ahead of time", description=warmup.__doc__)
    )
    return parser


def _check_backend() -> None:
    try:
        resolve_backend("environment", None)
    except ValueError as error:
        raise CommandError(str(error).removeprefix("environment: ")) from None
