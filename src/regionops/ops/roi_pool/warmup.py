"""The usual calls, for `regionops warmup` to compile."""

from regionops.ops.common.warmup import Calls, Setting
from regionops.ops.roi_pool import op, shapes


def _roi_pool(setting: Setting) -> Calls:
    yield op.ROI_POOL, shapes.PoolOptions(*setting.pooling), shapes.Inputs(setting.maps(), setting.boxes())


CALLS = {"roi_pool": _roi_pool}
