"""Running a primitive on real tensors, on whatever device they are."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _has_storage, _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_compiling

from regionops.core.primitive import AnyPrimitive
from regionops.frameworks.settings import fall_back, uses_host_kernels
from regionops.frameworks.torch import views
from regionops.frameworks.torch.namespace import DTYPE_NAMES, DTYPES, NAMESPACE
from regionops.runtime.cuda import launcher, targets
from regionops.runtime.cuda.compiler import BackwardLaunches
from regionops.runtime.cuda.lowering import KernelError
from regionops.runtime.cuda.recipe import POINTER_ALIGNMENT, Recipe
from regionops.runtime.spec import Spec, Specs

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)

# What compiled models allocate with. They skip the dispatcher and take half the time, but know only the current GPU.
_empty_on_host = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
_empty_on_current_gpu = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)

# Small calls are bound by Python, so all that follows from shapes, strides and types is worked out once. The CPU has
# a table of its own, so that its plans never push out a GPU's, which take far longer to make.
plans: dict[object, Any] = {}
_host_plans: dict[object, Any] = {}
_MAX_PLANS = 2048


def is_plain_eager(tensors: Sequence[Tensor]) -> bool:
    """Whether these are ordinary tensors and nothing is tracing, transforming or intercepting the call."""
    if is_compiling() or _len_torch_dispatch_stack() or _are_functorch_transforms_active() or _is_tracing():
        return False
    for tensor in tensors:
        # The last two have values that their memory does not hold. The backward pass of `sgn` gives such zeros.
        if type(tensor) not in _PLAIN_TYPES or not _has_storage(tensor) or tensor.is_neg() or tensor._is_zerotensor():
            return False
    return True


def spec_of(tensor: Tensor) -> Spec:
    """It names the memory format, for outputs that follow it. A gradient that does saves autograd a copy."""
    shape = tuple(tensor.shape)
    is_permuted = len(shape) == 4 and tensor.layout is torch.strided and not tensor.is_contiguous()
    channels_last = is_permuted and bool(tensor.stride(1) == 1) and bool(tensor.stride(3) <= tensor.stride(2))
    return Spec(shape, DTYPE_NAMES[tensor.dtype], channels_last)


def output_specs(primitive: AnyPrimitive, options: Any, tensors: Sequence[Tensor], specs: Specs) -> Sequence[Spec]:
    """Check a call, and describe its outputs."""
    names = primitive.inputs.flat_names(len(tensors) + len(specs))
    for name, tensor in zip(names, tensors, strict=False):
        if tensor.device != tensors[0].device:
            raise ValueError(
                f"{primitive.operator}: {name} must be on the device of {names[0]}, {tensors[0].device}, "
                f"got {tensor.device}"
            )
        if tensor.layout != torch.strided:
            raise TypeError(f"{primitive.operator}: {name} must be a dense tensor, got {tensor.layout}")
    return primitive.output_specs(options, [*map(spec_of, tensors), *specs])


def allocate(spec: Spec, device: torch.device) -> Tensor:
    memory_format = torch.channels_last if spec.channels_last else torch.contiguous_format
    return torch.empty(spec.shape, dtype=DTYPES[spec.dtype], device=device, memory_format=memory_format)


def execute(
    primitive: AnyPrimitive, options: Any, backend: str, tensors: Sequence[Tensor], specs: Specs
) -> Sequence[Tensor]:
    """The kernel's outputs. Gradients are the caller's business."""
    first = tensors[0]
    if first.is_cuda and backend != "portable":
        reason = unavailable_reason(first.get_device())
        if reason is None:
            try:
                return _launch(primitive, options, tensors, specs)
            except KernelError as error:
                reason = str(error)
        fall_back(primitive.operator, backend, reason, mendable=True)
    if first.is_cpu and uses_host_kernels(primitive.operator, backend):
        return _compute_on_host(primitive, options, tensors, specs)

    described = output_specs(primitive, options, tensors, specs)
    if first.is_meta:
        return [allocate(spec, first.device) for spec in described]
    if backend != "portable":
        fall_back(primitive.operator, backend, f"there are no kernels for {first.device.type} devices")
    with torch.no_grad():
        return in_memory_format(primitive.run_portable(options, NAMESPACE, tensors, specs), described)


def in_memory_format(outputs: Sequence[Tensor], described: Sequence[Spec]) -> list[Tensor]:
    return [
        output.contiguous(memory_format=torch.channels_last) if spec.channels_last else output
        for output, spec in zip(outputs, described, strict=True)
    ]


@functools.cache
def unavailable_reason(index: int) -> str | None:
    """Why the Triton kernels cannot run on this GPU, if they cannot."""
    if torch.version.hip:
        return "there are no kernels for AMD GPUs"
    if not torch.cuda.is_available():  # so these are fake tensors, which are being exported for another machine
        return None
    major, minor = torch.cuda.get_device_capability(index)
    return targets.unavailable_reason(10 * major + minor)


def _compute_on_host(
    primitive: AnyPrimitive, options: Any, tensors: Sequence[Tensor], specs: Specs
) -> Sequence[Tensor]:
    form = [primitive, options, specs]
    for tensor in tensors:
        is_ordinary = tensor.is_cpu and tensor.layout is torch.strided
        form += (tensor.shape, tensor.stride(), tensor.dtype) if is_ordinary else (None,)
    key = tuple(form)
    allocations, layouts, output_layouts = _host_plans.get(key) or remember(
        _host_plans, key, _plan_for_host(primitive, options, tensors, specs)
    )
    outputs = [_empty_on_host(*allocation) for allocation in allocations]
    arrays = [*map(views.view, tensors, layouts)]
    primitive.run_cpu(options, torch.get_num_threads(), arrays, specs, [*map(views.view, outputs, output_layouts)])
    return outputs


def _plan_for_host(
    primitive: AnyPrimitive, options: Any, tensors: Sequence[Tensor], specs: Specs
) -> tuple[Any, Any, Any]:
    """How to allocate each output, and how NumPy sees each tensor and each output."""
    described = output_specs(primitive, options, tensors, specs)
    allocations = [(tuple(spec.shape), spec.strides(), DTYPES[spec.dtype]) for spec in described]
    layouts = [views.layout(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]
    return allocations, layouts, [views.layout(*allocation) for allocation in allocations]


def _launch(primitive: AnyPrimitive, options: Any, tensors: Sequence[Tensor], specs: Specs) -> Sequence[Tensor]:
    rows = primitive.row_step and _row_count(primitive, tensors)
    form, addresses = [primitive, options, specs], []
    for tensor in tensors:
        address = tensor.data_ptr()
        shape = _with_spare_rows(primitive, rows, tensor) if rows else tensor.shape
        form += shape, tensor.stride(), tensor.dtype, tensor.get_device(), address % POINTER_ALIGNMENT == 0
        addresses.append(address)
    key = tuple(form)
    plan: Plan = plans.get(key) or remember(plans, key, Plan(primitive, options, tensors, specs))
    return plan.run(addresses, rows)


class Plan:
    """A kernel's allocations and launches on a GPU, for all tensors of the same form as these. It checks them."""

    def __init__(
        self,
        primitive: AnyPrimitive,
        options: Any,
        tensors: Sequence[Tensor],
        specs: Specs = (),
        backward: BackwardLaunches | None = None,
    ) -> None:
        self._device, self._index = tensors[0].device, tensors[0].get_device()
        gpu = launcher.device(self._index)
        recipe = record(primitive, options, tensors, specs, gpu.capability)
        self.output_count = recipe.output_count
        self._allocations = [
            (None if recipe.has_row_count(place) else tuple(spec.shape), spec.strides(), DTYPES[spec.dtype])
            for place, spec in enumerate(recipe.allocations)
        ]
        self._launches = launcher.Plan(recipe, gpu, backward)

    def run(self, addresses: list[int], rows: int = 0) -> list[Tensor]:
        """The outputs. The list of the tensors' addresses is used up."""
        empty: Any = _empty_on_current_gpu
        if empty is None or self._index != torch._C._cuda_getDevice():
            empty = functools.partial(_empty_on, self._device)
        # Scratch is freed on return. The allocator reuses it only for later work on this same stream.
        made = []
        for size, strides, dtype in self._allocations:
            tensor = empty((rows,) if size is None else size, strides, dtype)
            made.append(tensor)
            addresses.append(tensor.data_ptr())
        addresses.append(rows)
        self._launches.launch(torch._C._cuda_getCurrentRawStream(self._index), addresses)
        return made[: self.output_count]


