"""A call of every operator, for tests of PyTorch's machinery. Importing this registers no operator."""

import inspect

import numpy as np
import pytest
import torch

import regionops
from regionops import to_rois
from regionops.compat import mxnet


def tensors(device, seed=0, count=5, sides=(6, 7), dtype=torch.float32):
    """All that the calls take, by the names of their parameters. Each of the two images has `count` boxes."""
    random = np.random.default_rng(seed)
    corners = random.uniform(0, 7, (2, count, 2))
    arrays = {
        "maps": random.normal(size=(2, 4, *sides)),
        "boxes": np.concatenate([corners, corners + random.uniform(2, 9, corners.shape)], 2),
        "scores": random.random((2, count)),
        "shifts": random.normal(size=(2, count, 2, 2, 2)),
        "offset": random.normal(size=(2, 4, *sides)),
        "mask": random.random((2, 2, *sides)),
        "weight": random.normal(size=(6, 2, 1, 2)),
        "bias": random.normal(size=6),
    }
    return {name: torch.tensor(array, dtype=dtype, device=device, requires_grad=True) for name, array in arrays.items()}


class Call:
    """`variables` names the tensors that get a gradient. `varies` says that the result's length depends on the data."""

    def __init__(self, function, variables="", varies=False):
        self.function, self.variables, self.varies = function, variables.split(), varies
        self.parameters = list(inspect.signature(function).parameters)

    def __call__(self, given):
        results = self.function(*[given[name] for name in self.parameters])
        return tuple(results) if isinstance(results, tuple) else (results,)

    def of_variables(self, given):
        """The first result as a function of the variables, and their values."""
        values = tuple(given[name] for name in self.variables)
        return lambda *values: self(given | dict(zip(self.variables, values, strict=True)))[0], values

    def gradients(self, given, results):
        if not self.variables:
            return ()
        variables = [given[name] for name in self.variables]
        return torch.autograd.grad(results[0], variables, results[0].detach().cos(), retain_graph=True)

    def step(self, given):
        """Results and gradients."""
        results = self(given)
        return *(result.detach() for result in results), *self.gradients(given, results)


def _multiscale_roi_align(maps, offset, boxes):
    levels = [maps, offset[:, :, 1:, 2:]]
    return regionops.multiscale_roi_align(levels, to_rois(boxes), (3, 2), [0.5, 0.25], canonical_scale=21)


def _deform_ps_roi_pool(maps, boxes, shifts):
    options = {"group_size": (2, 1), "sample_per_part": 2}
    return regionops.deform_ps_roi_pool(maps, to_rois(boxes), shifts.flatten(0, 1), 2, 0.5, **options)


def _deform_conv2d(maps, offset, weight, bias, mask):
    return regionops.deform_conv2d(maps, offset, weight, bias, 1, (0, 1), (1, 2), mask)


def _padded_nms(boxes, scores):
    return regionops.padded_nms(boxes, scores, 0.2, 4, idxs=2 * scores, counts=(scores > 0.2).sum(1))


def _proposal(mask, offset):
    height, width = mask.shape[2:]
    anchors = regionops.anchor_grid((height, width), 4, 8, 1, like=mask)
    levels = [mask[:, :1], mask[:, 1:]], [offset, offset], [anchors, anchors + 1]
    return regionops.proposal(*levels, [(4 * height, 4 * width)] * 2, pre_nms_top_n=20, post_nms_top_n=30)


def _multi_proposal(mask, offset):
    sizes = 20 + offset[:, :3, 0, 0]
    return mxnet.MultiProposal(mask, offset, sizes, 20, 9, 0.7, 0, scales=[2], ratios=[1], feature_stride=4)


def _pool_what_nms_keeps(maps, boxes, scores):
    kept = [boxes[image][regionops.nms(boxes[image], scores[image], 0.2)] for image in range(2)]
    return regionops.roi_align(maps, kept, 2, 0.5, 2)


CALLS = {
    "roi_align": Call(lambda maps, boxes: regionops.roi_align(maps, [boxes[0], boxes[1]], (3, 2), 0.5), "maps"),
    "roi_align-box_grad": Call(
        lambda maps, boxes: regionops.roi_align(maps, to_rois(boxes), (3, 2), 0.5, 2, True, box_grad=True), "maps boxes"
    ),
    "roi_align-after-nms": Call(_pool_what_nms_keeps, "maps", varies=True),
    "multiscale_roi_align": Call(_multiscale_roi_align, "maps offset"),
    "prroi_pool": Call(lambda maps, boxes: regionops.prroi_pool(maps, to_rois(boxes), (3, 2), 0.5), "maps boxes"),
    "roi_pool": Call(lambda maps, boxes: regionops.roi_pool(maps, to_rois(boxes), (3, 2), 0.5), "maps"),
    "roi_pool-indices": Call(
        lambda maps, boxes: regionops.roi_pool(maps, to_rois(boxes), (3, 2), 0.5, return_indices=True), "maps"
    ),
    "ps_roi_pool": Call(lambda maps, boxes: regionops.ps_roi_pool(maps, to_rois(boxes), 2, 0.5), "maps"),
    "ps_roi_align": Call(lambda maps, boxes: regionops.ps_roi_align(maps, to_rois(boxes), 2, 0.5), "maps"),
    "PSROIPooling": Call(lambda maps, boxes: mxnet.PSROIPooling(maps, to_rois(boxes), 0.5, 1, 2), "maps"),
    "deform_ps_roi_pool": Call(_deform_ps_roi_pool, "maps shifts"),
    "deform_ps_roi_pool-rigid": Call(
        lambda maps, boxes: regionops.deform_ps_roi_pool(maps, to_rois(boxes), None, 2, sample_per_part=1), "maps"
    ),
    "deform_conv2d": Call(_deform_conv2d, "maps offset weight bias mask"),
    "deform_conv2d-bare": Call(
        lambda maps, offset, weight: _deform_conv2d(maps, offset, weight, None, None), "maps offset weight"
    ),
    "nms": Call(lambda boxes, scores: regionops.nms(boxes[0], scores[0], 0.2), varies=True),
    "batched_nms": Call(
        lambda boxes, scores: regionops.batched_nms(boxes[0], scores[0], 2 * scores[1], 0.2), varies=True
    ),
    "soft_nms": Call(lambda boxes, scores: regionops.soft_nms(boxes[0], scores[0], score_threshold=0.3), varies=True),
    "padded_nms": Call(_padded_nms),
    "proposal": Call(_proposal),
    "MultiProposal": Call(_multi_proposal),
}


class Everything(torch.nn.Module):
    def forward(self, given):
        return tuple([call(given) for call in CALLS.values()])


def assert_as_eager(captured, given):
    """For `Everything`, once it is compiled, exported or traced."""
    for (name, call), results in zip(CALLS.items(), captured(given), strict=True):
        step = *results, *call.gradients(given, results)
        torch.testing.assert_close(step, call.step(given), msg=lambda message, name=name: f"{name}: {message}")


def each_call(condition=lambda call: True):
    chosen = {name: call for name, call in CALLS.items() if condition(call)}
    return pytest.mark.parametrize("call", chosen.values(), ids=chosen)


each_backend = pytest.mark.parametrize("backend", ["kernel", "portable"])
