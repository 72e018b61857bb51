"""How long a process's first forward and backward pass takes, with regionops' import but not PyTorch's."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from textwrap import dedent

from benchmarks.report import Table
from benchmarks.suites import SUITES

ARGUMENTS = {operator: arguments for suite in SUITES for operator, arguments in suite.FIRST_CALLS.items()}


def tables(device: str) -> Iterator[Table]:
    def row(operator: str) -> list[str]:
        return [operator, *(f"{seconds:.1f}" for seconds in _times(operator, ARGUMENTS[operator], device))]

    # Side by side, where each process can have eight cores to itself.
    with ThreadPoolExecutor(max((os.cpu_count() or 1) // 8, 1)) as pool:
        yield Table("first-calls", ["Operator", "Empty cache (s)", "Full cache (s)"], [*pool.map(row, ARGUMENTS)])


def _times(operator: str, arguments: str, device: str) -> tuple[float, float]:
    """Seconds with an empty kernel cache and then with a full one."""
    script = f"""
        import threading, time, torch
        trained = lambda *shape: torch.randn(shape, device="{device}", requires_grad=True)
        maps, boxes = trained(1, 196, 32, 32), torch.tensor([[0.0, 1, 1, 20, 20]], device="{device}")
        arguments = {arguments}
        trained(1).clone().backward(torch.ones_like(boxes[0, :1]))  # PyTorch's own first pass imports modules
        start = time.perf_counter()
        import regionops
        output = regionops.{operator}(*arguments)
        if getattr(output, "requires_grad", False):
            output.backward(torch.ones_like(output))
        boxes.cpu()
        print(time.perf_counter() - start)
        [thread.join() for thread in threading.enumerate()[1:] if not thread.daemon]  # these fill the cache
    """
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"REGIONOPS_CACHE_DIR": folder}
        command = sys.executable, "-c", dedent(script)
        cold, warm = (float(subprocess.check_output(command, env=environment)) for _ in range(2))
    return cold, warm
