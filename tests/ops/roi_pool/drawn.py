"""Random problems of `roi_pool` for the property tests."""

from tests.ops.common.drawn import pooling
from tests.ops.roi_pool.cases import MAXIMUM
from tests.support.problems import Family

FAMILIES = [Family(MAXIMUM.name, pooling, MAXIMUM)]
