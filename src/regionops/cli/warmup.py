"""Compile the kernels of the usual calls into the cache, as for a container image. This needs no GPU."""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import re
import signal
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import Connection

from regionops.cli.errors import CommandError, one_line
from regionops.cli.precompile import OPERATORS, warm_up
from regionops.frameworks.settings import host_unavailable_reason
from regionops.ops.common.warmup import LAYOUTS, Setting
from regionops.runtime import cache, notice
from regionops.runtime.cpu import threads
from regionops.runtime.cuda import targets
from regionops.runtime.loading import compile_lock, sigint_blocked
from regionops.runtime.spec import FLOAT_TYPES

_MOST_PROCESSES = 8  # each holds a compiler, of half a gigabyte
_MOST_CHANNELS, _LARGEST_OUTPUT = 4096, 64  # warming up the CPU takes real arrays


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(flag: str, default: Sequence[object], metavar: str, help: str, kind: type = str) -> None:
        help = f"{help} (default: {' '.join(map(str, default))})"
        parser.add_argument(flag, nargs="+", type=kind, default=default, metavar=metavar, help=help)

    # By itself argparse would show the operators last, where an option takes them for more of its own values.
    parser.usage = "%(prog)s [OPERATOR ...] [options]"
    parser.add_argument("operators", nargs="*", metavar="OPERATOR", help=f"of {', '.join(OPERATORS)} (default: all)")
    parser.add_argument("--device", nargs="+", help="cpu, or a kind of GPU such as sm_90 (default: this machine's)")
    add("--dtype", ["float32"], "TYPE", f"of {', '.join(FLOAT_TYPES)}")
    add("--layout", ["NCHW"], "LAYOUT", f"of {', '.join(LAYOUTS)}")
    add("--channels", [256], "COUNT", "of the maps", int)
    add("--output-size", [7, 14], "SIDE", "of pooled results", int)


def run(arguments: argparse.Namespace) -> int:
    operators, settings = _operators(arguments.operators), _settings(arguments)
    capabilities = {device: _capability(device) for device in arguments.device or _own_devices()}
    _check_cache()
    jobs = list(itertools.product(capabilities, operators))
    processes, start = min(threads.default_count(), _MOST_PROCESSES, len(jobs)), time.monotonic()
    print(f"Compiling for {', '.join(capabilities)} into {cache.folder()}", flush=True)
    with _workers(processes) as pool:
        # The mask covers the workers' imports, before `_start_worker`. Without the lock, another thread could take the
        # signal, and this one stop with a worker half started.
        with compile_lock(), sigint_blocked():
            labels = {
                pool.submit(_warm_up_all, operator, settings, capabilities[device]): f"{operator} for {device}"
                for device, operator in jobs
            }
        for number, job in enumerate(as_completed(labels), 1):
            error = job.exception()
            if isinstance(error, BrokenProcessPool):  # all unfinished jobs get it, so it says nothing of this one
                raise CommandError("a compiler crashed; if memory ran out, save some with OMP_NUM_THREADS=1")
            if error:
                raise CommandError(f"cannot compile {labels[job]}: {one_line(error)}")
            print(f"[{number}/{len(jobs)}] {labels[job]}, after {time.monotonic() - start:.0f} s", flush=True)
    return 0


@contextlib.contextmanager
def _workers(count: int) -> Iterator[ProcessPoolExecutor]:
    """They end with the block, or with this process if it is killed. A plain pool's would then wait for ever."""
    context = multiprocessing.get_context("spawn")
    lifeline, own_end = context.Pipe(duplex=False)
    with ProcessPoolExecutor(count, context, _start_worker, (lifeline,)) as pool, lifeline, own_end:
        yield pool


def _start_worker(lifeline: Connection) -> None:
    def exit_when_cut() -> None:
        lifeline.poll(None)
        os._exit(0)

    notice.silence()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the workers too, and each would print a traceback
    threading.Thread(target=exit_when_cut, daemon=True).start()


def _warm_up_all(operator: str, settings: Sequence[Setting], capability: int | None) -> None:
    for setting in settings:
        warm_up(operator, setting, capability)


def _operators(names: Sequence[str]) -> list[str]:
    _check_choices("an operator", names, list(OPERATORS))
    return list(dict.fromkeys(names or OPERATORS))


def _settings(arguments: argparse.Namespace) -> list[Setting]:
    _check_choices("--dtype", arguments.dtype, FLOAT_TYPES)
    _check_choices("--layout", arguments.layout, LAYOUTS)
    _check_sizes("--channels", arguments.channels, _MOST_CHANNELS)
    _check_sizes("--output-size", arguments.output_size, _LARGEST_OUTPUT)
    fields = arguments.dtype, arguments.layout, arguments.channels, arguments.output_size
    return list(itertools.starmap(Setting, itertools.product(*fields)))


def _check_choices(subject: str, given: Sequence[str], choices: Sequence[str]) -> None:
    for each in given:
        if each not in choices:
            raise CommandError(f"{subject} must be one of {', '.join(choices)}, got {each!r}")


def _check_sizes(flag: str, sizes: Sequence[int], most: int) -> None:
    for size in sizes:
        if not 1 <= size <= most:
            raise CommandError(f"{flag} must be between 1 and {most}, got {size}")


def _own_devices() -> list[str]:
    return ["cpu", *(f"sm_{each}" for each in targets.capabilities() if targets.unavailable_reason(each) is None)]


def _capability(device: str) -> int | None:
    if device == "cpu":
        if reason := host_unavailable_reason():
            raise CommandError(f"cannot compile for cpu: {reason}")
        return None
    if not (match := re.fullmatch(r"sm_([0-9]{2,3})", device)):
        raise CommandError(f"--device must be cpu or a compute capability such as sm_90, got {device!r}")
    if unavailable_reason := targets.unavailable_reason(int(match[1])):
        raise CommandError(f"cannot compile for {device}: {unavailable_reason}")
    return int(match[1])


def _check_cache() -> None:
    """Kernels would compile all the same, and be lost."""
    try:
        cache.folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache.folder()).close()
    except OSError as error:
        raise CommandError(f"cannot write to {cache.folder()}: {one_line(error)}; set REGIONOPS_CACHE_DIR") from None
