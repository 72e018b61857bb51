"""Running a kernel on real tensors, on whatever device they are."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _has_storage, _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_compiling

from regionops.frameworks.base import run_on_host
from regionops.frameworks.contract import Kernel, Options
from regionops.frameworks.settings import fall_back
from regionops.frameworks.torch import views
from regionops.frameworks.torch.namespace import DTYPE_NAMES, DTYPES, NAMESPACE
from regionops.runtime.cuda import launcher, targets
from regionops.runtime.cuda.compiler import KernelError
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
    """It names the memory format, for results that follow it. A gradient that does saves autograd a copy."""
    shape = tuple(tensor.shape)
    is_permuted = len(shape) == 4 and tensor.layout is torch.strided and not tensor.is_contiguous()
    channels_last = is_permuted and bool(tensor.stride(1) == 1) and bool(tensor.stride(3) <= tensor.stride(2))
    return Spec(shape, DTYPE_NAMES[tensor.dtype], channels_last)


def result_specs(kernel: Kernel, options: Options, tensors: Sequence[Tensor], like: Specs) -> Sequence[Spec]:
    """Check a call, and describe its results."""
    names = kernel.names(len(tensors))
    for name, tensor in zip(names, tensors, strict=True):
        if tensor.device != tensors[0].device:
            raise ValueError(
                f"{kernel.operator}: {name} must be on the device of {names[0]}, {tensors[0].device}, "
                f"got {tensor.device}"
            )
        if tensor.layout != torch.strided:
            raise TypeError(f"{kernel.operator}: {name} must be a dense tensor, got {tensor.layout}")
    return kernel.results(options, *map(spec_of, tensors), *like)


def allocate(spec: Spec, device: torch.device) -> Tensor:
    memory_format = torch.channels_last if spec.channels_last else torch.contiguous_format
    return torch.empty(spec.shape, dtype=DTYPES[spec.dtype], device=device, memory_format=memory_format)


def execute(kernel: Kernel, options: Options, backend: str, tensors: Sequence[Tensor], like: Specs) -> Sequence[Tensor]:
    """The kernel's results. Gradients are the caller's business."""
    first = tensors[0]
    if first.is_cuda and backend != "portable":
        obstacle = gpu_obstacle(first.get_device())
        if obstacle is None:
            try:
                return _launch(kernel, options, tensors, like)
            except KernelError as error:
                obstacle = str(error)
        fall_back(kernel.operator, backend, obstacle, mendable=True)
    if first.is_cpu and backend != "portable":
        return _compute_on_host(kernel, options, tensors, like)

    specs = result_specs(kernel, options, tensors, like)
    if first.is_meta:
        return [allocate(spec, first.device) for spec in specs]
    if backend != "portable":
        fall_back(kernel.operator, backend, f"there are no kernels for {first.device.type} devices")
    with torch.no_grad():
        return in_memory_format(kernel.portable(options, NAMESPACE, *tensors, *like), specs)


def in_memory_format(results: Sequence[Tensor], specs: Sequence[Spec]) -> list[Tensor]:
    return [
        result.contiguous(memory_format=torch.channels_last) if spec.channels_last else result
        for result, spec in zip(results, specs, strict=True)
    ]


@functools.cache
def gpu_obstacle(index: int) -> str | None:
    """Why the Triton kernels cannot run on this GPU, if they cannot."""
    if torch.version.hip:
        return "there are no kernels for AMD GPUs"
    if not torch.cuda.is_available():  # so these are fake tensors, which are being exported for another machine
        return None
    major, minor = torch.cuda.get_device_capability(index)
    return targets.obstacle(10 * major + minor)


def _compute_on_host(kernel: Kernel, options: Options, tensors: Sequence[Tensor], like: Specs) -> Sequence[Tensor]:
    form = [kernel, options, like]
    for tensor in tensors:
        is_ordinary = tensor.is_cpu and tensor.layout is torch.strided
        form += (tensor.shape, tensor.stride(), tensor.dtype) if is_ordinary else (None,)
    key = tuple(form)
    allocations, layouts, result_layouts = _host_plans.get(key) or remember(
        _host_plans, key, _plan_for_host(kernel, options, tensors, like)
    )
    results = [_empty_on_host(*allocation) for allocation in allocations]
    arrays = [*map(views.view, tensors, layouts)]
    run_on_host(kernel, options, torch.get_num_threads(), arrays, [*map(views.view, results, result_layouts)])
    return results


def _plan_for_host(kernel: Kernel, options: Options, tensors: Sequence[Tensor], like: Specs) -> tuple[Any, Any, Any]:
    """How to allocate each result, and how NumPy sees each tensor and each result."""
    specs = result_specs(kernel, options, tensors, like)
    allocations = [(tuple(spec.shape), spec.strides(), DTYPES[spec.dtype]) for spec in specs]
    layouts = [views.layout(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]
    return allocations, layouts, [views.layout(*allocation) for allocation in allocations]


def _launch(kernel: Kernel, options: Options, tensors: Sequence[Tensor], like: Specs) -> Sequence[Tensor]:
    rows = kernel.row_step and _row_count(kernel, tensors)
    form, addresses = [kernel, options, like], []
    for tensor in tensors:
        address = tensor.data_ptr()
        shape = _with_spare_rows(kernel, rows, tensor) if rows else tensor.shape
        form += shape, tensor.stride(), tensor.dtype, tensor.get_device(), address % POINTER_ALIGNMENT == 0
        addresses.append(address)
    key = tuple(form)
    plan: Plan = plans.get(key) or remember(plans, key, Plan(kernel, options, tensors, like))
    return plan.run(addresses, rows)


class Plan:
    """A kernel's allocations and launches on a GPU, for all tensors of the same form as these. It checks them."""

    def __init__(self, kernel: Kernel, options: Options, tensors: Sequence[Tensor], like: Specs = ()) -> None:
        self._device, self._index = tensors[0].device, tensors[0].get_device()
        gpu = launcher.device(self._index)
        recipe = record(kernel, options, tensors, like, gpu.capability)
        self.result_count = recipe.result_count
        self._allocations = [
            (None if recipe.has_row_count(place) else tuple(spec.shape), spec.strides(), DTYPES[spec.dtype])
            for place, spec in enumerate(recipe.allocations)
        ]
        self._launches = launcher.Plan(recipe, gpu)

    def run(self, addresses: list[int], rows: int = 0) -> list[Tensor]:
        """The results. The list of the tensors' addresses is used up."""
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
        return made[: self.result_count]


