"""Random problems of the averaging operators for the property tests."""

import numpy as np
from hypothesis import strategies as st

import regionops
from tests.ops.common.drawn import pooling, pooling_terms
from tests.ops.roi_align import reference
from tests.ops.roi_align.cases import ADAPTIVE, ALIGN, PRECISE
from tests.support.problems import Family, Problem


def pyramid(draw, sampling_ratio):
    scales = (1 / 2, 1 / 4, 1 / 8, 1 / 16)[: draw.unless_compiled(3, st.integers(1, 4))]
    options = {"sampling_ratio": sampling_ratio, "aligned": draw.unless_compiled(True, st.booleans())}
    images, channels, size = draw.one_of(2, 1, 3), draw.channel_count(), draw.grid((2, 3))
    levels = [draw.normal(images, channels, *draw.sides()) for _ in scales]
    boxes = draw.boxes(images, levels[0].shape[2:], scales[0])
    gradient = draw.grad_output(boxes, channels, size)

    def operator(*arrays, **keywords):
        keywords |= {"canonical_scale": 12, "canonical_level": 3}
        return regionops.multiscale_roi_align(arrays[:-1], arrays[-1], size, scales, **options, **keywords)

    @np.errstate(all="ignore")
    def expected(arrays, gradient):
        *levels, boxes = arrays
        side = np.sqrt(np.prod(boxes[:, 3:] - boxes[:, 1:3], 1, np.float64))
        chosen = np.clip(np.nan_to_num(np.floor(3 + np.log2(side / 12) + 1e-6)), 1, len(levels)) - 1
        output, gradients = np.zeros(gradient.shape), []
        for level, (maps, scale) in enumerate(zip(levels, scales, strict=True)):
            rows = chosen == level
            output[rows], to_maps, _ = reference.roi_align(maps, boxes[rows], gradient[rows], scale, **options)
            gradients.append(to_maps)
        return output, *gradients, np.zeros(boxes.shape)

    largest, grad_output, _ = pooling_terms(np.concatenate([maps.ravel() for maps in levels]), gradient, 0)
    terms = [largest, *[grad_output] * len(levels), 0]
    return Problem([*levels, boxes], gradient, operator, expected, terms, [len(levels)], [range(len(levels))])


FAMILIES = [
    *(Family(case.name, pooling, case) for case in (ALIGN, ADAPTIVE, PRECISE)),
    Family("pyramid-2", pyramid, 2),
    Family("pyramid-adaptive", pyramid, 0),
]
