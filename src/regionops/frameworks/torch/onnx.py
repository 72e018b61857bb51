"""Exporting to ONNX, with no translation table from the user.

`torch.onnx.export` first captures a program, in which each kernel is one operator, and then traces that again to
make it functional. In the second pass each kernel gives way to its ONNX form. So it does not matter who called the
operator, nor whether the program was captured long before.
"""

import math
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode

from regionops.frameworks.base import Graph
from regionops.frameworks.contract import Array, Kernel, Options
from regionops.frameworks.torch import execution
from regionops.frameworks.torch.namespace import DTYPES, TorchNamespace
from regionops.runtime.spec import Specs

_OLDEST_OPSET = 18  # that the exporter writes by itself. Older ones are converted from it


def is_exporting() -> bool:
    # Asking would import `torch.onnx`.
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def register(kernel: Kernel, expanded: Callable[..., Any], library: torch.library.Library) -> None:
    """`expanded` is `expand` with the arguments of the kernel's schema. Eager calls never come here."""

    def make_functional(mode: Any, operator: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        if not is_exporting():
            return mode.__torch_dispatch__(operator, types, arguments, keywords)
        with mode:
            return expanded(*arguments)

    torch.library.register_torch_dispatch(
        f"regionops::{kernel.name}", FunctionalTensorMode, make_functional, lib=library
    )


def expand(kernel: Kernel, options: Options, backend: str, tensors: Sequence[Tensor], like: Specs) -> Sequence[Tensor]:
    graph = TorchGraph(kernel.operator)
    if kernel.onnx is None:
        raise graph.refusal()
    for name, tensor in zip(kernel.names(len(tensors)), tensors, strict=True):
        # The exporter would round scales and thresholds to float32 without a word.
        if tensor.dtype == torch.float64 and name not in kernel.labels:
            raise graph.refusal(f"{name} must be float32, float16 or bfloat16, got float64")
    specs = execution.result_specs(kernel, options, tensors, like)
    return execution.in_memory_format(kernel.onnx(options, graph, *tensors), specs)


class TorchGraph(TorchNamespace, Graph):
    def __init__(self, operator: str) -> None:
        super().__init__()
        self.operator, self.opset = operator, _opset()
        self.isfinite = lambda array: array.abs() < math.inf  # two nodes, where `torch.isfinite` takes five

    def node(self, kind: str, inputs: Sequence[Array], shape: Sequence[Any], dtype: str, **attributes: Any) -> Array:
        sizes = [_unknown_size() if size is None else size for size in shape]
        result = torch.onnx.ops.symbolic(kind, inputs, attributes, dtype=DTYPES[dtype], shape=sizes)
        return result.to(inputs[0].device)

    def take(self, array: Array, indices: Array) -> Array:
        return self.node("Gather", [array, indices], (*indices.shape, *array.shape[1:]), self.dtype(array))

    def take_along(self, array: Array, indices: Array) -> Array:
        shape = *indices.shape, *array.shape[2:]
        return self.node("GatherND", [array, indices[..., None]], shape, self.dtype(array), batch_dims=1)

    def argsort(self, array: Array) -> Array:
        # The exporter has no stable sort. This one becomes a TopK, which ONNX defines to be stable.
        return torch.sort(array).indices


def _opset() -> int:
    """What the export in progress was asked for. PyTorch tells no operator, so it is read from the exporter's frame."""
    for frame, _ in traceback.walk_stack(None):
        is_exporter = frame.f_globals.get("__name__", "").startswith("torch.onnx.")
        if is_exporter and isinstance(opset := frame.f_locals.get("opset_version"), int):
            return opset
    return _OLDEST_OPSET


def _unknown_size() -> Any:
    """A new symbol. It only names an axis: what would compute it is dropped from the graph."""
    size = torch.empty((), dtype=torch.int64).item()
    torch._check(size >= 0)
    return size
