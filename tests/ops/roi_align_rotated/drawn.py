"""Random problems of `roi_align_rotated` for the property tests."""

import math

from hypothesis import strategies as st

import regionops
from tests.ops.common.drawn import SCALES, pooling_terms
from tests.ops.roi_align_rotated import reference
from tests.ops.roi_align_rotated.cases import turned
from tests.support.problems import Family, Problem


def rotated(draw, sampling_ratio):
    options = {name: draw(st.booleans()) for name in ("aligned", "degrees", "clockwise")}
    options["sampling_ratio"] = sampling_ratio and draw.unless_compiled(sampling_ratio, st.integers(1, 4))
    images, sides, size, scale = draw.one_of(2, 1, 3), draw.sides(), draw.grid((3, 5)), draw.one_of(*SCALES)
    maps, upright = draw.normal(images, draw.channel_count(), *sides), draw.boxes(images, sides, scale, most=25)
    angles = draw.random.uniform(-1, 1, len(upright)) * (400 if options["degrees"] else 7)
    boxes = turned(upright, draw.sprinkle(angles, 0, 90, -180, math.pi / 2, math.nan))
    gradient = draw.grad_output(boxes, maps.shape[1], size)
    return Problem(
        [maps, boxes],
        gradient,
        lambda *arrays, **keywords: regionops.roi_align_rotated(*arrays, size, scale, **options, **keywords),
        lambda arrays, gradient: reference.roi_align_rotated(*arrays, gradient, scale, **options),
        pooling_terms(maps, gradient, 0),
        by_row=[1],
        linear=[[0]],
    )


FAMILIES = [Family("rotated-2", rotated, 2), Family("rotated-adaptive", rotated, 0)]