def _empty_on(device: torch.device, size: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(size, strides, dtype=dtype, device=device)


def _row_count(primitive: AnyPrimitive, tensors: Sequence[Tensor]) -> int:
    """The number of rows if the primitive is planned for a multiple of its `row_step`, and otherwise 0."""
    if not primitive.row_step:
        return 0
    for tensor in tensors:
        if tensor.ndim == 0:
            return 0
    return tensors[0].shape[0]


def _with_spare_rows(primitive: AnyPrimitive, rows: int, tensor: Tensor) -> tuple[int, ...]:
    """Lengths that differ still do, and so find no plan that would let them past the checks."""
    length, *others = tensor.shape
    return length + -rows % primitive.row_step, *others


def remember(table: dict[object, Any], key: object, plan: Any) -> Any:
    if len(table) >= _MAX_PLANS:
        table.clear()
    table[key] = plan
    return plan


def record(primitive: AnyPrimitive, options: Any, tensors: Sequence[Tensor], specs: Specs, capability: int) -> Recipe:
    outputs, described = output_specs(primitive, options, tensors, specs), [*map(spec_of, tensors)]
    if rows := _row_count(primitive, tensors):
        shapes = [_with_spare_rows(primitive, rows, tensor) for tensor in tensors]
        described = [spec._replace(shape=shape) for spec, shape in zip(described, shapes, strict=True)]
        outputs = primitive.output_specs(options, described)
    arrays = [
        (spec, tensor.stride(), tensor.data_ptr() % POINTER_ALIGNMENT == 0)
        for spec, tensor in zip(described, tensors, strict=True)
    ]
    return primitive.record(options, arrays, specs, outputs, has_spare_rows=rows > 0, capabilities=[capability])
