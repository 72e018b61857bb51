"""The pooling operators as layers. They have no weights."""

from typing import Any

from keras import ops

from regionops.core.check import Check
from regionops.core.namespace import Array
from regionops.keras._layer import Shape, serializable, shape_of, spec
from regionops.keras._regions import RegionLayer, by_box
from regionops.ops.common.arguments import flag, integer, number
from regionops.ops.common.pooling import ROTATED, OutputSize, grid
from regionops.ops.common.rotated import angle_options
from regionops.ops.ps_roi_pool import shapes as position_sensitive
from regionops.ops.ps_roi_pool.api import deform_ps_roi_pool, ps_roi_align, ps_roi_pool
from regionops.ops.ps_roi_pool.op import DEFORM_PS_ROI_POOL, PS_ROI_ALIGN, PS_ROI_POOL
from regionops.ops.roi_align.api import prroi_pool, roi_align
from regionops.ops.roi_align.op import PRROI_POOL, ROI_ALIGN
from regionops.ops.roi_align.shapes import AlignOptions, PreciseOptions
from regionops.ops.roi_align_rotated.api import roi_align_rotated
from regionops.ops.roi_align_rotated.op import ROI_ALIGN_ROTATED
from regionops.ops.roi_align_rotated.shapes import Options as RotatedOptions
from regionops.ops.roi_pool.api import roi_pool
from regionops.ops.roi_pool.op import ROI_POOL
from regionops.ops.roi_pool.shapes import PoolOptions
from regionops.runtime.spec import Spec


