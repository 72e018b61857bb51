"""The usual calls, for `regionops warmup` to compile."""

import itertools

from regionops.ops.common.warmup import BOXES, IMAGES, Calls, Setting
from regionops.ops.ms_deform_attn import op, shapes
from regionops.runtime.spec import Spec

_HEADS, _POINTS = 8, 4

_CALLERS = ("int64", False), ("int32", False), ("int64", True)
"""The type of `spatial_shapes`, and `like_grid_sample`: for most calls, for JAX's, and for patched models'."""


def _ms_deform_attn(setting: Setting) -> Calls:
    """Detectors have three or four levels, and split their channels among eight heads. Each level is one pixel."""
    for levels, (shapes_type, like_grid_sample) in itertools.product((3, 4), _CALLERS):
        value = Spec((IMAGES, levels, _HEADS, max(setting.channels // _HEADS, 1)), setting.dtype)
        samples = IMAGES, BOXES, _HEADS, levels, _POINTS
        locations, weights = setting.geometry(*samples, 2), setting.geometry(*samples)
        inputs = shapes.Inputs(value, Spec((levels, 2), shapes_type), locations, weights)
        yield op.MS_DEFORM_ATTN, shapes.Options((), "bilinear", like_grid_sample), inputs


CALLS = {"ms_deform_attn": _ms_deform_attn}
