"""Moving misplaced boxes onto their targets by precise pooling's box gradient alone.

A box in the left photograph of a stereo pair is pooled into a template. Its twin starts in the wrong place in
the right photograph, and slides downhill on the squared difference between its own bins and the template's.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from regionops import prroi_pool
from regionops.cli.pooling import Floats
from regionops.frameworks.numpy import NUMPY
from regionops.frameworks.settings import resolve_backend
from regionops.ops.roi_align.op import PRROI_POOL_BACKWARD_BOXES
from regionops.ops.roi_align.shapes import BoxBackwardInputs, PreciseOptions

BOX_SIZE = 48
MISPLACEMENT = 10
"""How far each box starts from its target, in pixels."""
BIN_COUNTS = (3, 6, 12, 24)
"""Along each side, stage by stage. Large bins feel a target from afar, and small ones place it exactly."""
STEPS_PER_STAGE = 25
ONE_DEPTH_SPREAD = 5
"""A box lies at one depth if the middle 90% of its disparities span fewer pixels than this."""


class Refinement(NamedTuple):
    """Boxes are rows of `(image index, x1, y1, x2, y2)` in the right photograph."""

    targets: Floats
    path: Floats
    """`(steps + 1, K, 5)`: the boxes at the start, and after each step."""
    at_one_depth: NDArray[np.bool_]

    @property
    def errors(self) -> Floats:
        """`(steps + 1, K)`: each box's distance from its target, in pixels."""
        distances: Floats = np.linalg.norm((self.path - self.targets)[..., 1:3], axis=-1)
        return distances

    def groups(self) -> dict[str, NDArray[np.bool_]]:
        """The sets of boxes that figures are given for, each with its label."""
        return {
            f"all {len(self.targets)} boxes": np.ones_like(self.at_one_depth),
            f"the {self.at_one_depth.sum()} at one depth": self.at_one_depth,
        }


def refine_stereo_boxes(left: Floats, right: Floats, disparity: Floats) -> Refinement:
    """Misplace boxes and move them back. `disparity` gives the targets; the descent never sees it."""
    sources, targets, at_one_depth = matching_boxes(disparity)
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, len(targets))
    starts = _moved(targets, MISPLACEMENT * np.stack([np.cos(angles), np.sin(angles)], axis=1))
    return Refinement(targets, descend(left[None], sources, right[None], starts), at_one_depth)


def matching_boxes(disparity: Floats) -> tuple[Floats, Floats, NDArray[np.bool_]]:
    """A grid of left boxes, where their median disparity puts them on the right, and which lie at one depth.

    A box is left out only if it has no known disparity, or could start outside the right photograph. Those
    that lack texture or span several depths stay, and count in the figures.
    """
    height, width = disparity.shape
    sources, shifts, spreads = [], [], []
    for top in range(MISPLACEMENT, height - BOX_SIZE - MISPLACEMENT, BOX_SIZE):
        for left in range(MISPLACEMENT, width - BOX_SIZE - MISPLACEMENT, BOX_SIZE):
            inside = disparity[top : top + BOX_SIZE, left : left + BOX_SIZE]
            known = inside[np.isfinite(inside)]
            if known.size and (shift := np.median(known)) <= left - MISPLACEMENT:
                sources.append((0, left, top, left + BOX_SIZE, top + BOX_SIZE))
                shifts.append((-shift, 0))
                spreads.append(np.ptp(np.percentile(known, (5, 95))))
    boxes = np.array(sources, np.float32)
    return boxes, _moved(boxes, np.array(shifts)), np.array(spreads) < ONE_DEPTH_SPREAD


def descend(reference: Floats, sources: Floats, maps: Floats, boxes: Floats) -> Floats:
    """The path of `boxes` over `maps` towards what `sources` hold in `reference`. Both maps are NHWC."""
    path = [boxes]
    for bins in BIN_COUNTS:
        templates = prroi_pool(reference, sources, bins, layout="NHWC")
        bin_size = BOX_SIZE / bins
        for step_length in np.geomspace(bin_size / 4, bin_size / 40, STEPS_PER_STAGE):
            mismatch = prroi_pool(maps, boxes, bins, layout="NHWC") - templates
            # One photograph may be brighter than the other, which says nothing about position.
            mismatch -= mismatch.mean(axis=(1, 2), keepdims=True)
            gradient = _box_gradient(maps, boxes, mismatch)
            slope = gradient[:, 1:3] + gradient[:, 3:5]  # both corners move together
            # The slope's size depends on a box's contrast, so only its direction is followed.
            steepness = np.linalg.norm(slope, axis=1, keepdims=True)
            boxes = _moved(boxes, -step_length * slope / np.where(steepness > 0, steepness, 1))
            path.append(boxes)
    return np.stack(path)


def _box_gradient(maps: Floats, boxes: Floats, grad_output: Floats) -> Floats:
    """NumPy has no autograd, so this calls the backward pass that a framework's autograd would call."""
    options = PreciseOptions(grad_output.shape[1], grad_output.shape[2], spatial_scale=1.0, layout="NHWC")
    inputs = BoxBackwardInputs(grad_output, maps, boxes)
    return np.asarray(NUMPY.call(PRROI_POOL_BACKWARD_BOXES, options, resolve_backend("prroi_pool", None), inputs)[0])


def _moved(boxes: Floats, shifts: NDArray[np.floating]) -> Floats:
    """The boxes, each shifted by its row of `(x, y)`."""
    moved = boxes.copy()
    moved[:, 1:] += np.tile(shifts, 2)
    return moved