class _Pooling(RegionLayer):
    """Brings both forms of boxes to `(K, 5)` rows, which are all that a subclass sees."""

    def __init__(
        self, output_size: OutputSize, spatial_scale: float = 1.0, *, data_format: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(output_size, data_format, **kwargs)
        self.spatial_scale = number(self._title, "spatial_scale", spatial_scale)

    def _pool(self, maps: Array, rois: Array) -> Array:
        raise NotImplementedError

    def _describe(self, maps: Spec, rois: Spec) -> Spec:
        """The result of `_pool`, after the operator's own checks."""
        raise NotImplementedError

    @property
    def _options(self) -> tuple[int, int, float, str]:
        return *self.output_size, self.spatial_scale, self._layout

    def call(self, inputs: Array, boxes: Array, *, counts: Array | None = None) -> Array:
        """Pool `(K, 5)` rows to `(K, ...)`, or a padded batch of `(N, n, 4)` boxes to `(N, n, ...)`.

        `counts` is `(N,)` integers that say how many of each image's padded boxes are real. The others give zeros.
        """
        self._check_boxes(*shape_of([inputs, boxes, counts]))
        maps = self._in_compute_type(inputs)
        return by_box(self._pool(maps, self._as_rows(maps, boxes, counts)), boxes)

    def compute_output_shape(self, inputs_shape: Shape, boxes_shape: Shape, counts_shape: Shape | None = None) -> Shape:
        self._check_boxes(inputs_shape, boxes_shape, counts_shape)
        pooled = self._describe(spec(inputs_shape), spec((None, 1 + self._form.columns)))
        return *boxes_shape[:-1], *pooled.shape[1:]

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self._settings("spatial_scale")


@serializable
class RoIAlign(_Pooling):
    """`regionops.roi_align` as a layer, called as `(inputs, boxes, *, counts=None)`."""

    def __init__(
        self,
        output_size: OutputSize,
        spatial_scale: float = 1.0,
        sampling_ratio: int = -1,
        aligned: bool = False,
        *,
        box_grad: bool = False,
        data_format: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(output_size, spatial_scale, data_format=data_format, **kwargs)
        self.sampling_ratio = integer(self._title, "sampling_ratio", sampling_ratio)
        self.aligned = flag(self._title, "aligned", aligned)
        self.box_grad = flag(self._title, "box_grad", box_grad)

    def _pool(self, maps: Array, rois: Array) -> Array:
        options = self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned
        return roi_align(maps, rois, *options, box_grad=self.box_grad, layout=self._layout)

    def _describe(self, maps: Spec, rois: Spec) -> Spec:
        options = AlignOptions(*self._options, self.sampling_ratio, self.aligned, self.box_grad)
        return ROI_ALIGN.forward.output_specs(options, [maps, rois])[0]

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self._settings("sampling_ratio", "aligned", "box_grad")


@serializable
class RoIAlignRotated(_Pooling):
    """`regionops.roi_align_rotated` as a layer, called as `(inputs, boxes, *, counts=None)`.

    The boxes are a padded batch of `(N, n, 5)`, or `(K, 6)` rows that start with the image index.
    """

    _form = ROTATED

    def __init__(
        self,
        output_size: OutputSize,
        spatial_scale: float = 1.0,
        sampling_ratio: int = -1,
        aligned: bool = True,
        *,
        degrees: bool = False,
        clockwise: bool = True,
        data_format: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(output_size, spatial_scale, data_format=data_format, **kwargs)
        self.sampling_ratio = integer(self._title, "sampling_ratio", sampling_ratio)
        self.aligned = flag(self._title, "aligned", aligned)
        self.degrees, self.clockwise = angle_options(self._title, degrees, clockwise)

    def _pool(self, maps: Array, rois: Array) -> Array:
        options = self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned
        return roi_align_rotated(maps, rois, *options, **self._settings("degrees", "clockwise"), layout=self._layout)

    def _describe(self, maps: Spec, rois: Spec) -> Spec:
        options = RotatedOptions(*self._options, self.sampling_ratio, self.aligned, self.degrees, self.clockwise)
        return ROI_ALIGN_ROTATED.forward.output_specs(options, [maps, rois])[0]

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self._settings("sampling_ratio", "aligned", "degrees", "clockwise")


@serializable
class RoIPool(_Pooling):
    """`regionops.roi_pool` as a layer, called as `(inputs, boxes, *, counts=None)`."""

    def _pool(self, maps: Array, rois: Array) -> Array:
        return roi_pool(maps, rois, self.output_size, self.spatial_scale, layout=self._layout)

    def _describe(self, maps: Spec, rois: Spec) -> Spec:
        return ROI_POOL.forward.output_specs(PoolOptions(*self._options), [maps, rois])[0]


@serializable
class PrRoIPool(_Pooling):
    """`regionops.prroi_pool` as a layer, called as `(inputs, boxes, *, counts=None)`."""

    def _pool(self, maps: Array, rois: Array) -> Array:
        return prroi_pool(maps, rois, self.output_size, self.spatial_scale, layout=self._layout)

    def _describe(self, maps: Spec, rois: Spec) -> Spec:
        return PRROI_POOL.forward.output_specs(PreciseOptions(*self._options), [maps, rois])[0]


@serializable
class PSRoIPool(_Pooling):
    """`regionops.ps_roi_pool` as a layer, called as `(inputs, boxes, *, counts=None)`."""

    def _pool(self, maps: Array, rois: Array) -> Array:
        return ps_roi_pool(maps, rois, self.output_size, self.spatial_scale, layout=self._layout)

    def _describe(self, maps: Spec, rois: Spec) -> Spec:
        return PS_ROI_POOL.forward.output_specs(position_sensitive.PoolOptions(*self._options), [maps, rois])[0]


@serializable
class PSRoIAlign(_Pooling):
    """`regionops.ps_roi_align` as a layer, called as `(inputs, boxes, *, counts=None)`."""

    def __init__(
        self,
        output_size: OutputSize,
        spatial_scale: float = 1.0,
        sampling_ratio: int = -1,
        *,
        data_format: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(output_size, spatial_scale, data_format=data_format, **kwargs)
        self.sampling_ratio = integer(self._title, "sampling_ratio", sampling_ratio)

    def _pool(self, maps: Array, rois: Array) -> Array:
        return ps_roi_align(maps, rois, self.output_size, self.spatial_scale, self.sampling_ratio, layout=self._layout)

    def _describe(self, maps: Spec, rois: Spec) -> Spec:
        options = position_sensitive.AlignOptions(*self._options, self.sampling_ratio)
        return PS_ROI_ALIGN.forward.output_specs(options, [maps, rois])[0]

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self._settings("sampling_ratio")


@serializable
class DeformPSRoIPool(_Pooling):
    """`regionops.deform_ps_roi_pool` as a layer, called as `(inputs, boxes, offset=None, *, counts=None)`.

    The caller brings the offsets. Like the result, they have a small map in `data_format` for each box.
    """

    def __init__(
        self,
        output_size: OutputSize,
        spatial_scale: float = 1.0,
        *,
        group_size: OutputSize = 1,
        part_size: OutputSize | None = None,
        sample_per_part: int = 4,
        trans_std: float = 0.1,
        data_format: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(output_size, spatial_scale, data_format=data_format, **kwargs)
        self.group_size = grid(self._title, "group_size", group_size)
        self.part_size = None if part_size is None else grid(self._title, "part_size", part_size)
        self.sample_per_part = integer(self._title, "sample_per_part", sample_per_part)
        self.trans_std = number(self._title, "trans_std", trans_std)

    def call(self, inputs: Array, boxes: Array, offset: Array | None = None, *, counts: Array | None = None) -> Array:
        self._check_boxes(*shape_of([inputs, boxes, counts]))
        maps = self._in_compute_type(inputs)
        rois = self._as_rows(maps, boxes, counts)
        if offset is not None:
            self._check_offset(*shape_of([boxes, offset]))
            offset = ops.reshape(offset, (ops.shape(rois)[0], *ops.shape(offset)[-3:]))
        return by_box(self._pool(maps, rois, offset), boxes)

    def compute_output_shape(  # type: ignore[override]
        self,
        inputs_shape: Shape,
        boxes_shape: Shape,
        offset_shape: Shape | None = None,
        counts_shape: Shape | None = None,
    ) -> Shape:
        shape = super().compute_output_shape(inputs_shape, boxes_shape, counts_shape)
        if offset_shape is not None:
            self._check_offset(boxes_shape, offset_shape)
            self._describe(spec(inputs_shape), spec((None, 5)), offset_shape[-3:])
        return shape

    def _check_offset(self, boxes_shape: Shape, offset_shape: Shape) -> None:
        parts = self.part_size or self.output_size
        each = (*parts, "2 * classes") if self._layout == "NHWC" else ("2 * classes", *parts)
        Check(self._title).shape("offset", spec(offset_shape), *boxes_shape[:-1], *each)

    def _pool(self, maps: Array, rois: Array, offset: Array | None = None) -> Array:
        return deform_ps_roi_pool(
            maps,
            rois,
            offset,
            self.output_size,
            self.spatial_scale,
            group_size=self.group_size,
            part_size=self.part_size,
            sample_per_part=self.sample_per_part,
            trans_std=self.trans_std,
            layout=self._layout,
        )

    def _describe(self, maps: Spec, rois: Spec, each_offset: Shape = (None, None, None)) -> Spec:
        rows, columns = self.group_size
        options = position_sensitive.DeformOptions(*self._options, rows, columns, self.sample_per_part, self.trans_std)
        return DEFORM_PS_ROI_POOL.forward.output_specs(options, [maps, rois, spec((None, *each_offset))])[0]

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self._settings("group_size", "part_size", "sample_per_part", "trans_std")
