"""Taking an operator through its kernels with no framework and no GPU, so that they get compiled.

Specs stand in for the arrays. Their sizes hardly matter, since no kernel is compiled for a box count or an image size.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from regionops.frameworks.base import run_on_host
from regionops.frameworks.contract import Kernel, Operator, Options, Run
from regionops.frameworks.precompile import compile_for_gpu
from regionops.ops.checks import ABSENT, in_layout
from regionops.ops.deform_conv.api import DEFORM_CONV, conv_options
from regionops.ops.nms.kernels import BATCHED_NMS, NMS, PADDED_NMS, SOFT_NMS, NmsOptions, SoftOptions
from regionops.ops.proposal.kernels import PROPOSAL, ProposalOptions
from regionops.ops.ps_pool import options as position_sensitive
from regionops.ops.ps_pool.operators import DEFORM_PS_ROI_POOL, PS_ROI_ALIGN, PS_ROI_POOL
from regionops.ops.roi_average.api import PRROI_POOL, ROI_ALIGN
from regionops.ops.roi_average.options import AlignOptions, PreciseOptions, PyramidOptions
from regionops.ops.roi_average.pyramid import MULTISCALE_ROI_ALIGN
from regionops.ops.roi_pool.api import ROI_POOL, PoolOptions
from regionops.runtime.cpu.memory import STORAGE_TYPES, HostArray
from regionops.runtime.spec import Spec, Specs, arithmetic_type

LAYOUTS = ("NCHW", "NHWC", "channels-last")

_IMAGES, _SIDE, _BOXES = 2, 16, 24
_SAMPLING_RATIOS = (-1, 2)
_SCORE_THRESHOLDS = (None, -math.inf)
_CLASSES = 21  # in position-sensitive maps, as for Pascal VOC


class Setting(NamedTuple):
    """What kernels are compiled for."""

    dtype: str
    memory: str
    """One of `LAYOUTS`."""
    channels: int
    output_size: int

    @property
    def layout(self) -> str:
        return "NHWC" if self.memory == "NHWC" else "NCHW"

    @property
    def pooling(self) -> tuple[int, int, float, str]:
        return self.output_size, self.output_size, 1.0, self.layout

    def maps(self, channels: int = 0) -> Spec:
        shape = in_layout(self.layout, _IMAGES, channels or self.channels, _SIDE, _SIDE)
        return Spec(shape, self.dtype, self.memory == "channels-last")

    def geometry(self, *shape: int) -> Spec:
        return Spec(shape, arithmetic_type(self.dtype))


Calls = Iterator[tuple[Operator | Kernel, Options, Sequence[Spec]]]


def rehearse(name: str, setting: Setting, capability: int | None) -> None:
    """Compile all passes of the operator's usual calls, for a GPU of this compute capability or else for this CPU."""
    run: Run = _on_host if capability is None else partial(compile_for_gpu, capability)
    for operator, options, arrays in OPERATORS[name](setting):
        if isinstance(operator, Kernel):
            run(operator, options, *arrays)
            continue
        run(operator.forward, options, *arrays)
        results, wanted = run(operator.training, options, *arrays), operator.differentiable(options)
        operator.backward(run, options, wanted, tuple(arrays), results[0], **operator.keep(wanted, arrays, results))


def _on_host(kernel: Kernel, options: Options, *arrays: Spec, like: Specs = ()) -> Sequence[Spec]:
    results = kernel.results(options, *arrays, *like)
    run_on_host(kernel, options, 1, [*map(_zeros, arrays)], [*map(_zeros, results)])
    return results


def _zeros(spec: Spec) -> HostArray:
    values = np.zeros(math.prod(spec.shape), STORAGE_TYPES.get(spec.dtype, spec.dtype))
    return np.ndarray(spec.shape, values.dtype, values, 0, [stride * values.itemsize for stride in spec.strides()])


def _roi_align(setting: Setting) -> Calls:
    for ratio, aligned in itertools.product(_SAMPLING_RATIOS, (False, True)):
        yield ROI_ALIGN, AlignOptions(*setting.pooling, ratio, aligned, False), _map_and_boxes(setting)


def _multiscale_roi_align(setting: Setting) -> Calls:
    scales, (maps, boxes) = (1 / 4, 1 / 8, 1 / 16, 1 / 32), _map_and_boxes(setting)
    for aligned in False, True:
        options = PyramidOptions(*setting.pooling[:2], scales, setting.layout, 2, aligned, 224.0, 4)
        yield MULTISCALE_ROI_ALIGN, options, [*[maps] * len(scales), boxes]


