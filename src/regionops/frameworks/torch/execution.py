"""Running a kernel on real tensors, on whatever device they are."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from regionops.frameworks.base import run_on_host
from regionops.frameworks.contract import Kernel, Options
from regionops.frameworks.settings import fall_back
from regionops.frameworks.torch.namespace import DTYPE_NAMES, DTYPES, NAMESPACE
from regionops.runtime.cpu.memory import STORAGE_TYPES, HostArray
from regionops.runtime.cuda import launcher
from regionops.runtime.cuda.recipe import POINTER_ALIGNMENT, Recipe
from regionops.runtime.spec import Spec, Specs

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_CPU = torch.device("cpu")
_BFLOAT16_STORAGE = DTYPES[STORAGE_TYPES["bfloat16"].name]


def is_plain_eager(tensors: Sequence[Tensor]) -> bool:
    """Whether these are ordinary tensors and nothing is tracing, transforming or intercepting the call."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    ):
        return False
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES or not torch._C._has_storage(tensor) or tensor.is_neg():
            return False
    return True


def spec_of(tensor: Tensor) -> Spec:
    """It names the memory format, for results that follow it. A gradient that does saves autograd a copy."""
    strided = tensor.ndim == 4 and tensor.layout == torch.strided
    channels_last = strided and bool(tensor.stride(1) == 1) and not tensor.is_contiguous()
    return Spec(tuple(tensor.shape), DTYPE_NAMES[tensor.dtype], channels_last)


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
        index = first.get_device()
        obstacle = gpu_obstacle(index)
        if obstacle is None:
            return _launch(kernel, options, tensors, like, index)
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
    major, minor = torch.cuda.get_device_capability(index)
    return launcher.obstacle(10 * major + minor)


def _compute_on_host(kernel: Kernel, options: Options, tensors: Sequence[Tensor], like: Specs) -> Sequence[Tensor]:
    forms = [
        (each.shape, each.stride(), each.dtype) if each.is_cpu and each.layout == torch.strided else None
        for each in tensors
    ]
    key = (kernel, options, like, *forms)
    allocations = _plans.get(key) or _remember(
        key, [(spec.shape, spec.strides(), DTYPES[spec.dtype]) for spec in result_specs(kernel, options, tensors, like)]
    )
    results = [torch.empty_strided(shape, strides, dtype=dtype, device=_CPU) for shape, strides, dtype in allocations]
    run_on_host(kernel, options, torch.get_num_threads(), [*map(_view, tensors)], [*map(_view, results)])
    return results


def _view(tensor: Tensor) -> HostArray:
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.detach().view(_BFLOAT16_STORAGE)
    return tensor.numpy(force=True)


def _launch(kernel: Kernel, options: Options, tensors: Sequence[Tensor], like: Specs, index: int) -> Sequence[Tensor]:
    addresses = [tensor.data_ptr() for tensor in tensors]
    rows, shapes = _planned_shapes(kernel, tensors)
    forms = [
        (shape, tensor.stride(), tensor.dtype, tensor.get_device(), address % POINTER_ALIGNMENT == 0)
        for tensor, shape, address in zip(tensors, shapes, addresses, strict=True)
    ]
    key = (kernel, options, like, *forms)
    plan, device, allocations, result_count = _plans.get(key) or _make_plan(key, kernel, options, tensors, like, index)
    # Scratch is freed on return. The allocator reuses it only for later work on this same stream.
    made = [
        torch.empty_strided((rows,) if shape is None else shape, strides, dtype=dtype, device=device)
        for shape, strides, dtype in allocations
    ]
    addresses += [tensor.data_ptr() for tensor in made]
    addresses.append(rows)
    plan.launch(torch._C._cuda_getCurrentRawStream(index), addresses)
    return made[:result_count]


def _planned_shapes(kernel: Kernel, tensors: Sequence[Tensor]) -> tuple[int, Sequence[tuple[int, ...]]]:
    """For a kernel with a `row_step`, the number of rows and the shapes rounded up. Others get 0 and their own."""
    shapes = [tensor.shape for tensor in tensors]
    if not kernel.row_step or not all(shapes):
        return 0, shapes
    rows = shapes[0][0]
    # Lengths that differ still do, and so find no plan that would let them past the checks.
    spare = -rows % kernel.row_step
    return rows, [(shape[0] + spare, *shape[1:]) for shape in shapes]


# Small calls are bound by Python, so all that follows from shapes, strides and types is worked out once.
_plans: dict[object, Any] = {}
_MAX_PLANS = 2048


def _make_plan(
    key: object, kernel: Kernel, options: Options, tensors: Sequence[Tensor], like: Specs, index: int
) -> Any:
    recipe = record(kernel, options, tensors, like)
    allocations = [
        (None if recipe.has_row_count(place) else spec.shape, spec.strides(), DTYPES[spec.dtype])
        for place, spec in enumerate(recipe.allocations)
    ]
    plan = launcher.Plan(recipe, launcher.device(index))
    return _remember(key, (plan, tensors[0].device, allocations, recipe.result_count))


def _remember(key: object, entry: Any) -> Any:
    if len(_plans) >= _MAX_PLANS:
        _plans.clear()
    _plans[key] = entry
    return entry


def record(kernel: Kernel, options: Options, tensors: Sequence[Tensor], like: Specs) -> Recipe:
    results, specs = result_specs(kernel, options, tensors, like), [*map(spec_of, tensors)]
    rows, shapes = _planned_shapes(kernel, tensors)
    if rows:
        specs = [spec._replace(shape=shape) for spec, shape in zip(specs, shapes, strict=True)]
        results = kernel.results(options, *specs)
    arrays = [
        (spec, tensor.stride(), tensor.data_ptr() % POINTER_ALIGNMENT == 0)
        for spec, tensor in zip(specs, tensors, strict=True)
    ]
    return Recipe(functools.partial(kernel.cuda, options), arrays, results, has_spare_rows=rows > 0)
