"""MXNet's `MultiProposal`. It lowers the scores of small boxes before its top-k, so every anchor must be decoded."""

from typing import Any

import numpy as np

from regionops.ops.nms.cpu.greedy import suppress
from regionops.ops.nms.cpu.partitions import parallel_for_images
from regionops.ops.nms.cpu.sort import topk_indices
from regionops.ops.proposal import shapes
from regionops.ops.proposal.cpu.boxes import clip_axis, decode_axis, write_proposals
from regionops.ops.proposal.shapes import MXNET_FILTERED_SCORE, MXNetInputs, MXNetOptions, MXNetOutputs
from regionops.runtime.cpu.casts import rounded
from regionops.runtime.cpu.jit import Constant, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.simd import address


def mxnet_forward(options: MXNetOptions, threads: int, x: MXNetInputs[HostArray], out: MXNetOutputs[HostArray]) -> None:
    anchors = np.array(shapes.mxnet_anchors(options.stride, options.scales, options.ratios), np.float32)
    height, width = x.cls_prob.shape[2:]
    total = height * width * len(anchors)
    settings = np.float32(options.stride), rounded(options.min_size, out.rois.dtype), Constant(int(options.iou_loss))

    def run(images: slice) -> None:
        foreground = np.ascontiguousarray(x.cls_prob[images, len(anchors) :])
        deltas, im_info = np.ascontiguousarray(x.bbox_pred[images]), x.im_info[images]
        boxes, scores = np.empty((len(im_info), total, 4), np.float32), np.empty((len(im_info), total), np.float32)
        _decode_all(foreground, deltas, im_info, anchors, *settings, np.empty((4, width), np.float32), boxes, scores)
        order = topk_indices(scores, shapes.pre_nms_count(options, total))
        indices, counts = np.empty(out.scores[images].shape, np.int64), np.empty(len(im_info), np.int64)
        suppress(shapes.nms_options(options), boxes, None, order, indices, counts)
        write_proposals(boxes, scores, indices, counts, True, out.rois[images, :, 1:], out.scores[images])

    out.rois[..., 0] = np.arange(len(out.rois))[:, None]
    parallel_for_images(run, len(out.rois), total, threads)


@kernel
def _decode_all(
    foreground: HostArray,  # (N, A, H, W)
    deltas: HostArray,  # (N, 4 * A, H, W), contiguous
    im_info: HostArray,  # (N, 3): height, width and scale
    anchors: HostArray,  # (A, 4), at pixel (0, 0)
    stride: Any,
    min_size: Any,
    iou_loss: Constant,  # if set, the deltas are added to the corners
    row_boxes: HostArray,  # (4, W): scratch
    boxes: HostArray,  # (N, H * W * A, 4)
    scores: HostArray,  # (N, H * W * A)
) -> None:
    """One job takes whole images. It decodes one anchor along a row of the map at a time, in loops that vectorise."""
    _, anchors_per_pixel, height, width = foreground.shape
    one, filtered_score = np.float32(1), np.float32(MXNET_FILTERED_SCORE)
    for image in range(len(foreground)):
        min_side = min_size * im_info[image, 2]
        for anchor in range(anchors_per_pixel):
            for y in range(height):
                for axis in range(2):
                    shifts = address(deltas[image, 4 * anchor + axis, y])
                    log_scales = address(deltas[image, 4 * anchor + axis + 2, y])
                    starts, ends = address(row_boxes[axis]), address(row_boxes[axis + 2])
                    last = im_info[image, 1 - axis] - one
                    base_start, base_end = anchors[anchor, axis], anchors[anchor, axis + 2]
                    for x in range(width):
                        origin = np.float32(np.int32(y if axis else x)) * stride
                        start, end = base_start + origin, base_end + origin
                        if iou_loss.value:
                            decoded = start + shifts[x], end + log_scales[x]
                        else:
                            decoded = decode_axis(start, end, shifts[x], log_scales[x], one)
                        starts[x], ends[x] = clip_axis(decoded, last)

                # Pixels beyond these lie in the batch's padding.
                rows, columns = np.floor(im_info[image, 0] / stride), np.floor(im_info[image, 1] / stride)
                for x in range(width):
                    x1, y1, x2, y2 = row_boxes[0, x], row_boxes[1, x], row_boxes[2, x], row_boxes[3, x]
                    index = np.uint64((y * width + x) * anchors_per_pixel + anchor)
                    is_small = (x2 - x1 + one < min_side) | (y2 - y1 + one < min_side)
                    if is_small:
                        growth = np.float32(0.5) * min_side
                        x1, y1, x2, y2 = x1 - growth, y1 - growth, x2 + growth, y2 + growth
                    box = address(boxes[image, index])
                    box[0], box[1], box[2], box[3] = x1, y1, x2, y2
                    is_filtered = is_small | (y >= rows) | (x >= columns)
                    scores[image, index] = filtered_score if is_filtered else foreground[image, anchor, y, x]
