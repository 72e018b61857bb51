"""What the patch relies on in torchvision. All of it is checked before anything is changed."""

import functools
import importlib
import inspect
from types import CodeType, FunctionType
from typing import TypeGuard

KNOWN_RELEASES = "0.20 to 0.29"

_RPN = "models.detection.rpn"
OPERATORS = {
    ("ops.roi_align", "roi_align"): "input boxes output_size spatial_scale sampling_ratio aligned",
    ("ops.roi_pool", "roi_pool"): "input boxes output_size spatial_scale",
    ("ops.ps_roi_align", "ps_roi_align"): "input boxes output_size spatial_scale sampling_ratio",
    ("ops.ps_roi_pool", "ps_roi_pool"): "input boxes output_size spatial_scale",
    ("ops.boxes", "nms"): "boxes scores iou_threshold",
    ("ops.boxes", "batched_nms"): "boxes scores idxs iou_threshold",
    ("ops.deform_conv", "deform_conv2d"): "input offset weight bias stride padding dilation mask",
}
_PARAMETERS = OPERATORS | {
    ("ops.poolers", "_multiscale_roi_align"): "x_filtered boxes output_size sampling_ratio scales mapper",
    ("ops.poolers", "_infer_scale"): "feature original_size",
    (_RPN, "RegionProposalNetwork.forward"): "self images features targets",
}

# Of `ops.boxes`: the IoU functions and their helpers. Older releases have no `fmt`.
_IOU_PARAMETERS = {
    "box_iou": ("boxes1 boxes2 fmt", "boxes1 boxes2"),
    "generalized_box_iou": ("boxes1 boxes2",),
    "distance_box_iou": ("boxes1 boxes2 eps",),
    "complete_box_iou": ("boxes1 boxes2 eps",),
    "box_area": ("boxes fmt", "boxes"),
    "_box_inter_union": ("boxes1 boxes2 fmt", "boxes1 boxes2"),
    "_box_diou_iou": ("boxes1 boxes2 eps",),
}

# Our fused paths do the work of these methods. One that uses other names has gained or lost a step.
_STEPS = {
    ("ops.poolers", "LevelMapper.__call__"): """
        box_area cat clamp dtype eps floor int64 k_max k_min log2 lvl0 s0 sqrt tensor to torch""",
    (_RPN, "RegionProposalNetwork.forward"): """
        ValueError anchor_generator assign_targets_to_anchors box_coder compute_loss concat_box_prediction_layers
        decode detach encode filter_proposals head image_sizes len list shape training values view""",
    (_RPN, "RegionProposalNetwork.filter_proposals"): """
        _get_top_n_idx append arange batched_nms box_ops cat clip_boxes_to_image detach device enumerate expand_as
        full int64 min_size nms_thresh post_nms_top_n remove_small_boxes reshape score_thresh shape sigmoid torch
        where zip""",
}


def check_layout() -> None:
    try:
        import torchvision
    except ImportError as error:
        raise ImportError(f"patch: there is no torchvision to patch: {error}", name="torchvision") from error

    flaws = [_check_parameters(module, name, wanted.split()) for (module, name), wanted in _PARAMETERS.items()]
    flaws += [_check_steps(module, name, set(wanted.split())) for (module, name), wanted in _STEPS.items()]
    if any(flaws):
        raise RuntimeError(
            f"patch: torchvision {torchvision.__version__} is not laid out as {KNOWN_RELEASES} are, so nothing was "
            f"patched: {'; '.join(dict.fromkeys(filter(None, flaws)))}. "
            "The functions and modules of regionops.compat.torchvision work without the patch"
        )


def has_own_iou() -> bool:
    """Whether the IoU functions are the known ones. They call each other, so one that is replaced may change all."""
    return all(
        any(_check_parameters("ops.boxes", name, wanted.split()) is None for wanted in forms)
        for name, forms in _IOU_PARAMETERS.items()
    )


def has_own_methods(instance: object, kind: str, *names: str) -> bool:
    """Whether these methods are still those that torchvision wrote for its class `kind`."""
    for name in names:
        method = getattr(type(instance), name, None)
        if not _is_torchvisions(method) or method.__qualname__ != f"{kind}.{name}" or name in vars(instance):
            return False
    return True


def _is_torchvisions(function: object) -> TypeGuard[FunctionType]:
    """By its globals, which a wrapper does not take over as it does a name."""
    return isinstance(function, FunctionType) and function.__globals__.get("__name__", "").startswith("torchvision.")


def _find(module: str, name: str) -> object:
    try:
        return functools.reduce(getattr, name.split("."), importlib.import_module(f"torchvision.{module}"))
    except (ImportError, AttributeError):
        return None


def _check_parameters(module: str, name: str, wanted: list[str]) -> str | None:
    function = _find(module, name)
    if function is None:
        return f"{module}.{name} is missing"
    if not _is_torchvisions(function) or function.__closure__:
        return f"{module}.{name} has been wrapped or replaced"
    parameters = inspect.signature(function).parameters
    if list(parameters) != wanted or function.__code__.co_argcount != len(wanted):
        return f"{module}.{name} takes ({', '.join(parameters)}), not ({', '.join(wanted)})"
    return None


def _check_steps(module: str, name: str, wanted: set[str]) -> str | None:
    function = _find(module, name)
    if function is None:
        return f"{module}.{name} is missing"
    # A user's own version is no flaw: the fused paths then stand aside.
    if _is_torchvisions(function) and _names(function.__code__) != wanted:
        return f"{module}.{name} differs in its use of {', '.join(sorted(_names(function.__code__) ^ wanted))}"
    return None


def _names(code: CodeType) -> set[str]:
    """The globals and attributes that it uses."""
    return set(code.co_names).union(*map(_names, filter(inspect.iscode, code.co_consts)))
