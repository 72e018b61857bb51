"""Inputs for proposals, and their entries in the tests of every operator."""

import numpy as np

import regionops


def rpn_outputs(seed, images, sides, dtype=np.float32, decimals=2):
    """Scores with many ties, deltas and anchors for each level, and image sizes."""
    random = np.random.default_rng(seed)
    scores = [random.normal(size=(images, 3, *side)).round(decimals).astype(dtype) for side in sides]
    deltas = [random.normal(0, 0.3, (images, 12, *side)).astype(dtype) for side in sides]
    anchors = [regionops.anchor_grid(side, 8 << level, [32 << level]) for level, side in enumerate(sides)]
    return scores, deltas, anchors, random.integers(5, 9, (images, 2)).astype(np.int32) * np.int32(sides[0])
