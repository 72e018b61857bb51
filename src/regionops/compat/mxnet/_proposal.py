"""`mx.nd.contrib.Proposal` and `mx.nd.contrib.MultiProposal`."""

from collections.abc import Sequence
from typing import Any

from regionops.core.check import Check
from regionops.core.namespace import Array
from regionops.core.sizes import as_size, differs
from regionops.frameworks import framework_of
from regionops.frameworks.settings import resolve_backend
from regionops.ops.common import arguments
from regionops.ops.nms.shapes import MAX_BOXES
from regionops.ops.proposal.op import MXNET_PROPOSAL
from regionops.ops.proposal.shapes import MXNetInputs, MXNetOptions
from regionops.runtime.spec import Spec


def MultiProposal(
    cls_prob: Array | None = None,
    bbox_pred: Array | None = None,
    im_info: Array | None = None,
    rpn_pre_nms_top_n: int = 6000,
    rpn_post_nms_top_n: int = 300,
    threshold: float = 0.7,
    rpn_min_size: float = 16,
    scales: Sequence[float] = (4, 8, 16, 32),
    ratios: Sequence[float] = (0.5, 1, 2),
    feature_stride: int = 16,
    output_score: bool = False,
    iou_loss: bool = False,
    *,
    cls_score: Array | None = None,
) -> Any:
    """Region proposals for a batch, exactly as MXNet makes them. The three arrays are required.

    Unlike in `regionops.proposal`, both ends belong to a box. One that is too small is enlarged, and it and those of
    pixels outside the image stay in the running with the score -1. A short list of survivors repeats itself.

    Args:
        cls_prob: `(N, 2A, H, W)`, of which the second half of the channels are the scores.
        bbox_pred: `(N, 4A, H, W)` deltas.
        im_info: `(N, 3)` rows of the image's height, width and scale.
        rpn_pre_nms_top_n: How many candidates enter NMS; all, if it is not positive.
        rpn_post_nms_top_n: Rows for each image.
        threshold: NMS suppresses a box by an intersection over union above this.
        rpn_min_size: The least width and height, before multiplying by the image's scale.
        scales: The anchors' sizes, in strides.
        ratios: Their heights over their widths. `A` is the number of ratios times that of scales.
        feature_stride: The map's stride, in image pixels.
        output_score: Whether to return the scores too.
        iou_loss: Whether the deltas are image pixels to add to the anchor's four coordinates.
        cls_score: The name of `cls_prob` in old releases.

    Returns:
        `(N * rpn_post_nms_top_n, 5)` float32 rows of `(image index, x1, y1, x2, y2)`. With `output_score`, a list of
        those and their scores, `(N * rpn_post_nms_top_n, 1)`.
    """
    name = "MultiProposal"
    options = _options(
        name, rpn_pre_nms_top_n, rpn_post_nms_top_n, threshold, rpn_min_size, scales, ratios, feature_stride, iou_loss
    )
    return _propose(name, options, cls_prob, cls_score, bbox_pred, im_info, output_score)


def Proposal(
    cls_prob: Array | None = None,
    bbox_pred: Array | None = None,
    im_info: Array | None = None,
    rpn_pre_nms_top_n: int = 6000,
    rpn_post_nms_top_n: int = 300,
    threshold: float = 0.7,
    rpn_min_size: float = 16,
    scales: Sequence[float] = (4, 8, 16, 32),
    ratios: Sequence[float] = (0.5, 1, 2),
    feature_stride: int = 16,
    output_score: bool = False,
    iou_loss: bool = False,
    *,
    cls_score: Array | None = None,
) -> Any:
    """`MultiProposal` for exactly one image."""
    name = "Proposal"
    options = _options(
        name, rpn_pre_nms_top_n, rpn_post_nms_top_n, threshold, rpn_min_size, scales, ratios, feature_stride, iou_loss
    )
    return _propose(name, options, cls_prob, cls_score, bbox_pred, im_info, output_score)


def _propose(
    name: str,
    options: MXNetOptions,
    cls_prob: Array,
    cls_score: Array,
    bbox_pred: Array,
    im_info: Array,
    output_score: Any,
) -> Any:
    output_score = arguments.flag(name, "output_score", output_score)
    if cls_prob is not None and cls_score is not None:
        raise TypeError(f"{name}: cls_score is another name for cls_prob; give only one of them")
    given = {"cls_prob": cls_score if cls_prob is None else cls_prob, "bbox_pred": bbox_pred, "im_info": im_info}
    framework = framework_of(name, "cls_prob", given["cls_prob"])
    arrays = [
        arguments.real(
            name, argument, arguments.array(name, argument, value, framework, "cls_prob"), framework, "float32"
        )
        for argument, value in given.items()
    ]
    MXNET_PROPOSAL.output_specs(options, [Spec(tuple(array.shape), "float32") for array in arrays], Check(name))
    for argument, array in zip(given, arrays, strict=True):
        arguments.check_device(name, argument, array, framework, "cls_prob", arrays[0])
    xp = framework.namespace
    if name == "Proposal":
        check, images = framework.check(name), as_size(xp.shape(arrays[0])[0])
        if differs(images, 1):
            check.fail("cls_prob must hold one image", f"{images}; MultiProposal takes more")
        check.require(images == 1, "cls_prob must hold one image", images)
        arrays[0] = check.guard(arrays[0])

    rois, scores = framework.call(MXNET_PROPOSAL, options, resolve_backend(name, None), MXNetInputs(*arrays))
    rows = xp.shape(rois)[0] * options.post_nms_top_n
    rois = xp.reshape(rois, (rows, 5))
    return [rois, xp.reshape(scores, (rows, 1))] if output_score else rois


def _options(
    name: str, before: Any, after: Any, threshold: Any, size: Any, scales: Any, ratios: Any, stride: Any, iou_loss: Any
) -> MXNetOptions:
    before = arguments.integer(name, "rpn_pre_nms_top_n", before)
    return MXNetOptions(
        before if 0 < before <= MAX_BOXES else None,
        arguments.integer(name, "rpn_post_nms_top_n", after),
        arguments.number(name, "threshold", threshold),
        arguments.number(name, "rpn_min_size", size),
        arguments.positive_numbers(name, "scales", scales),
        arguments.positive_numbers(name, "ratios", ratios),
        arguments.integer(name, "feature_stride", stride),
        arguments.flag(name, "iou_loss", iou_loss),
    )
