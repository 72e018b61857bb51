"""Calls that torchvision's operators and their stand-ins both take, and how their results are compared."""

import torch
from torch.testing import assert_close

POOLING = ["roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"]
FUNCTIONS = [*POOLING, "nms", "batched_nms", "deform_conv2d"]
IOU_FUNCTIONS = ["box_iou", "generalized_box_iou", "distance_box_iou", "complete_box_iou"]
MODULES = {
    "RoIAlign": ((2, 3), 0.5, 2, True),
    "RoIPool": (2, 1),
    "PSRoIAlign": (2, 0.5, 2),
    "PSRoIPool": (2, 0.5),
    "DeformConv2d": (4, 6, (3, 2), 2, (1, 0), 1, 2),
    "MultiScaleRoIAlign": (["a", "b", "c"], 3, 2),
}


def random_boxes(count, reach, device):
    corners = torch.rand(count, 2, device=device) * reach / 2
    return torch.cat([corners, corners + 1 + torch.rand(count, 2, device=device) ** 2 * reach / 2], 1)


def arguments_of(name, device="cpu"):
    def variable(*shape):
        return torch.randn(shape, device=device, requires_grad=True)

    if "nms" in name:
        classes = [torch.randint(3, (60,), device=device)] if name == "batched_nms" else []
        return random_boxes(60, 40, device), torch.rand(60, device=device), *classes, 0.3
    if name == "deform_conv2d":
        arrays = variable(2, 4, 7, 8), variable(2, 12, 4, 4), variable(6, 2, 3, 2), variable(6)
        return *arrays, (2, 2), (1, 0), (1, 1), variable(2, 6, 4, 4)
    if name == "DeformConv2d":
        return variable(2, 4, 7, 8), variable(2, 12, 4, 4)
    if name == "MultiScaleRoIAlign":
        maps = {key: variable(2, 4, 160 >> level, 144 >> level) for level, key in enumerate("abcd")}
        return maps, [random_boxes(count, 560, device) for count in (30, 12)], [(640, 570), (600, 576)]
    # The boxes keep clear of the last row and column, where torchvision's `ps_roi_pool` has a wrong gradient.
    rois = torch.cat([torch.randint(2, (9, 1), device=device), random_boxes(9, 12, device)], 1)
    return variable(2, 8, 16, 17), rois, *([2, 0.5] if name in POOLING else [])


def outcome(function, *arguments):
    """The result, and its gradients."""
    result = function(*arguments)
    if not result.requires_grad:
        return [result]
    leaves = [each for each in torch.utils._pytree.tree_leaves(arguments) if getattr(each, "requires_grad", False)]
    weights = torch.arange(result.numel(), device=result.device).cos().view(result.shape).to(result.dtype)
    return [result, *torch.autograd.grad(result, leaves, weights, materialize_grads=True)]


def assert_same(found, expected):
    assert_close(found, expected, rtol=1e-5, atol=5e-5)
