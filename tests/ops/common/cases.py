"""The pooling operators, for the tests that are parametrised over several families."""

import pytest

import regionops
from tests.ops.roi_align.cases import ADAPTIVE, ALIGN, PRECISE
from tests.ops.roi_pool.cases import MAXIMUM
from tests.support.engines import name_of

POOLINGS = [ALIGN, ADAPTIVE, PRECISE, MAXIMUM]


def multiscale_roi_align(input, boxes, output_size, spatial_scale=1.0, **keywords):
    """Of one level, and with `roi_align`'s adaptive sampling."""
    return regionops.multiscale_roi_align([input], boxes, output_size, [spatial_scale], -1, **keywords)


def deform_ps_roi_pool(input, boxes, output_size, spatial_scale=1.0, **keywords):
    return regionops.deform_ps_roi_pool(input, boxes, None, output_size, spatial_scale, **keywords)


# Every pooling operator, called as `roi_pool` is.
OPERATORS = [
    regionops.roi_align,
    regionops.roi_pool,
    regionops.prroi_pool,
    multiscale_roi_align,
    regionops.ps_roi_pool,
    regionops.ps_roi_align,
    deform_ps_roi_pool,
]


each_operator = pytest.mark.parametrize("operator", OPERATORS, ids=lambda operator: operator.__name__)


each_pooling = pytest.mark.parametrize("pooling", POOLINGS, ids=name_of)