def _empty_on(device: torch.device, size: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(size, strides, dtype=dtype, device=device)


def _row_count(kernel: Kernel, tensors: Sequence[Tensor]) -> int:
    """The number of rows if the kernel is planned for a multiple of its `row_step`, and otherwise 0."""
    if not kernel.row_step:
        return 0
    for tensor in tensors:
        if tensor.ndim == 0:
            return 0
    return tensors[0].shape[0]


def _with_spare_rows(kernel: Kernel, rows: int, tensor: Tensor) -> tuple[int, ...]:
    """Lengths that differ still do, and so find no plan that would let them past the checks."""
    length, *others = tensor.shape
    return length + -rows % kernel.row_step, *others


def remember(table: dict[object, Any], key: object, plan: Any) -> Any:
    if len(table) >= _MAX_PLANS:
        table.clear()
    table[key] = plan
    return plan


def record(kernel: Kernel, options: Options, tensors: Sequence[Tensor], like: Specs, capability: int) -> Recipe:
    results, specs = result_specs(kernel, options, tensors, like), [*map(spec_of, tensors)]
    if rows := _row_count(kernel, tensors):
        shapes = [_with_spare_rows(kernel, rows, tensor) for tensor in tensors]
        specs = [spec._replace(shape=shape) for spec, shape in zip(specs, shapes, strict=True)]
        results = kernel.results(options, *specs)
    arrays = [
        (spec, tensor.stride(), tensor.data_ptr() % POINTER_ALIGNMENT == 0)
        for spec, tensor in zip(specs, tensors, strict=True)
    ]
    return Recipe(
        functools.partial(kernel.cuda, options), arrays, results, rows > 0, targets.has_tensor_memory(capability)
    )
