"""`roi_pool`, and its entries in the tests of every operator."""

from tests.ops.common.pooling import Pooling
from tests.ops.roi_pool import reference

MAXIMUM = Pooling("maximum", "roi_pool", reference.roi_pool)
