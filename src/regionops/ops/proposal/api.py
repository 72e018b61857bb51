"""`proposal`, and `anchor_grid` and `to_rois` for the boxes that go in and come out, which are stock operations."""

import math
from collections.abc import Sequence
from typing import Any, Generic, TypeVar, cast

import numpy as np
from typing_extensions import NamedTuple

from regionops.core.check import Check
from regionops.core.fields import level_names
from regionops.core.namespace import Array
from regionops.core.sizes import differs, known
from regionops.frameworks import framework_of
from regionops.frameworks.base import Framework
from regionops.frameworks.settings import resolve_backend
from regionops.ops.common import arguments, pooling
from regionops.ops.common.maps import MAX_MAP_SIDE
from regionops.ops.common.pooling import PADDING
from regionops.ops.nms.shapes import MAX_BOXES, check_box_count
from regionops.ops.proposal.op import PROPOSAL
from regionops.ops.proposal.shapes import NAME, Inputs, ProposalOptions
from regionops.runtime.spec import arithmetic_type

Values = TypeVar("Values")

_MAX_PIXEL_ANCHORS = 2**16  # each is worked out in Python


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
    layout = arguments.layout_name(NAME, layout)
    options = ProposalOptions(
        None if pre_nms_top_n is None else min(arguments.integer(NAME, "pre_nms_top_n", pre_nms_top_n), MAX_BOXES),
        arguments.integer(NAME, "post_nms_top_n", post_nms_top_n),
        arguments.number(NAME, "iou_threshold", iou_threshold),
        arguments.number(NAME, "min_size", min_size),
        None if score_threshold is None else arguments.number(NAME, "score_threshold", score_threshold),
        arguments.number(NAME, "max_log_scale", max_log_scale),
        arguments.integer(NAME, "pixel_offset", pixel_offset),
        layout,
    )
    lists = [list(given) if isinstance(given, (list, tuple)) else [given] for given in (scores, deltas, anchors)]
    lengths = [len(each) for each in lists]
    if min(lengths) != max(lengths) or not lengths[0]:
        raise ValueError(f"{NAME}: scores, deltas and anchors must have an array for each level, got {lengths} arrays")

    framework = framework_of(NAME, "scores", lists[0][0])
    xp = framework.namespace

    # The quotes are for older releases of `torch.compile`, which cannot trace a union.
    def adopt(argument: str, levels: list[Array], dtype: "str | None" = None) -> tuple[Array, ...]:
        arrays = []
        for name, level in zip(level_names(argument, len(levels)), levels, strict=True):
            array = arguments.array(NAME, name, level, framework, "scores")
            arrays.append(array if dtype is None else arguments.real(NAME, name, array, framework, dtype))
        return tuple(arrays)

    scores, deltas = adopt("scores", lists[0]), adopt("deltas", lists[1])
    box_type = arithmetic_type(xp.dtype(deltas[0]))
    anchors, sizes = adopt("anchors", lists[2], box_type), _image_sizes(framework, image_sizes, box_type, scores[0])
    y = framework.call(PROPOSAL, options, resolve_backend(NAME, backend), Inputs(scores, deltas, anchors, sizes))
    return Proposals(y.boxes, arguments.real(NAME, "scores", y.scores, framework, xp.dtype(scores[0])), y.counts)


def _image_sizes(framework: Framework, given: Any, dtype: str, scores: Array) -> Array:
    xp = framework.namespace
    sizes = arguments.adopt(NAME, "image_sizes", given, framework)
    sizes = _from_numbers(framework, given, dtype, scores) if sizes is None else sizes
    sizes = arguments.real(NAME, "image_sizes", sizes, framework, dtype)
    if len(sizes.shape) == 1 and not differs(sizes.shape[0], 2) and len(scores.shape):
        arguments.check_device(NAME, "image_sizes", sizes, framework, "scores", scores)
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


