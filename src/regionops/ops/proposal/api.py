"""`proposal`."""

import math
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from regionops.frameworks import framework_of
from regionops.frameworks.base import Framework
from regionops.frameworks.contract import Array
from regionops.frameworks.settings import resolve_backend
from regionops.ops import checks
from regionops.ops.nms.kernels import MAX_BOXES
from regionops.ops.proposal.kernels import NAME, PROPOSAL, ProposalOptions
from regionops.runtime.spec import arithmetic_type

Values = TypeVar("Values")


class Proposals(NamedTuple, Generic[Values]):
    boxes: Values
    scores: Values
    counts: Values


def proposal(
    scores: Array | Sequence[Array],
    deltas: Array | Sequence[Array],
    anchors: Array | Sequence[Array],
    image_sizes: Array | Sequence[Any],
    *,
    pre_nms_top_n: int | None = 6000,
    post_nms_top_n: int = 300,
    iou_threshold: float = 0.7,
    min_size: float = 0.0,
    score_threshold: float | None = None,
    max_log_scale: float = math.log(1000 / 16),
    pixel_offset: int = 0,
    layout: str = "NCHW",
    backend: str | None = None,
) -> Proposals[Array]:
    """Turn a region proposal network's outputs into each image's best boxes.

    From "Faster R-CNN" (Ren et al., 2015), with the steps of torchvision's `RegionProposalNetwork`. On each level
    the best candidates are decoded and clipped to the image, small and low-scoring ones are dropped, and NMS thins
    the rest. The best survivors of all levels are the result. Of equal scores the earlier level, row, column and
    anchor comes first, and NaN scores come last. A box that decodes to NaN is dropped. The result is the same on
    every device, and no step waits for the GPU.

    Args:
        scores: `(N, A, H, W)`, or a list with one for each level of a pyramid. Logits serve as well as probabilities.
        deltas: `(N, 4A, H, W)` or a list: each anchor's shifts in x and y, as fractions of its size, and then the
            logarithms of the factors for its width and height.
        anchors: `(H, W, A, 4)` boxes, as from `anchor_grid`, or a list.
        image_sizes: Each image's `(height, width)`, as an `(N, 2)` array or a list of pairs, or one pair for all.
        pre_nms_top_n: How many candidates of each level are decoded, or `None` for all.
        post_nms_top_n: The most boxes that an image gets, and the width of the result.
        iou_threshold: As in `nms`. Only boxes of one level suppress each other.
        min_size: A clipped box whose width or height is less is dropped.
        score_threshold: A box that scores less is dropped.
        max_log_scale: The cap on the logarithms in `deltas`.
        pixel_offset: 1 to count both ends of a box as inside it.
        layout: `"NCHW"` or `"NHWC"`, the axis order of `scores` and `deltas`.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest that can run.

    Returns:
        The named tuple `(boxes, scores, counts)`, of shapes `(N, post_nms_top_n, 4)`, `(N, post_nms_top_n)` and
        `(N,)`, by falling score and padded with zeros. Boxes are float64 if `deltas` is, and otherwise float32.

    Example:
        >>> import numpy as np
        >>> from regionops import anchor_grid
        >>> scores, deltas = np.array([[[[0.2, 0.9]]]], np.float32), np.zeros((1, 4, 1, 2), np.float32)
        >>> proposal(scores, deltas, anchor_grid((1, 2), 16, [16], [1]), (16, 32), post_nms_top_n=3).boxes[0]
        array([[ 8.,  0., 24.,  8.],
               [ 0.,  0.,  8.,  8.],
               [ 0.,  0.,  0.,  0.]], dtype=float32)
    """
    layout = checks.layout_name(NAME, layout)
    options = ProposalOptions(
        None if pre_nms_top_n is None else min(checks.integer(NAME, "pre_nms_top_n", pre_nms_top_n), MAX_BOXES),
        checks.integer(NAME, "post_nms_top_n", post_nms_top_n),
        checks.number(NAME, "iou_threshold", iou_threshold),
        checks.number(NAME, "min_size", min_size),
        None if score_threshold is None else checks.number(NAME, "score_threshold", score_threshold),
        checks.number(NAME, "max_log_scale", max_log_scale),
        checks.integer(NAME, "pixel_offset", pixel_offset),
        layout,
    )
    lists = [list(given) if isinstance(given, (list, tuple)) else [given] for given in (scores, deltas, anchors)]
    lengths = [len(each) for each in lists]
    if min(lengths) != max(lengths) or not lengths[0]:
        raise ValueError(f"{NAME}: scores, deltas and anchors must have an array for each level, got {lengths} arrays")

    framework = framework_of(NAME, "scores", lists[0][0])
    xp = framework.namespace
    names = PROPOSAL.names(3 * lengths[0] + 1)
    arrays = [array for level in zip(*lists, strict=True) for array in level]
    arrays = [checks.array(NAME, names[place], array, framework, "scores") for place, array in enumerate(arrays)]
    geometry = arithmetic_type(xp.dtype(arrays[1]))
    for place in range(2, len(arrays), 3):
        arrays[place] = checks.real(NAME, names[place], arrays[place], framework, geometry)
    sizes = _image_sizes(framework, image_sizes, geometry, arrays[0])

    boxes, best, counts = framework.evaluate(PROPOSAL, options, resolve_backend(NAME, backend), *arrays, sizes)
    return Proposals(boxes, checks.real(NAME, "scores", best, framework, xp.dtype(arrays[0])), counts)


def _image_sizes(framework: Framework, given: Any, dtype: str, scores: Array) -> Array:
    xp = framework.namespace
    sizes = checks.adopt(NAME, "image_sizes", given, framework)
    sizes = _from_numbers(framework, given, dtype, scores) if sizes is None else sizes
    sizes = checks.real(NAME, "image_sizes", sizes, framework, dtype)
    if len(sizes.shape) == 1 and not checks.differs(sizes.shape[0], 2) and len(scores.shape):
        checks.check_device(NAME, "image_sizes", sizes, framework, "scores", scores)
        return xp.full((xp.shape(scores)[0], 1), 0, dtype, scores) + sizes
    return sizes


def _from_numbers(framework: Framework, given: Any, dtype: str, scores: Array) -> Array:
    xp = framework.namespace

    def is_number(value: Any) -> bool:
        is_plain = xp.is_size(value) or isinstance(value, (int, float, np.integer, np.floating))
        return is_plain or (framework.adopt(value) is not None and len(value.shape) == 0)

    def is_pair(value: Any) -> bool:
        return isinstance(value, (list, tuple)) and len(value) == 2 and all(map(is_number, value))

    given = given.tolist() if isinstance(given, np.ndarray) else given
    if is_pair(given):
        return xp.constant([given], dtype, scores)[0]
    if not isinstance(given, (list, tuple)) or not all(map(is_pair, given)):
        raise TypeError(
            f"{NAME}: image_sizes must be one {framework.name} array like scores, a (height, width) tuple, "
            f"or a list of such tuples, got {given!r}"
        )
    return xp.constant(given, dtype, scores) if given else xp.full((0, 2), 0, dtype, scores)
