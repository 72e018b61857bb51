"""Exporting to ONNX, with no translation table from the user.

`torch.onnx.export` first captures a program, in which each primitive is one operator, and then traces that again to
make it functional. In the second pass each primitive gives way to its ONNX form. So it does not matter who called the
operator, nor whether the program was captured long before.
"""

import math
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode

from regionops.core.namespace import Array, Graph
from regionops.core.primitive import AnyPrimitive
from regionops.frameworks.torch import execution
from regionops.frameworks.torch.namespace import DTYPES, TorchNamespace
from regionops.frameworks.torch.versions import ONNX_UNAVAILABLE_REASON, is_in_onnx_export
from regionops.runtime.spec import Specs

_OLDEST_OPSET = 18  # that the exporter writes by itself. Older ones are converted from it


def register(primitive: AnyPrimitive, expanded: Callable[..., Any], library: torch.library.Library) -> None:
    """`expanded` is `expand` with the arguments of the kernel's schema. Eager calls never come here."""

    def make_functional(mode: Any, operator: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        if not is_in_onnx_export():
            return mode.__torch_dispatch__(operator, types, arguments, keywords)
        with mode:
            return expanded(*arguments)

    torch.library.register_torch_dispatch(
        f"regionops::{primitive.name}", FunctionalTensorMode, make_functional, lib=library
    )


def expand(
    primitive: AnyPrimitive, options: Any, backend: str, tensors: Sequence[Tensor], specs: Specs
) -> Sequence[Tensor]:
    graph = TorchGraph(primitive.operator)
    if primitive.onnx is None:
        raise graph.refusal()
    if ONNX_UNAVAILABLE_REASON:
        raise graph.refusal(ONNX_UNAVAILABLE_REASON)
    for name, tensor in zip(primitive.inputs.flat_names(len(tensors) + len(specs)), tensors, strict=True):
        # The exporter would round scales and thresholds to float32 without a word.
        if tensor.dtype == torch.float64 and name not in primitive.labels:
            raise graph.refusal(f"{name} must be float32, float16 or bfloat16, got float64")
    described = execution.output_specs(primitive, options, tensors, specs)
    return execution.in_memory_format(primitive.run_onnx(options, graph, tensors), described)


class TorchGraph(TorchNamespace, Graph):
    def __init__(self, operator: str) -> None:
        super().__init__()
        self.operator, self.opset = operator, _opset()
        self.isfinite = lambda array: array.abs() < math.inf  # two nodes, where `torch.isfinite` takes five

    def node(self, kind: str, inputs: Sequence[Array], shape: Sequence[Any], dtype: str, **attributes: Any) -> Array:
        sizes = [_unknown_size() if size is None else size for size in shape]
        output = torch.onnx.ops.symbolic(kind, inputs, attributes, dtype=DTYPES[dtype], shape=sizes)
        return output.to(inputs[0].device)

    def astype(self, array: Array, dtype: str) -> Array:
        # ONNX has no strides. PyTorch 2.11 cannot tell whether a tensor with a data-dependent size is contiguous.
        return array.to(DTYPES[dtype])

    def constant(self, values: Sequence[Sequence[Any]], dtype: str, like: Array) -> Array:
        # Some releases of the exporter lose a tensor that is made from a list in its second pass.
        numbers = [float(value) for row in values for value in row]
        flat = torch.onnx.ops.symbolic(
            "Constant", [], {"value_floats": numbers}, dtype=torch.float32, shape=[len(numbers)]
        )
        return flat.to(like.device, DTYPES[dtype]).reshape(len(values), -1)

    def take(self, array: Array, indices: Array) -> Array:
        return self.node("Gather", [array, indices], (*indices.shape, *array.shape[1:]), self.dtype(array))

    def take_along(self, array: Array, indices: Array) -> Array:
        shape = *indices.shape, *array.shape[2:]
        return self.node("GatherND", [array, indices[..., None]], shape, self.dtype(array), batch_dims=1)

    def first_columns(self, array: Array, limit: int | None) -> Array:
        # Before PyTorch 2.10, a slice fixes for all sizes whether the limit applies, as it does to the example's.
        if limit is None:
            return array
        bounds = [self.full((1,), value, "int64", array) for value in (0, limit, 1)]  # start, end and axis
        shape = array.shape[0], torch.sym_min(array.shape[1], limit)
        return self.node("Slice", [array, *bounds], shape, self.dtype(array))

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
