"""Random deformable attention for the property tests."""

import math

import numpy as np
from hypothesis import strategies as st

from tests.ops.ms_deform_attn import cases, reference
from tests.support.drawing import seeds
from tests.support.problems import Family, Problem, magnitudes


def attention(draw, mode):
    counts = st.lists(st.integers(0, 5), min_size=1, max_size=4).map(tuple)
    points = draw.unless_compiled((3, 1), counts | st.integers(1, 4))
    levels = draw(st.integers(1, 4)) if isinstance(points, int) else len(points)
    shapes = [draw.sides(6, 20) for _ in range(levels)]
    sizes = {"images": draw.one_of(2, 1), "queries": draw.one_of(3, 0, 1, 5 if draw.is_slow else 37)}
    sizes |= {"heads": draw.unless_compiled(2, st.integers(1, 3)), "channels": draw.channel_count()}
    case = cases.problem(shapes, points, draw.dtype, **sizes, seed=draw(seeds), mode=mode)
    draw.sprinkle(case.locations, 0, 1, 0.5, 0.25, -0.5, -0.125, math.inf, -math.inf, 1e30, -(2.0**31))
    if case.locations.size and draw.one_of(False, True):
        case.locations.flat[draw.random.integers(case.locations.size)] = math.nan

    def operator(*arrays, layout, backend):
        return case.call(*arrays, backend=backend)

    def expected(arrays, gradient):
        return reference.ms_deform_attn(arrays[0], shapes, *arrays[1:], gradient, case.points, mode)

    value, weight, grad_output = (magnitudes(each).max(initial=0) for each in (case.value, case.weights, case.gradient))
    all_points, dot = math.prod(case.weights.shape[3:]), sizes["channels"] * value * grad_output
    to_value = sizes["queries"] * all_points * weight * grad_output
    terms = [all_points * weight * value, to_value, 2 * np.max(shapes) * weight * dot, dot]
    return Problem(case.arrays, case.gradient, operator, expected, terms, [0, 1, 2], [[0], [2]], has_layout=False)


FAMILIES = [Family(f"attention-{mode}", attention, mode) for mode in ("bilinear", "discrete")]
