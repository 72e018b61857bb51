"""The usual calls, for `regionops warmup` to compile."""

import itertools

from regionops.ops.common.warmup import SAMPLING_RATIOS, Calls, Setting
from regionops.ops.roi_align import op, shapes


def _roi_align(setting: Setting) -> Calls:
    for ratio, aligned in itertools.product(SAMPLING_RATIOS, (False, True)):
        options = shapes.AlignOptions(*setting.pooling, ratio, aligned, box_grad=False)
        yield op.ROI_ALIGN, options, shapes.Inputs(setting.maps(), setting.boxes())


def _multiscale_roi_align(setting: Setting) -> Calls:
    scales = 1 / 4, 1 / 8, 1 / 16, 1 / 32
    for aligned in False, True:
        options = shapes.PyramidOptions(*setting.pooling[:2], scales, setting.layout, 2, aligned, 224.0, 4)
        yield op.MULTISCALE_ROI_ALIGN, options, shapes.PyramidInputs((setting.maps(),) * len(scales), setting.boxes())


def _prroi_pool(setting: Setting) -> Calls:
    yield op.PRROI_POOL, shapes.PreciseOptions(*setting.pooling), shapes.Inputs(setting.maps(), setting.boxes())


CALLS = {"roi_align": _roi_align, "multiscale_roi_align": _multiscale_roi_align, "prroi_pool": _prroi_pool}
