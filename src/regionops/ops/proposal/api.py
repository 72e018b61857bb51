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
    """What `proposal` and the Keras layer `Proposal` return.

    Attributes:
        boxes: `(N, post_nms_top_n, 4)` rows of `(x1, y1, x2, y2)`, by descending score and padded with zeros.
        scores: The boxes' scores, `(N, post_nms_top_n)`, padded with zeros.
        counts: The number of real boxes in each image, `(N,)`.
    """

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
    """Turn the outputs of a region proposal network into each image's best boxes.

    From "Faster R-CNN" (Ren et al., 2015). The steps are those of torchvision's `RegionProposalNetwork`:

    - On each level, decode the best-scoring anchors, and clip the boxes to the image.
    - Drop the boxes that are too small, score too low or decode to NaN.
    - Run NMS within each level, and return the best boxes of all levels.

    Equal scores are ordered by level, row, column and anchor. NaN scores come last. The result is the same on every
    device, and no step waits for the GPU.

    For a feature pyramid, `scores`, `deltas` and `anchors` are lists with one array for each level.

    Args:
        scores: The objectness of the `A` anchors at each pixel, `(N, A, H, W)`, as logits or as probabilities.
        deltas: `(N, 4 * A, H, W)`, with `(dx, dy, dw, dh)` for one anchor after the other. `dx` and `dy` shift the
            anchor by fractions of its size. `dw` and `dh` are the logarithms of the factors for its width and height.
        anchors: `(H, W, A, 4)` boxes, such as `anchor_grid` returns.
        image_sizes: Each image's `(height, width)`, as an `(N, 2)` array or a list of pairs, or one pair for all.
        pre_nms_top_n: How many of each level's best anchors are decoded, or `None` for all.
        post_nms_top_n: The most proposals for one image. The output is padded to this length.
        iou_threshold: The threshold of NMS. Only boxes of the same level suppress each other.
        min_size: A box is dropped if its width or height after clipping is below this size.
        score_threshold: If given, a box that scores below this threshold is dropped.
        max_log_scale: The upper limit to which `dw` and `dh` are clamped before decoding.
        pixel_offset: 0, or 1 to add a pixel to every width and height, as the original Faster R-CNN does.
        layout: The axis order of `scores` and `deltas`, `"NCHW"` or `"NHWC"`.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest backend that can run.

    Returns:
        The named tuple `Proposals(boxes, scores, counts)`, with the shapes `(N, post_nms_top_n, 4)`,
        `(N, post_nms_top_n)` and `(N,)`. Boxes and scores are sorted by descending score, and padded with zeros. The
        boxes are float64 if `deltas` is float64, and otherwise float32.

    Examples:
        >>> import numpy as np
        >>> from regionops import anchor_grid, proposal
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
    """Make the anchors of one feature map, as torchvision's `AnchorGenerator` does.

    Each pixel has one anchor for each combination of aspect ratio and size, and the size varies fastest. The anchors
    are centred on the pixel's top left corner. Their half widths and half heights are rounded to whole image pixels.

    Args:
        map_size: The feature map's `(height, width)`, or one int for both.
        stride: The feature map's stride in image pixels, as one number or as `(vertical, horizontal)`.
        sizes: The square roots of the anchors' areas, in image pixels.
        aspect_ratios: The anchors' ratios of height to width.
        like: An array whose framework and device the anchors get. With `None`, they are a NumPy array.

    Returns:
        `(H, W, A, 4)` boxes `(x1, y1, x2, y2)`. They are float64 if `like` is float64, and otherwise float32.

    Examples:
        >>> from regionops import anchor_grid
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
    """Convert a padded batch of boxes to the rows that the pooling operators take.

    Args:
        boxes: `(N, n, 4)` boxes, such as `proposal` returns.
        counts: The number of real boxes in each image, as `(N,)` integers, or `None` if all are real. The other boxes
            get the image index -1, for which pooling gives zeros and no gradient.
        rotated: Whether `boxes` holds `(N, n, 5)` rotated boxes, for `roi_align_rotated`. The output then has 6
            columns.

    Returns:
        `(N * n, 5)` rows of `(image index, x1, y1, x2, y2)`. They are float64 if `boxes` is float64, and otherwise
        float32.

    Examples:
        >>> import numpy as np
        >>> from regionops import to_rois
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
