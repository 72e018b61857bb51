"""Checks, result shapes and gradients."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from regionops.frameworks.contract import Array, Kernel, Operator, Run
from regionops.ops import checks
from regionops.ops.checks import MAX_COUNT, differs, known, map_sizes
from regionops.ops.ps_pool.options import AlignOptions, DeformOptions, MXNetOptions, PoolOptions, PositionSensitive
from regionops.ops.regions import arguments
from regionops.ops.regions.arguments import FARTHEST
from regionops.ops.roi_average.options import MAX_SAMPLING_RATIO
from regionops.runtime.spec import Spec, Specs

_PACKAGE = "regionops.ops.ps_pool"
_DEFORM = "deform_ps_roi_pool"


def _pooled(name: str, options: PositionSensitive, input: Spec, boxes: Spec) -> tuple[Spec]:
    count, channels, *bins = map_sizes(arguments.pooled_spec(name, options, input, boxes).shape, options.layout)
    _check_options(name, options)
    rule = options.rule()
    positions = rule.group_rows * rule.group_columns
    if channels is not None and differs(channels % positions, 0):
        grid = "output_size" if isinstance(options, (PoolOptions, AlignOptions)) else "group_size"
        raise ValueError(
            f"{name}: input must have shape ({', '.join(options.layout)}) with C a multiple of {positions} "
            f"for {grid} {rule.group_rows, rule.group_columns}, got {input.shape}"
        )
    outputs: Any = None if channels is None else channels // positions
    return (Spec((count, outputs, *bins) if options.layout == "NCHW" else (count, *bins, outputs), input.dtype),)


def _check_options(name: str, options: PositionSensitive) -> None:
    rule = options.rule()
    arguments.check_grid(name, "group_size", (rule.group_rows, rule.group_columns))
    if isinstance(options, AlignOptions) and rule.samples > MAX_SAMPLING_RATIO:
        raise ValueError(f"{name}: sampling_ratio must be at most {MAX_SAMPLING_RATIO}, got {rule.samples}")
    if isinstance(options, DeformOptions):
        if not 1 <= rule.samples <= MAX_SAMPLING_RATIO:
            raise ValueError(f"{name}: sample_per_part must be between 1 and {MAX_SAMPLING_RATIO}, got {rule.samples}")
        if not abs(options.trans_std) <= FARTHEST:
            raise ValueError(f"{name}: trans_std must be finite, got {options.trans_std}")


def _rigid(name: str, operator: str, options_type: type[PositionSensitive]) -> Operator:
    """An operator with no offsets."""

    def like_map(options: PositionSensitive, gradient: Spec, boxes: Spec, like: Spec) -> tuple[Spec]:
        checks.check_matches(operator, "gradient", gradient, *_pooled(operator, options, like, boxes))
        return (checks.like_maps(like, options.layout),)

    kernel = partial(Kernel, operator=operator, package=_PACKAGE, options=options_type)
    forward = kernel(name, function="forward", arrays=("input", "boxes"), results=partial(_pooled, operator))
    to_map = kernel(
        f"_{name.removeprefix('_')}_map_gradient",
        function="map_gradient",
        arrays=("gradient", "boxes"),
        results=like_map,
        takes_like=True,
    )

    def keep(wanted: Sequence[bool], arrays: Sequence[Array], results: Sequence[Array]) -> dict[str, Array]:
        return {"boxes": arrays[1]}

    def backward(
        run: Run, options: Any, wanted: Sequence[bool], specs: Specs, gradient: Array, boxes: Array
    ) -> tuple[Array, None]:
        return run(to_map, options, gradient, boxes, like=specs[:1])[0], None

    return Operator(forward, forward, (to_map,), lambda options: (True, False), keep, backward)


def _deformed_pooled(options: DeformOptions, input: Spec, boxes: Spec, offset: Spec) -> tuple[Spec]:
    (pooled,) = _pooled(_DEFORM, options, input, boxes)
    count, outputs, *bins = map_sizes(pooled.shape, options.layout)
    if offset.dtype != boxes.dtype:
        raise TypeError(f"{_DEFORM}: offset must be {boxes.dtype} for {input.dtype} input, got {offset.dtype}")
    if len(offset.shape) != 4:
        raise ValueError(f"{_DEFORM}: offset must have shape (K, {', '.join(options.layout[1:])}), got {offset.shape}")
    rows, shifts, *parts = map_sizes(offset.shape, options.layout)
    if differs(rows, count) or (known(shifts) and (not shifts or shifts % 2)):
        wanted = [count, "2 * classes", *parts] if options.layout == "NCHW" else [count, *parts, "2 * classes"]
        raise ValueError(f"{_DEFORM}: offset must have shape ({', '.join(map(str, wanted))}), got {offset.shape}")
    if known(*parts):
        arguments.check_grid(_DEFORM, "part_size", (parts[0], parts[1]))
    if known(outputs, shifts) and outputs % (shifts // 2):
        raise ValueError(
            f"{_DEFORM}: offset must have two channels for each class, and the classes must share the {outputs} "
            f"output channels evenly, got {shifts // 2} classes in shape {offset.shape}"
        )
    for subject, grid in ("bins", bins), ("parts", parts):
        if known(count, shifts, *grid) and (total := count * shifts // 2 * math.prod(grid)) > MAX_COUNT:
            raise ValueError(
                f"{_DEFORM}: there may be at most {MAX_COUNT} {subject} in all boxes and classes together, got {total}"
            )
    return (pooled,)


def _like_map(options: DeformOptions, gradient: Spec, boxes: Spec, offset: Spec, like: Spec) -> tuple[Spec]:
    checks.check_matches(_DEFORM, "gradient", gradient, *_deformed_pooled(options, like, boxes, offset))
    return (checks.like_maps(like, options.layout),)


def _like_offset(options: DeformOptions, gradient: Spec, input: Spec, boxes: Spec, offset: Spec) -> tuple[Spec]:
    checks.check_matches(_DEFORM, "gradient", gradient, *_deformed_pooled(options, input, boxes, offset))
    return (Spec(offset.shape, offset.dtype),)


_kernel = partial(Kernel, operator=_DEFORM, package=_PACKAGE, options=DeformOptions)
_FORWARD = _kernel(_DEFORM, function="deformed_forward", arrays=("input", "boxes", "offset"), results=_deformed_pooled)
_TO_MAP = _kernel(
    f"_{_DEFORM}_map_gradient",
    function="deformed_map_gradient",
    arrays=("gradient", "boxes", "offset"),
    results=_like_map,
    takes_like=True,
)
_TO_OFFSET = _kernel(
    f"_{_DEFORM}_offset_gradient",
    function="offset_gradient",
    arrays=("gradient", "input", "boxes", "offset"),
    results=_like_offset,
)


def _keep(wanted: Sequence[bool], arrays: Sequence[Array], results: Sequence[Array]) -> dict[str, Array]:
    input, boxes, offset = arrays
    return {"boxes": boxes, "offset": offset, **({"input": input} if wanted[2] else {})}


def _backward(
    run: Run,
    options: DeformOptions,
    wanted: Sequence[bool],
    specs: Specs,
    gradient: Array,
    boxes: Array,
    offset: Array,
    input: Array = None,
) -> tuple[Array | None, None, Array | None]:
    return (
        run(_TO_MAP, options, gradient, boxes, offset, like=specs[:1])[0] if wanted[0] else None,
        None,
        run(_TO_OFFSET, options, gradient, input, boxes, offset)[0] if wanted[2] else None,
    )


PS_ROI_POOL = _rigid("ps_roi_pool", "ps_roi_pool", PoolOptions)
PS_ROI_ALIGN = _rigid("ps_roi_align", "ps_roi_align", AlignOptions)
MXNET_PS_ROI_POOL = _rigid("_mxnet_ps_roi_pool", "PSROIPooling", MXNetOptions)
DEFORM_PS_ROI_POOL = Operator(
    _FORWARD, _FORWARD, (_TO_MAP, _TO_OFFSET), lambda options: (True, False, True), _keep, _backward
)
