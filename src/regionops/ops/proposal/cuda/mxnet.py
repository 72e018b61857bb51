"""MXNet's `MultiProposal`. It lowers the scores of small boxes before its top-k, so every anchor must be decoded."""

import triton.language as tl

from regionops.ops.common.cuda.iou import Box
from regionops.ops.common.cuda.rows import StridedRows, as_rows
from regionops.ops.nms.cuda.arrays import AnchorMap, as_anchor_map, load_values, unravel
from regionops.ops.nms.cuda.greedy import suppress
from regionops.ops.nms.cuda.sort import topk_indices
from regionops.ops.nms.cuda.sorted_boxes import CandidateFilter
from regionops.ops.proposal import shapes
from regionops.ops.proposal.cuda import boxes
from regionops.ops.proposal.cuda.boxes import BLOCK_BOXES, Candidates, decode_axis, load_image_info
from regionops.ops.proposal.shapes import MXNetInputs, MXNetOptions, MXNetOutputs, nms_options
from regionops.runtime.cuda.language import divide, jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Recipe, Scalar
from regionops.runtime.spec import ceil_divide

_FILTERED_SCORE = tl.constexpr(shapes.MXNET_FILTERED_SCORE)


def mxnet_forward(options: MXNetOptions, recipe: Recipe, x: MXNetInputs[Buffer], out: MXNetOutputs[Buffer]) -> None:
    anchors = shapes.mxnet_anchors(options.stride, options.scales, options.ratios)
    images, _, height, width = x.cls_prob.shape
    total = height * width * len(anchors)
    candidates = boxes.allocate_candidates(recipe, images, total, "float32", "float32")
    foreground = x.cls_prob.permute(1, 0, 2, 3).part(len(anchors), len(anchors)).permute(1, 2, 3, 0)
    blocks = ceil_divide(total, BLOCK_BOXES)
    recipe.launch(mxnet_proposal_decode_kernel, images * blocks)(
        as_anchor_map(foreground),
        as_anchor_map(x.bbox_pred.permute(0, 2, 3, 1)),
        as_rows(x.im_info),
        tuple(Scalar(coordinate, "float32") for anchor in anchors for coordinate in anchor),
        Scalar(options.stride, "float32"),
        Scalar(options.min_size, "float32"),
        candidates,
        blocks,
        IOU_LOSS=options.iou_loss,
        BLOCK=BLOCK_BOXES,
    )
    order = topk_indices(recipe, candidates.scores_ptr, shapes.pre_nms_count(options, total))
    indices, counts = recipe.allocate(out.scores.shape, "int32"), recipe.allocate((images,), "int32")
    suppress(recipe, nms_options(options), candidates.boxes_ptr, None, order, CandidateFilter(), indices, counts)
    boxes.write_proposals(recipe, candidates, indices, counts, out.rois, out.scores, mxnet=True)


@jit
def mxnet_proposal_decode_kernel(
    foreground: AnchorMap,  # (N, H, W, A)
    deltas: AnchorMap,  # (N, H, W, 4 * A)
    im_info: StridedRows,  # (N, 3): height, width and scale
    anchors: tl.tuple,  # 4 * A scalars: the anchors at pixel (0, 0)
    stride: tl.tensor,
    min_size: tl.tensor,
    candidates: Candidates,
    blocks: tl.tensor,
    IOU_LOSS: tl.constexpr,  # if set, the deltas are added to the corners
    BLOCK: tl.constexpr,
) -> None:
    """One program turns `BLOCK` consecutive anchors of one image into candidates."""
    pdl_wait()
    image = (tl.program_id(0) // blocks).to(tl.int64)
    indices = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    mask = indices < candidates.length
    y, x, anchor = unravel(foreground, indices)
    left, top = x.to(tl.float32) * stride, y.to(tl.float32) * stride
    x1, y1 = _select(anchors, anchor, 0) + left, _select(anchors, anchor, 1) + top
    x2, y2 = _select(anchors, anchor, 2) + left, _select(anchors, anchor, 3) + top
    dx, dy, dw, dh = boxes.load_deltas(deltas, image, y, x, anchor, mask)
    if IOU_LOSS:
        x1, y1, x2, y2 = x1 + dx, y1 + dy, x2 + dw, y2 + dh
    else:
        x1, x2 = decode_axis(x1, x2, dx, dw, 1)
        y1, y2 = decode_axis(y1, y2, dy, dh, 1)
    box = boxes.clip_box(Box(x1, y1, x2, y2), im_info, image, 1)

    min_side = min_size * load_image_info(im_info, image, 2)
    is_small = (box.x2 - box.x1 + 1 < min_side) | (box.y2 - box.y1 + 1 < min_side)
    x1, y1 = tl.where(is_small, box.x1 - 0.5 * min_side, box.x1), tl.where(is_small, box.y1 - 0.5 * min_side, box.y1)
    x2, y2 = tl.where(is_small, box.x2 + 0.5 * min_side, box.x2), tl.where(is_small, box.y2 + 0.5 * min_side, box.y2)
    # Pixels beyond these lie in the batch's padding.
    valid_height = tl.floor(divide(load_image_info(im_info, image, 0), stride))
    valid_width = tl.floor(divide(load_image_info(im_info, image, 1), stride))
    is_filtered = is_small | (y >= valid_height) | (x >= valid_width)

    rows = image * candidates.length + indices
    boxes.store_box(candidates.boxes_ptr + 4 * rows, Box(x1, y1, x2, y2), mask)
    score = tl.where(is_filtered, _FILTERED_SCORE, load_values(foreground, image, y, x, anchor, mask))
    tl.store(candidates.scores_ptr + rows, score, mask)


@jit
def _select(anchors: tl.tuple, anchor: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    """`anchors[4 * anchor + COLUMN]`. A tuple cannot be indexed by a tensor."""
    chosen = tl.zeros(anchor.shape, tl.float32)
    for each in tl.static_range(len(anchors) // 4):
        chosen = tl.where(anchor == each, anchors[4 * each + COLUMN], chosen)
    return chosen
