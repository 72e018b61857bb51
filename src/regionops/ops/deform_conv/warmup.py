"""The usual calls, for `regionops warmup` to compile."""

import itertools

from regionops.ops.common.arguments import ABSENT
from regionops.ops.common.warmup import Calls, Setting
from regionops.ops.deform_conv import op, shapes
from regionops.runtime.spec import Spec


def _deform_conv2d(setting: Setting) -> Calls:
    options = shapes.ConvOptions(1, 1, 1, 1, 1, 1, setting.layout, slope_at_border=True)
    weight = Spec((setting.channels, setting.channels, 3, 3), setting.dtype, setting.memory == "channels-last")
    absent = Spec(ABSENT, setting.dtype)
    for bias, mask in itertools.product([absent, Spec(weight.shape[:1], setting.dtype)], [absent, setting.maps(9)]):
        yield op.DEFORM_CONV, options, shapes.Inputs(setting.maps(), setting.maps(18), weight, bias, mask)


CALLS = {"deform_conv2d": _deform_conv2d}
