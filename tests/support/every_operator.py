"""One call of each public function, on arrays of any framework, for tests of a framework's own machinery."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch

import regionops


class Arrays(NamedTuple):
    """Maps are NHWC. Each array but the last has a row for each image."""

    maps: Any
    boxes: Any
    shifts: Any
    offset: Any
    mask: Any
    weight: Any


def arrays(seed, images=2, height=6, width=7, count=3):
    random = np.random.default_rng(seed)
    corners = random.uniform(0, 3, (images, count, 2))
    boxes = np.concatenate([corners, corners + random.uniform(1, 4, corners.shape)], 2)
    shapes = (images, count, 2, 2, 2), (images, height, width, 4), (images, height, width, 2), (4, 8, 1, 2)
    maps, *others = (random.normal(size=shape) for shape in ((images, height, width, 8), *shapes))
    return Arrays(*(array.astype(np.float32) for array in (maps, boxes, *others)))


def results(given, reshape, shape=lambda array: array.shape):
    """By the function's name. `reshape` and `shape` are the framework's."""
    maps, boxes, shifts, offset, mask, weight = given
    rois, shifts, options = regionops.to_rois(boxes), reshape(shifts, (-1, 2, 2, 2)), {"layout": "NHWC"}
    anchors = regionops.anchor_grid((shape(maps)[1], shape(maps)[2]), 4, 8, 1, like=maps)
    found = regionops.proposal(mask[..., :1], offset, anchors, (20, 24), post_nms_top_n=5, **options)
    return {
        "roi_align": regionops.roi_align(maps, rois, 2, sampling_ratio=2, box_grad=True, **options),
        "multiscale_roi_align": regionops.multiscale_roi_align(
            [maps, maps[:, ::2, ::2]], rois, 2, (1, 0.5), canonical_scale=2.5, canonical_level=1, **options
        ),
        "roi_pool": regionops.roi_pool(maps, rois, 2, **options),
        "prroi_pool": regionops.prroi_pool(maps, rois, 2, **options),
        "ps_roi_pool": regionops.ps_roi_pool(maps, rois, 2, **options),
        "ps_roi_align": regionops.ps_roi_align(maps, rois, 2, **options),
        "deform_ps_roi_pool": regionops.deform_ps_roi_pool(maps, rois, shifts, 2, group_size=2, **options),
        "deform_conv2d": regionops.deform_conv2d(maps, offset, weight, None, 1, (0, 1), (1, 2), mask, **options),
        "proposal": found.boxes,
        "padded_nms": regionops.padded_nms(found.boxes, found.scores, 0.1, 4, counts=found.counts).indices,
    }


DIFFERENTIABLE = [
    "roi_align",
    "multiscale_roi_align",
    "roi_pool",
    "prroi_pool",
    "ps_roi_pool",
    "ps_roi_align",
    "deform_ps_roi_pool",
    "deform_conv2d",
]


def loss(outputs, total):
    return sum(total(outputs[name] ** 2) for name in DIFFERENTIABLE) / 2


@functools.cache
def _in_pytorch(*arguments):
    given = [torch.tensor(array, requires_grad=True) for array in arrays(*arguments)]
    outputs = results(given, torch.reshape)
    gradients = torch.autograd.grad(loss(outputs, torch.sum), given)
    return {name: each.numpy(force=True) for name, each in outputs.items()}, [each.numpy() for each in gradients]


def assert_as_in_pytorch(outputs, gradients, *arguments):
    """For `arrays(*arguments)`. The gradients are those of `loss`, or `None`."""
    expected_outputs, expected_gradients = _in_pytorch(*arguments)
    pairs = [(name, outputs[name], expected) for name, expected in expected_outputs.items()]
    pairs += [] if gradients is None else zip(Arrays._fields, gradients, expected_gradients, strict=True)
    for name, found, expected in pairs:
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * abs(expected).max(), err_msg=name)
