"""The PyTorch adapter. Importing it registers every primitive."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from regionops.frameworks.torch import versions  # first, since it refuses a release that is too old

# isort: split
from regionops.core.namespace import Array
from regionops.core.op import AnyOp
from regionops.core.primitive import AnyPrimitive
from regionops.frameworks.base import Framework, varying_length
from regionops.frameworks.settings import checks_on_device
from regionops.frameworks.torch import autograd, eager, execution, library, views
from regionops.frameworks.torch.namespace import NAMESPACE
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.spec import Specs


class TorchFramework(Framework):
    name = "PyTorch"
    namespace = NAMESPACE

    def adopt(self, value: object) -> Array | None:
        return value if isinstance(value, torch.Tensor) else None

    def device(self, array: Array) -> object:
        return array.device

    def as_factor(self, array: Array) -> Array:
        kind = array.device.type
        narrows = array.dtype in (torch.float32, torch.float16, torch.bfloat16) and kind != "meta"
        return array.to(torch.get_autocast_dtype(kind)) if narrows and torch.is_autocast_enabled(kind) else array

    def _apply(self, op: AnyOp, options: Any, backend: str, arrays: Sequence[Array]) -> Sequence[Array]:
        if execution.is_plain_eager(arrays):
            # Going through the dispatcher would cost more than a small call does altogether.
            if arrays[0].is_cuda and forward_ad._current_level < 0:
                return eager.apply(op, options, backend, arrays)
            return autograd.apply(op, options, backend, arrays, execution.execute)
        if not torch.compiler.is_compiling() and autograd.needs_stock_operations(arrays):
            return autograd.apply_stock(op, options, backend, arrays)
        return autograd.dispatch(op.forward, options, backend, arrays, ())

    def _call(
        self, primitive: AnyPrimitive, options: Any, backend: str, arrays: Sequence[Array], specs: Specs
    ) -> Sequence[Array]:
        if primitive.is_backward:
            return autograd.run_backward(backend, primitive, options, arrays, specs)
        if execution.is_plain_eager(arrays) and not autograd.needs_stock_operations(arrays):
            return execution.execute(primitive, options, backend, arrays, ())
        return autograd.evaluate(primitive, options, backend, arrays, autograd.dispatch)

    def _trim(self, operator: str, arrays: Sequence[Array], length: Array) -> Sequence[Array]:
        if torch.compiler.is_compiling():
            return versions.trim_while_compiling(arrays, length)
        if length.is_meta or torch._C._functorch.is_batchedtensor(length):
            raise varying_length(operator, "meta tensors and vmap")
        if not torch._C._is_tracing():
            length = length.item()  # TorchScript's tracer would take the number for a constant
        return [array[:length] for array in arrays]

    def peek(self, array: Array) -> HostArray | None:
        is_on_host = array.is_cpu
        if not (is_on_host or checks_on_device()) or not execution.is_plain_eager((array,)):
            return None
        if not is_on_host and (array.is_meta or (array.is_cuda and torch.cuda.is_current_stream_capturing())):
            return None
        if array.layout is not torch.strided:
            return None
        array = array if is_on_host else array.cpu()
        return views.view(array, views.layout(array.shape, array.stride(), array.dtype))

    def peek_list(self, array: Array) -> Any:
        # torch.compile traces NumPy's arrays as it does tensors.
        return None if torch.compiler.is_dynamo_compiling() else super().peek_list(array)

    def from_host(self, array: Array, like: Array) -> Array:
        tensor = array if isinstance(array, torch.Tensor) else torch.as_tensor(array)
        source, target = tensor.device.type, like.device.type  # PyTorch 2.5 cannot trace `is_cpu` in a backward pass
        return tensor.to(like.device, non_blocking=target == "cuda") if source == "cpu" and target != "cpu" else tensor

    def table(self, rows: tuple[tuple[int, ...], ...], like: Array) -> Array:
        """A cached table is detached, since a hook for saved tensors may move or replace the `data` of what it gets."""
        if execution.is_plain_eager((like,)):
            if like.is_cpu:
                return _table(rows, like.device, 0).detach()
            if like.is_cuda and not torch.cuda.is_current_stream_capturing():  # a graph would outlive the cache's entry
                return _table(rows, like.device, torch._C._cuda_getCurrentRawStream(like.get_device())).detach()
        return NAMESPACE.constant(rows, "int64", like)


@functools.lru_cache(maxsize=256)
def _table(rows: tuple[tuple[int, ...], ...], device: torch.device, stream: int) -> torch.Tensor:
    """Each stream has its own, since only the stream that copies it is sure to find it there."""
    with torch.inference_mode(False):  # a later call may save it for its backward pass
        return torch.tensor(rows, dtype=torch.int64, device="cpu").to(device, non_blocking=True)


TORCH = TorchFramework()
library.register()
