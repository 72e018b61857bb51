"""Random problems for the operators that pool every channel of one feature map."""

from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

from tests.support.problems import Problem, magnitudes

SCALES = 1.0, 0.5, 1 / 16, 0.3, 2.0


def pooling_terms(maps, gradient, slope):
    """A bin's weights add up to at most 1, and their slopes to at most `2 * slope`."""
    largest, grad_output = magnitudes(maps).max(initial=0), magnitudes(gradient)
    return [largest, grad_output.sum((0, 2, 3)).max(), 2 * slope * largest * grad_output.sum((1, 2, 3)).max(initial=0)]


def pooling(draw, case):
    if case.options.get("sampling_ratio"):
        options = st.fixed_dictionaries({"sampling_ratio": st.integers(1, 4), "aligned": st.booleans()})
        case = replace(case, options=draw.unless_compiled(case.options, options))
    elif case.operator == "roi_align":
        case = replace(case, options={"aligned": draw.unless_compiled(False, st.booleans())})
    images, sides, size, scale = draw.one_of(2, 1, 3), draw.sides(), draw.grid((3, 5)), draw.one_of(*SCALES)
    maps, boxes = draw.normal(images, draw.channel_count(), *sides), draw.boxes(images, sides, scale)
    if case.operator == "roi_pool" and draw(st.booleans()):
        maps = maps.astype(np.float32).round().astype(maps.dtype)  # for ties
    gradient = draw.grad_output(boxes, maps.shape[1], size)
    return Problem(
        [maps, boxes],
        gradient,
        lambda *arrays, **keywords: case(*arrays, size, scale, **keywords),
        lambda arrays, gradient: case.expected(*arrays, gradient, scale),
        pooling_terms(maps, gradient, scale),
        by_row=[1],
        linear=[[0]],
    )
