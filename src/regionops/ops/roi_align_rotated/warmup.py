"""The usual calls, for `regionops warmup` to compile."""

from regionops.ops.common.warmup import BOXES, SAMPLING_RATIOS, Calls, Setting
from regionops.ops.roi_align_rotated import op, shapes


def _roi_align_rotated(setting: Setting) -> Calls:
    inputs = shapes.Inputs(setting.maps(), setting.geometry(BOXES, 6))
    for ratio in SAMPLING_RATIOS:
        yield op.ROI_ALIGN_ROTATED, shapes.Options(*setting.pooling, ratio, True, False, True), inputs


CALLS = {"roi_align_rotated": _roi_align_rotated}
