"""Inputs for NMS and proposals, and a way to run them on any engine."""

import numpy as np
import pytest
from engines import ENGINES, NUMBA, TRITON, Jax, name_of

import regionops

VARYING_LENGTH = regionops.nms, regionops.batched_nms, regionops.soft_nms
IMPLEMENTATIONS = [NUMBA, TRITON, next(engine for engine in ENGINES if engine.name == "numpy-portable")]

each_implementation = pytest.mark.parametrize("engine", IMPLEMENTATIONS, ids=name_of)


def run(engine, function, *arrays, traced=True):
    """The results of `function(*arrays, backend)`, as a tuple of NumPy arrays."""

    def on_engine(_, *arrays):
        results = function(*arrays, backend=engine.backend)
        return tuple(results) if isinstance(results, (tuple, list)) else (results,)

    is_wide = any(array.dtype == np.float64 for array in arrays)
    if isinstance(engine, Jax) and not traced:
        import jax

        with jax.enable_x64(is_wide):
            return tuple(map(np.asarray, on_engine(None, *jax.device_put(arrays, jax.devices(engine.platform)[0]))))
    # Engines take maps first, and follow their type.
    return engine.run(on_engine, np.zeros(1, np.float64 if is_wide else np.float32), arrays[0], None, *arrays[1:])


def select(engine, operator, *arguments, **keywords):
    """Call an operator whose arrays come first."""
    arrays = [argument for argument in arguments if isinstance(argument, np.ndarray)]

    def function(*arrays, backend):
        return operator(*arrays, *arguments[len(arrays) :], backend=backend, **keywords)

    results = run(engine, function, *arrays, traced=operator not in VARYING_LENGTH)
    return results if len(results) > 1 else results[0]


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


def rpn_outputs(seed, images, sides, dtype=np.float32, decimals=2):
    """Scores with many ties, deltas and anchors for each level, and image sizes."""
    random = np.random.default_rng(seed)
    scores = [random.normal(size=(images, 3, *side)).round(decimals).astype(dtype) for side in sides]
    deltas = [random.normal(0, 0.3, (images, 12, *side)).astype(dtype) for side in sides]
    anchors = [regionops.anchor_grid(side, 8 << level, [32 << level]) for level, side in enumerate(sides)]
    return scores, deltas, anchors, random.integers(5, 9, (images, 2)).astype(np.int32) * np.int32(sides[0])


def propose(engine, scores, deltas, anchors, sizes, **keywords):
    levels = len(scores)

    def function(sizes, *arrays, backend):
        lists = arrays[:levels], arrays[levels : 2 * levels], arrays[2 * levels :]
        return regionops.proposal(*lists, sizes, backend=backend, **keywords)

    return run(engine, function, sizes, *scores, *deltas, *anchors)
