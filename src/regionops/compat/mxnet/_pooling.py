"""`mx.nd.ROIPooling`, `mx.nd.contrib.PSROIPooling` and `mx.nd.contrib.DeformablePSROIPooling`."""

from typing import TypeVar, cast

from regionops.core.check import Check
from regionops.core.namespace import Array
from regionops.core.sizes import known
from regionops.frameworks import framework_of
from regionops.frameworks.settings import resolve_backend
from regionops.ops.common import pooling
from regionops.ops.common.arguments import array, flag, integer, number
from regionops.ops.common.pooling import PADDING, OutputSize
from regionops.ops.ps_roi_pool.api import deform_ps_roi_pool
from regionops.ops.ps_roi_pool.op import MXNET_PS_ROI_POOL
from regionops.ops.ps_roi_pool.shapes import Inputs, MXNetOptions
from regionops.ops.roi_pool.api import roi_pool
from regionops.runtime.spec import arithmetic_type

Map = TypeVar("Map")


def ROIPooling(data: Map, rois: Array, pooled_size: OutputSize, spatial_scale: float) -> Map:
    """`regionops.roi_pool`, where a box whose image index names no image gives zeros.

    Args:
        data: The maps, `(N, C, H, W)`.
        rois: `(K, 5)` rows of `(image index, x1, y1, x2, y2)`. The index is truncated to an integer.
        pooled_size: The number of bins, as `(height, width)`.
        spatial_scale: Map pixels for each unit of the boxes' coordinates.

    Returns:
        `(K, C, height, width)`.
    """
    name = "ROIPooling"
    size = pooling.grid(name, "pooled_size", pooled_size)
    boxes = _boxes(name, data, rois, strays_are_padding=True)
    return roi_pool(data, boxes, size, number(name, "spatial_scale", spatial_scale))


def PSROIPooling(
    data: Map, rois: Array, spatial_scale: float, output_dim: int, pooled_size: int, group_size: int = 0
) -> Map:
    """Average whole pixels in each bin, over the channels of the bin's position.

    Unlike in `regionops.ps_roi_pool`, corners are rounded before they are scaled, both ends belong to the box, and
    the map's last row and column are read.

    Args:
        data: The maps, `(N, output_dim * group_size**2, H, W)`. Further channels are not read.
        rois: `(K, 5)` rows of `(image index, x1, y1, x2, y2)`. The index is truncated to an integer.
        spatial_scale: Map pixels for each unit of the boxes' coordinates.
        output_dim: The number of output channels.
        pooled_size: The number of bins on each axis.
        group_size: The number of positions on each axis, or 0 for as many as there are bins.

    Returns:
        `(K, output_dim, pooled_size, pooled_size)`.
    """
    name = "PSROIPooling"
    size = _side(name, "pooled_size", pooled_size)
    groups = _side(name, "group_size", integer(name, "group_size", group_size) or size)
    options = MXNetOptions(size, size, number(name, "spatial_scale", spatial_scale), "NCHW", groups)
    framework, boxes = pooling.map_and_boxes(name, data, _boxes(name, data, rois))
    data = _with_channels(name, data, output_dim, groups)
    return cast(
        Map, framework.apply(MXNET_PS_ROI_POOL, options, resolve_backend(name, None), Inputs(data, boxes)).output
    )


def DeformablePSROIPooling(
    data: Map,
    rois: Array,
    trans: Array | None = None,
    spatial_scale: float | None = None,
    output_dim: int | None = None,
    group_size: int | None = None,
    pooled_size: int | None = None,
    part_size: int = 0,
    sample_per_part: int = 1,
    trans_std: float = 0.0,
    no_trans: bool = False,
) -> Map:
    """`regionops.deform_ps_roi_pool`. As in MXNet, the four arguments after `trans` are required.

    Args:
        data: The maps, `(N, output_dim * group_size**2, H, W)`. Further channels are not read.
        rois: `(K, 5)` rows of `(image index, x1, y1, x2, y2)`. The index is truncated to an integer.
        trans: The offsets, `(K, 2 * classes, part_size, part_size)`. Further rows are not read. Left out, or
            ignored, with `no_trans`.
        spatial_scale: Map pixels for each unit of the boxes' coordinates.
        output_dim: The number of output channels.
        group_size: The number of positions on each axis.
        pooled_size: The number of bins on each axis.
        part_size: The number of offsets on each axis, or 0 for as many as there are bins.
        sample_per_part: Samples for each bin and axis.
        trans_std: How far an offset of 1 shifts a bin, as a fraction of the box. The default shifts nothing.
        no_trans: Whether to pool without offsets.

    Returns:
        `(K, output_dim, pooled_size, pooled_size)`.
    """
    name = "DeformablePSROIPooling"
    if flag(name, "no_trans", no_trans):
        trans = None
    elif trans is None:
        raise TypeError(f"{name}: trans must be an array unless no_trans is set, got None")
    boxes, groups = _boxes(name, data, rois), _side(name, "group_size", group_size)
    data = _with_channels(name, data, output_dim, groups)
    if trans is not None:
        trans = _without_spare_rows(name, trans, boxes)
    return deform_ps_roi_pool(
        data,
        boxes,
        trans,
        _side(name, "pooled_size", pooled_size),
        number(name, "spatial_scale", spatial_scale),
        group_size=groups,
        part_size=integer(name, "part_size", part_size) or None,
        sample_per_part=integer(name, "sample_per_part", sample_per_part),
        trans_std=number(name, "trans_std", trans_std),
    )


def _side(name: str, argument: str, value: object) -> int:
    return pooling.grid(name, argument, integer(name, argument, value))[0]


def _boxes(name: str, data: Array, rois: Array, strays_are_padding: bool = False) -> Array:
    """The boxes with their image indices as MXNet reads them."""
    framework = framework_of(name, "data", data)
    xp = framework.namespace
    Check(name).shape("data", data, *"NCHW")
    rois = array(name, "rois", rois, framework, "data")
    Check(name).shape("rois", rois, "K", 5)
    boxes = pooling.convert_boxes(name, framework, rois, arithmetic_type(xp.dtype(data)))
    index = xp.where(boxes[:, :1] < 0, xp.ceil(boxes[:, :1]), xp.floor(boxes[:, :1]))
    if strays_are_padding:
        index = xp.where((index >= 0) & (index < xp.number(xp.shape(data)[0], index)), index, PADDING)
    return xp.concatenate([index, boxes[:, 1:]], 1)


def _with_channels(name: str, data: Array, output_dim: object, groups: int) -> Array:
    """The channels that MXNet reads. It passes over any others."""
    channels = integer(name, "output_dim", output_dim) * groups**2
    if not known(data.shape[1]) or data.shape[1] > channels:
        data = data[:, :channels]
    check = framework_of(name, "data", data).check(name)
    check.shape("data", data, "N", channels, "H", "W", hint=" for this output_dim and group_size")
    return check.guard(data)


def _without_spare_rows(name: str, trans: Array, boxes: Array) -> Array:
    framework = framework_of(name, "rois", boxes)
    trans = array(name, "trans", trans, framework, "data")
    if len(trans.shape) != 4 or (known(trans.shape[0], boxes.shape[0]) and trans.shape[0] <= boxes.shape[0]):
        return trans
    return trans[: framework.namespace.shape(boxes)[0]]