def _roi_pool(setting: Setting) -> Calls:
    yield ROI_POOL, PoolOptions(*setting.pooling), _map_and_boxes(setting)


def _prroi_pool(setting: Setting) -> Calls:
    yield PRROI_POOL, PreciseOptions(*setting.pooling), _map_and_boxes(setting)


def _ps_roi_pool(setting: Setting) -> Calls:
    arrays = _map_and_boxes(setting, _CLASSES * setting.output_size**2)
    yield PS_ROI_POOL, position_sensitive.PoolOptions(*setting.pooling), arrays


def _ps_roi_align(setting: Setting) -> Calls:
    arrays = _map_and_boxes(setting, _CLASSES * setting.output_size**2)
    for ratio in _SAMPLING_RATIOS:
        yield PS_ROI_ALIGN, position_sensitive.AlignOptions(*setting.pooling, ratio), arrays


def _deform_ps_roi_pool(setting: Setting) -> Calls:
    offset = setting.geometry(*in_layout(setting.layout, _BOXES, 2, *setting.pooling[:2]))
    options = position_sensitive.DeformOptions(*setting.pooling, 1, 1, 4, 0.1)
    yield DEFORM_PS_ROI_POOL, options, [*_map_and_boxes(setting), offset]


def _map_and_boxes(setting: Setting, channels: int = 0) -> Sequence[Spec]:
    return setting.maps(channels), setting.geometry(_BOXES, 5)


def _deform_conv2d(setting: Setting) -> Calls:
    options, absent = conv_options("deform_conv2d", 1, 1, 1, setting.layout), Spec(ABSENT, setting.dtype)
    weight = Spec((setting.channels, setting.channels, 3, 3), setting.dtype, setting.memory == "channels-last")
    for bias, mask in itertools.product([absent, Spec(weight.shape[:1], setting.dtype)], [absent, setting.maps(9)]):
        yield DEFORM_CONV, options, [setting.maps(), setting.maps(18), weight, bias, mask]


def _nms(setting: Setting) -> Calls:
    for options in _nms_options(None):
        yield NMS, options, _boxes_and_scores(setting)


def _batched_nms(setting: Setting) -> Calls:
    for options in _nms_options(None):
        yield BATCHED_NMS, options, [*_boxes_and_scores(setting), Spec((_BOXES,), "int64")]


def _padded_nms(setting: Setting) -> Calls:
    absent = Spec(ABSENT, "int32")
    classes, counts = [absent, Spec((_IMAGES, _BOXES), "int64")], [absent, Spec((_IMAGES,), "int64")]
    for options, *optional in itertools.product(_nms_options(_BOXES), classes, counts):
        yield PADDED_NMS, options, [*_boxes_and_scores(setting, _IMAGES), *optional]


def _soft_nms(setting: Setting) -> Calls:
    for method in "linear", "gaussian":
        yield SOFT_NMS, SoftOptions(0.3, None, 0.001, 0, method, 0.5), _boxes_and_scores(setting)


def _nms_options(max_output: int | None) -> list[NmsOptions]:
    return [NmsOptions(0.5, max_output, threshold, 0) for threshold in _SCORE_THRESHOLDS]


def _boxes_and_scores(setting: Setting, *batch: int) -> Sequence[Spec]:
    return setting.geometry(*batch, _BOXES, 4), setting.geometry(*batch, _BOXES)


def _proposal(setting: Setting) -> Calls:
    level = setting.maps(3), setting.maps(12), setting.geometry(_SIDE, _SIDE, 3, 4)
    for levels, threshold in itertools.product((1, 5), _SCORE_THRESHOLDS):
        options = ProposalOptions(100, _BOXES, 0.7, 0.0, threshold, 4.0, 0, setting.layout)
        yield PROPOSAL, options, [*level * levels, setting.geometry(_IMAGES, 2)]


OPERATORS: dict[str, Callable[[Setting], Calls]] = {
    calls.__name__.removeprefix("_"): calls
    for calls in (
        *(_roi_align, _multiscale_roi_align, _roi_pool, _prroi_pool, _ps_roi_pool, _ps_roi_align),
        *(_deform_ps_roi_pool, _deform_conv2d, _nms, _batched_nms, _padded_nms, _soft_nms, _proposal),
    )
}
