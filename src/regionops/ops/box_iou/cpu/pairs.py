"""Flattening a call's leading axes, and sharing its pairs among threads."""

import math
from collections.abc import Callable
from typing import Any

from regionops.ops.box_iou.shapes import BackwardInputs, BackwardOptions
from regionops.ops.common.cpu.jobs import run_in_parallel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.threads import useful_count


def as_batch(array: HostArray) -> HostArray:
    """With one leading axis before the last two."""
    return array.reshape(math.prod(array.shape[:-2]), *array.shape[-2:])


def as_matrices(per_pair: HostArray, aligned: bool) -> HostArray:
    """`(B, N, M)`. Row by row, each pair is a batch of its own, of one box with one other."""
    return per_pair.reshape(-1, 1, 1) if aligned else as_batch(per_pair)


def own_and_other(options: BackwardOptions, x: BackwardInputs[HostArray]) -> tuple[HostArray, HostArray, HostArray]:
    """`grad_output` as `(B, own, other)`, the own boxes, and the others."""
    grad_output = as_matrices(x.grad_output, options.aligned)
    return (grad_output.transpose(0, 2, 1), x.boxes2, x.boxes1) if options.of_boxes2 else (grad_output, *x[1:])


def run_rows(work: Callable[..., None], threads: int, pair_cost: int, matrices: HostArray, *arguments: Any) -> None:
    """Call `work(first, last, matrices, *arguments)` for ranges of all `B * N` rows. The cost is in copied elements."""
    rows = matrices.shape[0] * matrices.shape[1]
    run_in_parallel(work, rows, useful_count(threads, pair_cost * matrices.size), matrices, *arguments)
