"""The usual calls, for `regionops warmup` to compile."""

from regionops.ops.common.maps import in_layout
from regionops.ops.common.warmup import BOXES, SAMPLING_RATIOS, Calls, Setting
from regionops.ops.ps_roi_pool import op, shapes
from regionops.runtime.spec import Spec

_CLASSES = 21  # as in Pascal VOC


def _ps_roi_pool(setting: Setting) -> Calls:
    yield op.PS_ROI_POOL, shapes.PoolOptions(*setting.pooling), _inputs(setting)


def _ps_roi_align(setting: Setting) -> Calls:
    for ratio in SAMPLING_RATIOS:
        yield op.PS_ROI_ALIGN, shapes.AlignOptions(*setting.pooling, ratio), _inputs(setting)


def _deform_ps_roi_pool(setting: Setting) -> Calls:
    offset = setting.geometry(*in_layout(setting.layout, BOXES, 2, *setting.pooling[:2]))
    options = shapes.DeformOptions(*setting.pooling, 1, 1, sample_per_part=4, trans_std=0.1)
    yield op.DEFORM_PS_ROI_POOL, options, shapes.DeformInputs(setting.maps(), setting.boxes(), offset)


def _inputs(setting: Setting) -> shapes.Inputs[Spec]:
    return shapes.Inputs(setting.maps(_CLASSES * setting.output_size**2), setting.boxes())


CALLS = {"ps_roi_pool": _ps_roi_pool, "ps_roi_align": _ps_roi_align, "deform_ps_roi_pool": _deform_ps_roi_pool}
