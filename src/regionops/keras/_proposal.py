"""Region proposals as a layer."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from regionops.core.check import Check
from regionops.core.namespace import Array
from regionops.core.sizes import differs, known
from regionops.keras._layer import MapLayer, serializable, shape_of, spec
from regionops.ops.common.arguments import integer, number, positive_numbers
from regionops.ops.common.maps import map_sizes
from regionops.ops.proposal.api import Proposals, anchor_grid, proposal
from regionops.ops.proposal.op import PROPOSAL
from regionops.ops.proposal.shapes import ProposalOptions
from regionops.runtime.spec import arithmetic_type

Numbers = float | Sequence[float]
Levels = Array | Sequence[Array]


@serializable
class Proposal(MapLayer):
    """Turn the outputs of a region proposal network into each image's best boxes.

    The layer makes its anchors with [`regionops.anchor_grid`][], and calls [`regionops.proposal`][]. The pooling layers
    take the resulting boxes and counts as they are. The layer has no weights, casts nothing to the compute dtype, and
    passes no gradient.

    Args:
        strides: The feature map's stride in image pixels. For a pyramid, a list with one stride for each level.
        sizes: The square roots of the anchors' areas, in image pixels. For a pyramid, a list with one size or one list
            of sizes for each level.
        aspect_ratios: The anchors' ratios of height to width, on all levels. Each pixel has one anchor for each
            combination of aspect ratio and size, and the size varies fastest.
        pre_nms_top_n: How many of each level's best anchors are decoded, or `None` for all.
        post_nms_top_n: The most proposals for one image. The output is padded to this length.
        iou_threshold: The threshold of NMS. Only boxes of the same level suppress each other.
        min_size: A box is dropped if its width or height after clipping is below this size.
        score_threshold: If given, a box that scores below this threshold is dropped.
        max_log_scale: The upper limit to which `dw` and `dh` are clamped before decoding.
        pixel_offset: 0, or 1 to add a pixel to every width and height, as the original Faster R-CNN does.
        data_format: `"channels_last"`, `"channels_first"`, or `None` for `keras.config.image_data_format()`.
        **kwargs: The arguments of `keras.layers.Layer`, such as `name` and `dtype`.

    Shape:
        - `scores`: `(N, H, W, A)` for `A` anchors at each pixel. For a pyramid, a list with one tensor for each level.
        - `deltas`: `(N, H, W, 4 * A)`, with `(dx, dy, dw, dh)` for one anchor after the other. For a pyramid, a list.
        - `image_sizes`: optional `(N, 2)`, each image's `(height, width)`, to which boxes are clipped. The default is
          the size of the first feature map times its stride.
        - Output: the named tuple `Proposals(boxes, scores, counts)`, with the shapes `(N, post_nms_top_n, 4)`,
          `(N, post_nms_top_n)` and `(N,)`. Boxes and scores are padded with zeros, and the counts are int32.
        - With `"channels_first"`, the channels come before the height and width instead.

    Examples:
        >>> import numpy as np
        >>> from regionops.keras import Proposal
        >>> propose = Proposal(16, sizes=(32, 64), post_nms_top_n=10)  # 3 aspect ratios and 2 sizes make 6 anchors
        >>> scores, deltas = np.ones((2, 20, 30, 6), np.float32), np.zeros((2, 20, 30, 4 * 6), np.float32)
        >>> tuple(propose(scores, deltas).boxes.shape)
        (2, 10, 4)
    """

    def __init__(
        self,
        strides: Numbers,
        sizes: float | Sequence[Numbers],
        aspect_ratios: Numbers = (0.5, 1, 2),
        *,
        pre_nms_top_n: int | None = 6000,
        post_nms_top_n: int = 300,
        iou_threshold: float = 0.7,
        min_size: float = 0.0,
        score_threshold: float | None = None,
        max_log_scale: float = math.log(1000 / 16),
        pixel_offset: int = 0,
        data_format: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(data_format, **kwargs)
        title = self._title
        self.strides = positive_numbers(title, "strides", strides)
        by_level: Any = sizes if _is_list(strides) else [sizes]
        if not _is_list(by_level) or len(by_level) != len(self.strides):
            raise ValueError(
                f"{title}: sizes must have an entry for each of the {len(self.strides)} strides, got {sizes!r}"
            )
        self.sizes = tuple(positive_numbers(title, "sizes", each) for each in by_level)
        self.aspect_ratios = positive_numbers(title, "aspect_ratios", aspect_ratios)
        self.pre_nms_top_n = None if pre_nms_top_n is None else integer(title, "pre_nms_top_n", pre_nms_top_n)
        self.post_nms_top_n = integer(title, "post_nms_top_n", post_nms_top_n)
        self.iou_threshold = number(title, "iou_threshold", iou_threshold)
        self.min_size = number(title, "min_size", min_size)
        self.score_threshold = None if score_threshold is None else number(title, "score_threshold", score_threshold)
        self.max_log_scale = number(title, "max_log_scale", max_log_scale)
        self.pixel_offset = integer(title, "pixel_offset", pixel_offset)

    def _selection(self) -> dict[str, Any]:
        thresholds = "iou_threshold", "min_size", "score_threshold"
        return self._settings("pre_nms_top_n", "post_nms_top_n", *thresholds, "max_log_scale", "pixel_offset")

    def call(self, scores: Levels, deltas: Levels, image_sizes: Array | None = None) -> Proposals[Array]:
        scores, deltas = self._levels(scores, deltas)
        sides = [map_sizes(ops.shape(level), self._layout)[2:] for level in scores]
        anchors = [
            anchor_grid(map_size, stride, sizes, self.aspect_ratios, like=deltas[0])
            for map_size, stride, sizes in zip(sides, self.strides, self.sizes, strict=True)
        ]
        if image_sizes is None:
            image_sizes = _extent(sides[0], self.strides[0])
        found = proposal(scores, deltas, anchors, image_sizes, layout=self._layout, **self._selection())
        # A model must have the same types on every backend, and JAX has no int64 by default.
        return found._replace(counts=ops.cast(found.counts, "int32"))

    def compute_output_spec(self, scores: Levels, deltas: Levels, image_sizes: Array | None = None) -> Proposals[Array]:
        scores, deltas = self._levels(scores, deltas)
        images, anchors = scores[0].shape[0], [(None, None, None, 4)] * len(scores)
        shapes = *shape_of(scores), *shape_of(deltas), *anchors, (images, 2)
        PROPOSAL.output_specs(ProposalOptions(**self._selection(), layout=self._layout), [*map(spec, shapes)])
        if image_sizes is not None and len(getattr(image_sizes, "shape", ())) > 1:
            Check(self._title).shape("image_sizes", spec(image_sizes.shape), images, 2)
        score_type, delta_type = (keras.backend.standardize_dtype(levels[0].dtype) for levels in (scores, deltas))
        return Proposals(
            keras.KerasTensor((images, self.post_nms_top_n, 4), arithmetic_type(delta_type)),
            keras.KerasTensor((images, self.post_nms_top_n), score_type),
            keras.KerasTensor((images,), "int32"),
        )

    def _levels(self, scores: Levels, deltas: Levels) -> tuple[list[Array], list[Array]]:
        """Both as lists, checked against the anchors."""
        scores, deltas = (list(given) if isinstance(given, (list, tuple)) else [given] for given in (scores, deltas))
        if not len(scores) == len(deltas) == len(self.strides):
            raise ValueError(
                f"{self._title}: scores and deltas must have a tensor for each of the {len(self.strides)} strides, "
                f"got {len(scores)} and {len(deltas)}"
            )
        for level, sizes in zip(scores, self.sizes, strict=True):
            anchors = len(self.aspect_ratios) * len(sizes)
            if differs(self._map_sizes("scores", shape_of(level))[1], anchors):
                raise ValueError(
                    f"{self._title}: scores must have {anchors} channels for {len(self.aspect_ratios)} aspect ratios "
                    f"and {len(sizes)} sizes, got {shape_of(level)} in {self.data_format}"
                )
        return scores, deltas

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self._settings("strides", "sizes", "aspect_ratios") | self._selection()


def _extent(sides: Sequence[Any], stride: float) -> Array:
    """A map's height and width in pixels. Known ones stay numbers, which reach a GPU without a wait."""
    return [side * stride for side in sides] if known(*sides) else ops.cast(ops.stack(list(sides)), "float32") * stride


def _is_list(value: object) -> bool:
    return isinstance(value, (list, tuple, range)) or getattr(value, "ndim", 0) > 0