def anchor_grid(
    map_size: int | Sequence[int] | Array,
    stride: float | Sequence[float],
    sizes: float | Sequence[float],
    aspect_ratios: float | Sequence[float] = (0.5, 1, 2),
    *,
    like: Array | None = None,
) -> Array:
    """The anchors of one feature map, as torchvision's `AnchorGenerator` makes them.

    Each pixel of the map has an anchor for each aspect ratio and, within that, for each size. They are centred on its
    top left corner, and their half widths and half heights are rounded to whole image pixels.

    Args:
        map_size: The map's `(height, width)`, or one int for both.
        stride: The map's stride in image pixels, as one number or as `(down, across)`.
        sizes: The square roots of the anchors' areas, in image pixels.
        aspect_ratios: Heights over widths.
        like: An array whose framework and device the result gets. Without it the result is NumPy's.

    Returns:
        `(H, W, A, 4)` boxes `(x1, y1, x2, y2)`: float64 if `like` is, and otherwise float32.

    Example:
        >>> anchor_grid((2, 3), 16, [32], [0.5, 1])[1, 2]
        array([[ 9.,  5., 55., 27.],
               [16.,  0., 48., 32.]], dtype=float32)
    """
    name = "anchor_grid"
    like = np.empty(0, np.float32) if like is None else like
    framework = framework_of(name, "like", like)
    xp = framework.namespace
    given: Any = map_size
    if ((len(given),) if isinstance(given, (list, tuple)) else getattr(given, "shape", ())) == (2,):
        # In a TensorFlow graph a side may be a tensor with no value yet.
        sides = given[0], given[1]
        height, width = (side if xp.is_size(side) else arguments.integer(name, "map_size", side) for side in sides)
    else:
        height, width = arguments.height_and_width(name, "map_size", map_size)
    strides = arguments.positive_numbers(name, "stride", stride)
    if len(strides) > 2:
        raise ValueError(f"{name}: stride must be a number or (down, across), got {stride!r}")
    ratios = arguments.positive_numbers(name, "aspect_ratios", aspect_ratios)
    sizes = arguments.positive_numbers(name, "sizes", sizes)
    check = Check(name)
    check.at_most(_MAX_PIXEL_ANCHORS, "anchors at a pixel", len(ratios), len(sizes))
    reaches = [
        (round(size / math.sqrt(ratio) / 2), round(size * math.sqrt(ratio) / 2)) for ratio in ratios for size in sizes
    ]
    if known(height, width):
        if min(height, width) < 0 or max(height, width) > MAX_MAP_SIDE:
            raise ValueError(f"{name}: map_size must be between 0 and {MAX_MAP_SIDE}, got {(height, width)}")
        check_box_count(check, height * width * len(reaches))

    rows: list[Sequence[Any]] = [(strides[-1], 0, strides[-1], 0), (0, strides[0], 0, strides[0])]
    rows += [(-across, -down, across, down) for across, down in reaches]
    table = xp.constant(rows, arithmetic_type(xp.dtype(like)), like)
    shifts = xp.arange(height, table)[:, None, None] * table[1] + xp.arange(width, table)[:, None] * table[0]
    return xp.expand_dims(shifts, 2) + table[2:]


def to_rois(boxes: Values, counts: Array | None = None, *, rotated: bool = False) -> Values:
    """A padded batch of boxes in the form that the pooling operators take.

    Args:
        boxes: `(N, n, 4)`, as from `proposal`.
        counts: `(N,)` integers: how many of each image's boxes are real. The others get the image index -1, for
            which pooling gives zeros and no gradient.
        rotated: Whether the boxes are `(N, n, 5)` rotated ones, for `roi_align_rotated`. The result then has 6 columns.

    Returns:
        `(N * n, 5)` rows of `(image index, x1, y1, x2, y2)`: float64 if `boxes` is, and otherwise float32.

    Example:
        >>> import numpy as np
        >>> to_rois(np.ones((2, 2, 4), np.float32), np.array([2, 1]))[:, 0]
        array([ 0.,  0.,  1., -1.], dtype=float32)
    """
    name = "to_rois"
    framework = framework_of(name, "boxes", boxes)
    xp = framework.namespace
    arguments.check_rank_is_known(name, "boxes", boxes)
    check = framework.check(name)
    form = pooling.ROTATED if arguments.flag(name, "rotated", rotated) else pooling.UPRIGHT
    check.shape("boxes", boxes, "N", "n", form.columns, hint=form.hint or ", or (N, n, 5) with rotated=True")
    dtype = arithmetic_type(xp.dtype(boxes))
    corners = check.guard(arguments.real(name, "boxes", framework.adopt(boxes), framework, dtype))
    images, count, _ = xp.shape(corners)
    index = xp.arange(images, corners)[:, None]
    if counts is None:
        index = index + xp.full((1, count), 0, dtype, corners)
    else:
        counts = arguments.whole(name, "counts", arguments.array(name, "counts", counts, framework, "boxes"), framework)
        check.shape("counts", counts, images)
        arguments.check_device(name, "counts", counts, framework, "boxes", corners)
        counts = check.guard(counts)
        index = xp.where(xp.arange(count, counts) < counts[:, None], index, PADDING)
    rows = xp.concatenate([xp.expand_dims(index, 2), corners], 2)
    return cast(Values, xp.reshape(rows, (images * count, 1 + form.columns)))
