"""Inputs for NMS, and its entries in the tests of every operator."""

import numpy as np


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


def chain(count):
    """Each box overlaps the next by 0.82 and the one after by 0.67. Scores fall along the chain."""
    left = np.arange(count, dtype=np.float32)
    return np.stack([left, 0 * left, left + 10, 0 * left + 10], 1), -left


def disjoint(count):
    corners = 3 * np.stack(np.divmod(np.arange(count), 1000), 1).astype(np.float32)
    return np.hstack([corners, corners + 2]), np.random.default_rng(0).random(count, np.float32)
