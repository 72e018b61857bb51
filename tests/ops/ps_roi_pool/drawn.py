"""Random position-sensitive problems for the property tests."""

import math
from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

from tests.ops.common.drawn import SCALES, pooling_terms
from tests.ops.ps_roi_pool.cases import ADAPTIVE, DEFORM, FIXED, MXNET, POOL
from tests.support.problems import Family, Problem


def position_sensitive(draw, case):
    options = dict(case.options)
    if case.classes:
        options["group_size"], options["part_size"] = draw.grid(case.groups, 3), draw.grid(options["part_size"], 4)
        options["sample_per_part"] = draw.unless_compiled(options["sample_per_part"], st.integers(1, 4))
        options["trans_std"] = draw.one_of(0.1, 0.5, -0.25)
    classes = case.classes and draw.unless_compiled(case.classes, st.integers(1, 3))
    case = replace(case, size=draw.grid(case.size, 4), options=options, classes=classes)
    images, sides, scale = draw.one_of(2, 1, 3), draw.sides(largest=40), draw.one_of(*SCALES)
    outputs = draw.channel_count() * max(classes, 1)
    maps, boxes = draw.normal(images, outputs * math.prod(case.groups), *sides), draw.boxes(images, sides, scale, 20)
    arrays, gradient = [maps, boxes], draw.grad_output(boxes, outputs, case.size)
    terms = pooling_terms(maps, gradient, 0)
    if classes:
        offset = draw.normal(len(boxes), 2 * classes, *options["part_size"], dtype=draw.geometry)
        arrays.append(draw.sprinkle(offset, 0, 1, math.inf, -1e30, *[math.nan] * draw.has_nans))
        corners = np.nan_to_num(boxes[:, 1:], posinf=0, neginf=0)
        extent = ((corners[:, 2:] - corners[:, :2]).max(initial=0) + 2) * scale
        terms.append(pooling_terms(maps, gradient, abs(options["trans_std"]) * extent)[2])
    return Problem(
        arrays,
        gradient,
        lambda *arrays, **keywords: case(*arrays, scale=scale, **keywords),
        lambda arrays, gradient: case.expected(arrays, gradient, scale),
        terms,
        by_row=range(1, len(arrays)),
        linear=[[0]],
    )


FAMILIES = [
    Family(f"position-{case.name}", position_sensitive, case) for case in (POOL, MXNET, ADAPTIVE, FIXED, DEFORM)
]
