"""What differs between the supported releases of PyTorch. Importing this refuses an older one."""

import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from regionops.frameworks.releases import check_floor, lacking, release_of

check_floor("PyTorch", torch.__version__, "2.5")

ONNX_UNAVAILABLE_REASON = lacking("PyTorch", torch.__version__, "2.8", "the export")

STACKED_TYPES: tuple[type, ...] = (Tensor, torch.SymInt) if release_of(torch.__version__) < (2, 8) else (Tensor,)
"""Of the values that `torch.tensor` would turn into constants of a traced program."""

_COMPILED_VMAP_UNAVAILABLE_REASON = lacking("PyTorch", torch.__version__, "2.6", "vmap inside torch.compile")
_VARYING_LENGTH_UNAVAILABLE_REASON = lacking(
    "PyTorch", torch.__version__, "2.10", "a graph that holds nms, batched_nms or soft_nms"
)
_HOW_TO_CAPTURE = (
    f"{_VARYING_LENGTH_UNAVAILABLE_REASON}. Set torch._dynamo.config.capture_scalar_outputs = True, or use padded_nms"
)


def trim_while_compiling(arrays: Sequence[Tensor], count: Tensor) -> list[Tensor]:
    """The first `count` rows of each. If the graph has to break here, it says why."""
    if _VARYING_LENGTH_UNAVAILABLE_REASON and not torch._dynamo.config.capture_scalar_outputs:
        from torch._dynamo.comptime import comptime

        comptime(lambda tracer: tracer.graph_break(_HOW_TO_CAPTURE))
    length: Any = count.item()
    torch._check(length >= 0)
    torch._check(length <= arrays[0].shape[0])
    if not _VARYING_LENGTH_UNAVAILABLE_REASON:
        return [array[:length] for array in arrays]
    # In older releases a slice's length is an expression, which Inductor cannot match with this one.
    torch._check_is_size(length)
    return [array[torch.arange(length, device=array.device)] for array in arrays]


def check_vmap(operator: str) -> None:
    """PyTorch 2.5 fails an internal assertion in any registered rule for `vmap` while it compiles."""
    if _COMPILED_VMAP_UNAVAILABLE_REASON and torch._guards.TracingContext.try_get():
        raise NotImplementedError(f"{operator}: {_COMPILED_VMAP_UNAVAILABLE_REASON}")


def is_in_onnx_export() -> bool:
    # Asking would import `torch.onnx`.
    if "torch.onnx" not in sys.modules:
        return False
    return torch.onnx.is_in_onnx_export() or (ONNX_UNAVAILABLE_REASON is not None and _is_below_the_exporter())


def _is_below_the_exporter() -> bool:
    """Before PyTorch 2.8, only the TorchScript exporter says that it is running."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return "torch.onnx._internal.exporter._core" in modules


# As `torch.compiler.assume_constant_result` does: the compiler runs the function, and does not trace it.
_is_below_the_exporter._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_in_export() -> bool:
    """Whether `torch.export` is running. Its own function is missing in older releases, or true in any compilation."""
    if hasattr(torch.compiler, "_is_exporting_flag"):
        return torch.compiler._is_exporting_flag
    return any(frame.f_globals.get("__name__") == "torch.export._trace" for frame, _ in traceback.walk_stack(None))


is_in_export._dynamo_marked_constant = True  # type: ignore[attr-defined]


def flop_counter_of(mode: object) -> object:
    """The `FlopCounterMode` behind a dispatch mode, if it has one. In PyTorch 2.5 the mode is the counter itself."""
    return getattr(mode, "counter", mode)


def as_indices(indices: Tensor) -> Tensor:
    """Under `vmap`, indexing becomes `gather` and `scatter_add`, which older releases have for int64 alone."""
    return indices.long() if torch._C._are_functorch_transforms_active() else indices


def _any_requires_grad(*tensors: Tensor) -> bool:
    for tensor in tensors:  # noqa: SIM110  (`any` takes twice as long)
        if tensor.requires_grad:
            return True
    return False


def _unwrap(tensor: Tensor) -> Tensor:
    """The plain tensor inside the wrappers of `torch.func`."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


any_requires_grad: Callable[..., bool] = getattr(torch._C, "_any_requires_grad", _any_requires_grad)
unwrap: Callable[[Tensor], Tensor] = getattr(torch.func, "debug_unwrap", _unwrap)
