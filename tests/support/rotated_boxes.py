"""Rotated boxes, `(cx, cy, w, h, angle)` in radians."""

import math

import numpy as np


def scattered(random, count, extent=100, sizes=(8, 60), max_aspect=5, dtype=np.float32):
    size = np.exp(random.uniform(*np.log(sizes), count))
    stretch = np.exp(random.uniform(-0.5, 0.5, count) * math.log(max_aspect))
    centres, angles = random.uniform(0, extent, (2, count)), random.uniform(-math.pi, math.pi, count)
    return np.column_stack([*centres, size * stretch, size / stretch, angles]).astype(dtype)


def shifted(boxes, along, across):
    """Moved along their own axes, by parts of their width and height."""
    x, y, width, height, angle = boxes.astype(np.float64).T
    u, v, cos, sin = along * width, across * height, np.cos(angle), np.sin(angle)
    return np.column_stack([x + u * cos - v * sin, y + u * sin + v * cos, width, height, angle])


def clusters(random, count, dtype=np.float32):
    """Of about twenty, as a detector gives them, on an image of 1024 × 1024."""
    objects = scattered(random, max(count // 20, 1), 1024, (16, 200))
    boxes = shifted(objects[random.integers(len(objects), size=count)], *0.08 * random.normal(size=(2, count)))
    boxes[:, 2:4] *= np.exp(0.1 * random.normal(size=(count, 2)))
    boxes[:, 4] += 0.08 * random.normal(size=count)
    return boxes.astype(dtype)


def hard_pairs(random, count, dtype=np.float32):
    """Two arrays, whose rows favour shared edges, equal, nested, tiny and very thin boxes, far from the origin too."""

    def choice(*values):
        return random.choice(values, count)

    def sometimes(chance, values, otherwise):
        return np.where(random.random(count) < chance, values, otherwise)

    first = scattered(random, count, 1, (1, 300), 1, np.float64)
    first[:, 2:4] *= choice(1, 1, 1, 1e-3, 1e-6)[:, None]
    first[:, 2] *= choice(1, 1, 3, 10)
    first[:, 3] *= choice(1, 1, 0.3, 1e-2, 1e-3, 1e-4)
    first[:, :2] *= (first[:, 2] * choice(0, 1, 10, 1e3, 1e5))[:, None]
    first[:, 4] = sometimes(0.2, random.integers(-4, 5, count) * math.pi / 4, first[:, 4])
    first = first.astype(dtype).astype(np.float64)

    # The second box is a multiple of the first on each axis, and shares a side, a centre line or nothing with it.
    scales = [sometimes(0.7, choice(1, 1, 1, 0.5, 2, 301 / 300, 1e-3), random.uniform(0.1, 3, count)) for _ in "wh"]
    moves = [
        sometimes(0.7, choice(0, 0, 0, 1, -1) * (1 + choice(-1, -1, 1) * scale) / 2, random.uniform(-0.7, 0.7, count))
        for scale in scales
    ]
    second = shifted(first, *moves)
    second[:, 2:4] *= np.column_stack(scales)
    quarters = choice(0, 0, 0, 1, 2, -1)
    second[:, 2:4] = np.where(quarters[:, None] % 2, second[:, 3:1:-1], second[:, 2:4])
    second[:, 4] += quarters * math.pi / 2 + choice(0, 0, 0, 1e-7, 1e-5, 1e-3, 1) * random.normal(size=count)
    return first.astype(dtype), second.astype(dtype)
