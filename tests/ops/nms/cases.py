"""Inputs for NMS, and its entries in the tests of every operator."""

import numpy as np
import torch

import regionops
from tests.support.case import Case, Limit, LongCall, WrongSizes, as_integers, bound


def clustered(seed, count, dtype=np.float32):
    """Boxes of 16 to 400 pixels, in clusters of about ten."""
    random = np.random.default_rng(seed)
    sides = np.exp(random.uniform(np.log(16), np.log(400), (count // 10 + 1, 1)) + random.uniform(-0.3, 0.3, (1, 2)))
    corners = random.uniform(0, 600, sides.shape)
    cluster = random.integers(len(sides), size=count)
    boxes = np.hstack([corners, corners + sides])[cluster]
    boxes += 0.08 * np.tile(sides, 2)[cluster] * random.normal(size=(count, 4))
    return boxes.astype(dtype), random.random(count).astype(dtype)


def awkward(seed, count, dtype=np.float32):
    """Small whole coordinates, so that duplicates, empty and reversed boxes, tied scores and round IoUs abound."""
    random = np.random.default_rng(seed)
    corners = random.integers(-6, 7, (count, 2))
    boxes = np.hstack([corners, corners + random.integers(-1, 9, (count, 2))])
    return boxes.astype(dtype), (random.integers(-3, 4, count) / 4 * random.choice([-1, 1], count)).astype(dtype)


def spoilt(seed, count, dtype=np.float32):
    """`awkward`, with NaN, infinite, huge and tiny values among the coordinates and the scores."""
    boxes, scores = awkward(seed, count, dtype)
    random = np.random.default_rng(seed)
    for array in boxes, scores:
        chosen = random.random(array.shape) < 0.06 * (3 - array.ndim) ** 2
        array[chosen] = random.choice([np.nan, np.inf, -np.inf, 1e30, -1e30, 1e-30], chosen.sum())
    return boxes, scores


def of_all_sizes(seed, count, dtype):
    """Clusters whose widths, heights and distances from the origin each span many powers of ten."""
    random = np.random.default_rng(seed)
    extents = 10.0 ** random.uniform(-14, 8, (count // 8, 1)) * 10.0 ** random.uniform(-2, 2, (count // 8, 2))
    starts = extents * random.normal(size=extents.shape) * 10.0 ** random.choice([-1, 0, 2, 6, 13], extents.shape)
    cluster = random.integers(len(extents), size=count)
    noise = random.normal(size=(count, 4)) * random.choice([0, 0.02, 0.3], (count, 1))
    boxes = np.hstack([starts, starts + extents])[cluster] + np.tile(extents, 2)[cluster] * noise
    return boxes.astype(dtype), random.random(count).astype(dtype)


def barely_overlapping(count, threshold):
    """Boxes, and inside each another that is flush with its end, of just over the threshold's share of its length."""
    random = np.random.default_rng(0)
    lengths, starts = 2 ** random.uniform(0, 8, count), random.uniform(-999, 999, count)
    lines = 9.0 * np.arange(count)
    outer = np.stack([starts, lines, starts + lengths, lines + 5], 1)
    inner = np.stack([starts, lines, starts + lengths * threshold * (1 + 1e-9), lines + 5], 1)
    return np.vstack([outer, inner]), np.vstack([inner, outer])[:, [1, 0, 3, 2]]


def chain(count):
    """Each box overlaps the next by 0.82 and the one after by 0.67. Scores fall along the chain."""
    left = np.arange(count, dtype=np.float32)
    return np.stack([left, 0 * left, left + 10, 0 * left + 10], 1), -left


def disjoint(count):
    corners = 3 * np.stack(np.divmod(np.arange(count), 1000), 1).astype(np.float32)
    return np.hstack([corners, corners + 2]), np.random.default_rng(0).random(count, np.float32)


def _scored(make, *shape):
    shape = shape or (make.images * make.count,)
    return {"boxes": make.boxes(*shape), "scores": make.random.random(shape)}


def _padded(make):
    shape = make.images, make.count
    counts = make.count - np.arange(make.images, dtype=np.int32) % 2
    return _scored(make, *shape) | {"idxs": make.random.integers(0, 2, shape), "counts": counts}


def _rotated(inputs):
    def rotated(make):
        arrays = inputs(make)
        return arrays | {"boxes": make.rotated_boxes(*arrays["scores"].shape)}

    return rotated


def _classed(make):
    return _scored(make) | {"idxs": make.random.integers(0, 2, make.images * make.count)}


NMS_ROTATED = Case(
    "nms_rotated", lambda boxes, scores: regionops.nms_rotated(boxes, scores, 0.2), _rotated(_scored), varies=True
)
NMS = Case("nms", lambda boxes, scores: regionops.nms(boxes, scores, 0.2), _scored, varies=True)
SOFT_NMS = Case(
    "soft_nms", lambda boxes, scores: regionops.soft_nms(boxes, scores, score_threshold=0.05), _scored, varies=True
)
PADDED_NMS = Case(
    "padded_nms", lambda boxes, scores, **rest: regionops.padded_nms(boxes, scores, 0.2, 4, **rest), _padded
)
CASES = [
    NMS,
    Case(
        "batched_nms",
        lambda boxes, scores, idxs: regionops.batched_nms(boxes, scores, idxs, 0.2),
        _classed,
        varies=True,
    ),
    Case(
        "batched_nms-float-classes",
        lambda boxes, scores: regionops.batched_nms(boxes, scores, (2 * scores).floor(), 0.2),
        _scored,
        varies=True,
    ),
    NMS_ROTATED,
    Case(
        "batched_nms_rotated",
        lambda boxes, scores, idxs: regionops.batched_nms_rotated(boxes, scores, idxs, 0.2),
        _rotated(_classed),
        varies=True,
    ),
    Case(
        "padded_nms_rotated",
        lambda boxes, scores, **rest: regionops.padded_nms_rotated(boxes, scores, 0.2, 4, **rest),
        _rotated(_padded),
    ),
    SOFT_NMS,
    PADDED_NMS,
    Case(
        "padded_nms-computed",
        lambda boxes, scores: regionops.padded_nms(
            boxes, scores, 0.2, 4, idxs=2 * scores, counts=(scores > 0.2).sum(1)
        ),
        lambda make: _scored(make, make.images, make.count),
    ),
]

MANY, TOO_MANY = 2**26 + 1, "at most 67108864 boxes in an image"
LIMITS = [
    Limit(bound(regionops.nms, 0.5), [(MANY, 4), (MANY,)], TOO_MANY),
    Limit(bound(regionops.batched_nms, 0.5), [(MANY, 4), (MANY,), np.broadcast_to(np.int32(0), MANY)], TOO_MANY),
    Limit(bound(regionops.nms_rotated, 0.5), [(MANY, 5), (MANY,)], TOO_MANY),
    Limit(bound(regionops.soft_nms, max_output=1), [(MANY, 4), (MANY,)], TOO_MANY),
    Limit(bound(regionops.soft_nms), [(2**18 + 1, 4), (2**18 + 1,)], "max_output may be at most 262143"),
    Limit(bound(regionops.padded_nms, 0.5, 1), [(1, MANY, 4), (1, MANY)], TOO_MANY),
    Limit(bound(regionops.padded_nms, 0.5, MANY), [(1, 1, 4), (1, 1)], "max_output must be between 0 and 67108864"),
]

HUGE_RESULTS = [
    lambda ones: regionops.padded_nms(ones(2, 3, 4), ones(2, 3), 0.5, 2**26),
    lambda ones: regionops.soft_nms(ones(2**26, 4), ones(2**26), max_output=1),
]
HUGE_SCRATCH = [lambda ones: regionops.padded_nms(ones(2, 2**26, 4), ones(2, 2**26), 0.5, 1)]


def _nearly_equal_boxes():
    boxes = torch.rand(400_000, 4) + torch.tensor([0, 0, 30, 30])
    return regionops.nms(boxes, boxes[:, 0], 0.9999)


LONG_CALLS = [LongCall(("_suppress",), _nearly_equal_boxes)]


WRONG_SIZES = [
    WrongSizes(
        "soft_nms",
        lambda boxes, scores: regionops.soft_nms(boxes, scores),
        [(3, 4), (3,)],
        [({0: (3, 5)}, "boxes must have shape (n, 4)"), ({1: (0,)}, "scores must have shape (None,)")],
    ),
    WrongSizes(
        "padded_nms",
        lambda boxes, scores, idxs, counts: regionops.padded_nms(
            boxes, scores, 0.5, 2, idxs=idxs, counts=as_integers(counts)
        ),
        [(2, 3, 4), (2, 3), (2, 3), (2,)],
        [
            ({1: (2, 2)}, "scores must have shape (None, None)"),
            ({2: (2, 4)}, "idxs must have shape (None, None)"),
            ({3: (1,)}, "counts must have shape (None,)"),
        ],
    ),
]


MODEL_CALLS = [
    ("nms", lambda model: regionops.nms(model.corners, model.scores, 0.6)),
    ("batched_nms", lambda model: regionops.batched_nms(model.corners, model.scores, model.scores.long(), 0.6)),
    ("padded_nms", lambda model: regionops.padded_nms(model.corners[None], model.scores[None], 0.6, 10).indices),
    ("nms_rotated", lambda model: regionops.nms_rotated(model.rotated, model.scores, 0.6, degrees=True)),
    (
        "batched_nms_rotated",
        lambda model: regionops.batched_nms_rotated(model.rotated, model.scores, model.scores.long(), 0.6),
    ),
    (
        "padded_nms_rotated",
        lambda model: regionops.padded_nms_rotated(model.rotated[None], model.scores[None], 0.6, 10).indices,
    ),
    ("soft_nms", lambda model: regionops.soft_nms(model.corners, model.scores, 0.6).indices),
]
