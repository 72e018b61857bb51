"""The averaging operators with their options, and their entries in the tests of every operator."""

from tests.ops.common.pooling import Pooling
from tests.ops.roi_align import reference

ALIGN = Pooling("align-2-aligned", "roi_align", reference.roi_align, {"sampling_ratio": 2, "aligned": True})
ADAPTIVE = Pooling("align-adaptive", "roi_align", reference.roi_align)
PRECISE = Pooling("precise", "prroi_pool", reference.prroi_pool)
OTHER_ALIGNS = [
    Pooling("align-adaptive-aligned", "roi_align", reference.roi_align, {"aligned": True}),
    Pooling("align-1", "roi_align", reference.roi_align, {"sampling_ratio": 1}),
    Pooling("align-3-aligned", "roi_align", reference.roi_align, {"sampling_ratio": 3, "aligned": True}),
    Pooling("align-9-aligned", "roi_align", reference.roi_align, {"sampling_ratio": 9, "aligned": True}),
]
