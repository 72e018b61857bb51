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
        """Pool each box from the feature maps. The class's docstring gives the shapes."""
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
    """RoI align: pool each box to a fixed size by averaging bilinear samples.

    The layer calls [`regionops.roi_align`][], and has no weights.

    Args:
        output_size: The number of bins for each box, as an int or as `(height, width)`.
        spatial_scale: The factor from box coordinates to feature map pixels, such as `1 / 16` for a stride of 16.
        sampling_ratio: The number of samples in a bin along each axis. If it is 0 or negative, the number is the bin's
            size in pixels, rounded up.
        aligned: If true, the centre of pixel `k` lies at coordinate `k + 0.5`. If false, the centre lies at `k`, and
            boxes are made at least one pixel high and wide.
        box_grad: Whether the boxes get a gradient too.
        data_format: `"channels_last"`, `"channels_first"`, or `None` for `keras.config.image_data_format()`.
        **kwargs: The arguments of `keras.layers.Layer`, such as `name` and `dtype`.

    Shape:
        - `inputs`: `(N, H, W, C)`.
        - `boxes`: a padded batch `(N, n, 4)` of `(x1, y1, x2, y2)`, or `(K, 5)` rows that start with the image index.
          `fit` and `predict` need the padded batch.
        - `counts`: optional `(N,)` integers, the number of real boxes in each image of a padded batch. The other boxes
          give zeros.
        - Output: `(N, n, height, width, C)` for a padded batch, or `(K, height, width, C)` for rows.
        - With `"channels_first"`, the channels come before the height and width instead.

    Examples:
        >>> import numpy as np
        >>> from regionops.keras import RoIAlign
        >>> pool = RoIAlign(7, spatial_scale=1 / 16, sampling_ratio=2, aligned=True)
        >>> features = np.ones((1, 20, 30, 8), np.float32)
        >>> boxes = np.float32([[[32, 48, 300, 200], [0, 0, 0, 0]]])
        >>> tuple(pool(features, boxes, counts=np.array([1])).shape)
        (1, 2, 7, 7, 8)
    """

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
    """RoI align for rotated boxes: pool each box to a fixed size, on bins that turn with the box.

    The layer calls [`regionops.roi_align_rotated`][], and has no weights.

    Args:
        output_size: The number of bins for each box, as an int or as `(height, width)`.
        spatial_scale: The factor from box coordinates to feature map pixels, such as `1 / 16` for a stride of 16.
        sampling_ratio: The number of samples in a bin along each axis. If it is 0 or negative, the number is the bin's
            size in pixels, rounded up.
        aligned: If true, the centre of pixel `k` lies at coordinate `k + 0.5`. If false, the centre lies at `k`, and
            boxes are made at least one pixel high and wide.
        degrees: Whether angles are in degrees. The default is radians.
        clockwise: Whether a positive angle turns a box clockwise on the screen, where y points down.
        data_format: `"channels_last"`, `"channels_first"`, or `None` for `keras.config.image_data_format()`.
        **kwargs: The arguments of `keras.layers.Layer`, such as `name` and `dtype`.

    Shape:
        - `inputs`: `(N, H, W, C)`.
        - `boxes`: a padded batch `(N, n, 5)` of `(cx, cy, w, h, angle)`, or `(K, 6)` rows that start with the image
          index. `fit` and `predict` need the padded batch.
        - `counts`: optional `(N,)` integers, the number of real boxes in each image of a padded batch. The other boxes
          give zeros.
        - Output: `(N, n, height, width, C)` for a padded batch, or `(K, height, width, C)` for rows.
        - With `"channels_first"`, the channels come before the height and width instead.

    Examples:
        >>> import numpy as np
        >>> from regionops.keras import RoIAlignRotated
        >>> pool = RoIAlignRotated(7, spatial_scale=1 / 16, degrees=True)
        >>> features = np.ones((1, 20, 30, 8), np.float32)
        >>> boxes = np.float32([[[160, 120, 200, 80, 30], [0, 0, 0, 0, 0]]])
        >>> tuple(pool(features, boxes, counts=np.array([1])).shape)
        (1, 2, 7, 7, 8)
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
    """RoI max pooling: pool each box to a fixed size by taking the maximum of each bin.

    The layer calls [`regionops.roi_pool`][], and has no weights.

    Args:
        output_size: The number of bins for each box, as an int or as `(height, width)`.
        spatial_scale: The factor from box coordinates to feature map pixels, such as `1 / 16` for a stride of 16.
        data_format: `"channels_last"`, `"channels_first"`, or `None` for `keras.config.image_data_format()`.
        **kwargs: The arguments of `keras.layers.Layer`, such as `name` and `dtype`.

    Shape:
        - `inputs`: `(N, H, W, C)`.
        - `boxes`: a padded batch `(N, n, 4)` of `(x1, y1, x2, y2)`, or `(K, 5)` rows that start with the image index.
          `fit` and `predict` need the padded batch.
        - `counts`: optional `(N,)` integers, the number of real boxes in each image of a padded batch. The other boxes
          give zeros.
        - Output: `(N, n, height, width, C)` for a padded batch, or `(K, height, width, C)` for rows.
        - With `"channels_first"`, the channels come before the height and width instead.

    Examples:
        >>> import numpy as np
        >>> from regionops.keras import RoIPool
        >>> pool = RoIPool(7, spatial_scale=1 / 16)
        >>> features = np.ones((1, 20, 30, 8), np.float32)
        >>> boxes = np.float32([[[32, 48, 300, 200], [0, 0, 0, 0]]])
        >>> tuple(pool(features, boxes, counts=np.array([1])).shape)
        (1, 2, 7, 7, 8)
    """

    def _pool(self, maps: Array, rois: Array) -> Array:
        return roi_pool(maps, rois, self.output_size, self.spatial_scale, layout=self._layout)

    def _describe(self, maps: Spec, rois: Spec) -> Spec:
        return ROI_POOL.forward.output_specs(PoolOptions(*self._options), [maps, rois])[0]


@serializable
class PrRoIPool(_Pooling):
    """Precise RoI pooling: the exact mean over each bin of each box, with gradients for the boxes too.

    The layer calls [`regionops.prroi_pool`][], and has no weights.

    Args:
        output_size: The number of bins for each box, as an int or as `(height, width)`.
        spatial_scale: The factor from box coordinates to feature map pixels, such as `1 / 16` for a stride of 16.
        data_format: `"channels_last"`, `"channels_first"`, or `None` for `keras.config.image_data_format()`.
        **kwargs: The arguments of `keras.layers.Layer`, such as `name` and `dtype`.

    Shape:
        - `inputs`: `(N, H, W, C)`.
        - `boxes`: a padded batch `(N, n, 4)` of `(x1, y1, x2, y2)`, or `(K, 5)` rows that start with the image index.
          `fit` and `predict` need the padded batch.
        - `counts`: optional `(N,)` integers, the number of real boxes in each image of a padded batch. The other boxes
          give zeros.
        - Output: `(N, n, height, width, C)` for a padded batch, or `(K, height, width, C)` for rows.
        - With `"channels_first"`, the channels come before the height and width instead.

    Examples:
        >>> import numpy as np
        >>> from regionops.keras import PrRoIPool
        >>> pool = PrRoIPool(7, spatial_scale=1 / 16)
        >>> features = np.ones((1, 20, 30, 8), np.float32)
        >>> boxes = np.float32([[[32, 48, 300, 200], [0, 0, 0, 0]]])
        >>> tuple(pool(features, boxes, counts=np.array([1])).shape)
        (1, 2, 7, 7, 8)
    """

    def _pool(self, maps: Array, rois: Array) -> Array:
        return prroi_pool(maps, rois, self.output_size, self.spatial_scale, layout=self._layout)

    def _describe(self, maps: Spec, rois: Spec) -> Spec:
        return PRROI_POOL.forward.output_specs(PreciseOptions(*self._options), [maps, rois])[0]


@serializable
class PSRoIPool(_Pooling):
    """Position-sensitive RoI pooling: average the pixels of each bin, with separate input channels for each bin.

    The layer calls [`regionops.ps_roi_pool`][], and has no weights.

    Args:
        output_size: The number of bins for each box, as an int or as `(height, width)`.
        spatial_scale: The factor from box coordinates to feature map pixels, such as `1 / 16` for a stride of 16.
        data_format: `"channels_last"`, `"channels_first"`, or `None` for `keras.config.image_data_format()`.
        **kwargs: The arguments of `keras.layers.Layer`, such as `name` and `dtype`.

    Shape:
        - `inputs`: `(N, H, W, C * height * width)`.
        - `boxes`: a padded batch `(N, n, 4)` of `(x1, y1, x2, y2)`, or `(K, 5)` rows that start with the image index.
          `fit` and `predict` need the padded batch.
        - `counts`: optional `(N,)` integers, the number of real boxes in each image of a padded batch. The other boxes
          give zeros.
        - Output: `(N, n, height, width, C)` for a padded batch, or `(K, height, width, C)` for rows.
        - With `"channels_first"`, the channels come before the height and width instead.

    Examples:
        >>> import numpy as np
        >>> from regionops.keras import PSRoIPool
        >>> pool = PSRoIPool(7, spatial_scale=1 / 16)
        >>> features = np.ones((1, 20, 30, 8 * 7 * 7), np.float32)
        >>> boxes = np.float32([[[32, 48, 300, 200], [0, 0, 0, 0]]])
        >>> tuple(pool(features, boxes, counts=np.array([1])).shape)
        (1, 2, 7, 7, 8)
    """

    def _pool(self, maps: Array, rois: Array) -> Array:
        return ps_roi_pool(maps, rois, self.output_size, self.spatial_scale, layout=self._layout)

    def _describe(self, maps: Spec, rois: Spec) -> Spec:
        return PS_ROI_POOL.forward.output_specs(position_sensitive.PoolOptions(*self._options), [maps, rois])[0]


@serializable
class PSRoIAlign(_Pooling):
    """Position-sensitive RoI align: average bilinear samples in each bin, with separate input channels for each bin.

    The layer calls [`regionops.ps_roi_align`][], and has no weights.

    Args:
        output_size: The number of bins for each box, as an int or as `(height, width)`.
        spatial_scale: The factor from box coordinates to feature map pixels, such as `1 / 16` for a stride of 16.
        sampling_ratio: The number of samples in a bin along each axis. If it is 0 or negative, the number is the bin's
            size in pixels, rounded up.
        data_format: `"channels_last"`, `"channels_first"`, or `None` for `keras.config.image_data_format()`.
        **kwargs: The arguments of `keras.layers.Layer`, such as `name` and `dtype`.

    Shape:
        - `inputs`: `(N, H, W, C * height * width)`.
        - `boxes`: a padded batch `(N, n, 4)` of `(x1, y1, x2, y2)`, or `(K, 5)` rows that start with the image index.
          `fit` and `predict` need the padded batch.
        - `counts`: optional `(N,)` integers, the number of real boxes in each image of a padded batch. The other boxes
          give zeros.
        - Output: `(N, n, height, width, C)` for a padded batch, or `(K, height, width, C)` for rows.
        - With `"channels_first"`, the channels come before the height and width instead.

    Examples:
        >>> import numpy as np
        >>> from regionops.keras import PSRoIAlign
        >>> pool = PSRoIAlign(7, spatial_scale=1 / 16, sampling_ratio=2)
        >>> features = np.ones((1, 20, 30, 8 * 7 * 7), np.float32)
        >>> boxes = np.float32([[[32, 48, 300, 200], [0, 0, 0, 0]]])
        >>> tuple(pool(features, boxes, counts=np.array([1])).shape)
        (1, 2, 7, 7, 8)
    """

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
    """Deformable RoI pooling: shift each bin of each box by an offset, and average bilinear samples in the bin.

    The layer calls [`regionops.deform_ps_roi_pool`][], and has no weights. You supply the offsets, usually from a small
    network of your own.

    Args:
        output_size: The number of bins for each box, as an int or as `(height, width)`.
        spatial_scale: The factor from box coordinates to feature map pixels, such as `1 / 16` for a stride of 16.
        group_size: The grid of positions in a box, as an int or as `(height, width)`. Each position has its own input
            channels. With 1, all bins read the same channels.
        part_size: The grid of offsets in a box, as an int or as `(height, width)`. `None` means `output_size`.
        sample_per_part: The number of samples in a bin along each axis.
        trans_std: How far an offset of 1 shifts a bin, as a fraction of the box's width or height.
        data_format: `"channels_last"`, `"channels_first"`, or `None` for `keras.config.image_data_format()`.
        **kwargs: The arguments of `keras.layers.Layer`, such as `name` and `dtype`.

    Shape:
        - `inputs`: `(N, H, W, C * gh * gw)` for a `group_size` of `(gh, gw)`.
        - `boxes`: a padded batch `(N, n, 4)` of `(x1, y1, x2, y2)`, or `(K, 5)` rows that start with the image index.
          `fit` and `predict` need the padded batch.
        - `offset`: `(N, n, *part_size, 2 * classes)` for a padded batch, or `(K, *part_size, 2 * classes)` for rows.
          Each class has an x shift and then a y shift. `None` shifts nothing.
        - `counts`: optional `(N,)` integers, the number of real boxes in each image of a padded batch. The other boxes
          give zeros.
        - Output: `(N, n, height, width, C)` for a padded batch, or `(K, height, width, C)` for rows.
        - With `"channels_first"`, the channels come before the height and width instead.

    Examples:
        >>> import numpy as np
        >>> from regionops.keras import DeformPSRoIPool
        >>> pool = DeformPSRoIPool(7, spatial_scale=1 / 16)
        >>> features = np.ones((1, 20, 30, 8), np.float32)
        >>> boxes = np.float32([[[32, 48, 300, 200], [0, 0, 0, 0]]])
        >>> offset = np.zeros((1, 2, 7, 7, 2), np.float32)
        >>> tuple(pool(features, boxes, offset, counts=np.array([1])).shape)
        (1, 2, 7, 7, 8)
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
