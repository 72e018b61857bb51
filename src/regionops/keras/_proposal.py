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
    """`regionops.proposal` as a layer that makes its own anchors, called as `(scores, deltas, image_sizes=None)`.

    For a pyramid, `scores` and `deltas` are lists. Without `image_sizes`, boxes are clipped to the first level's
    map times its stride. The result is the named tuple `(boxes, scores, counts)`, whose boxes and counts the pooling
    layers take as they are. Nothing is cast to the compute type, and nothing gets a gradient.

    Args:
        strides: The map's stride in image pixels: a number, or for a pyramid a list with one for each level.
        sizes: The square roots of the anchors' areas, in image pixels. For a pyramid, a list with one size or one
            list of sizes for each level.
        aspect_ratios: Heights over widths, for all levels. A pixel has an anchor for each and, within that, for each
            size. The other arguments are those of `regionops.proposal`.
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
