"""What both kinds of proposal do with their boxes: decode, clip, and write out those that NMS keeps."""

from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.common.cuda.iou import Box, load_box
from regionops.ops.common.cuda.rows import StridedRows
from regionops.ops.nms.cuda.arrays import AnchorMap, load_values
from regionops.runtime.cuda.exponential import exp
from regionops.runtime.cuda.language import jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Recipe
from regionops.runtime.spec import ceil_divide

BLOCK_BOXES = 128


class Candidates(NamedTuple):
    boxes_ptr: Any  # (N, length, 4)
    scores_ptr: Any  # (N, length)
    length: Any


def allocate_candidates(recipe: Recipe, images: int, length: int, box_type: str, score_type: str) -> Candidates:
    boxes, scores = recipe.allocate((images, length, 4), box_type), recipe.allocate((images, length), score_type)
    return Candidates(boxes, scores, length)


def write_proposals(
    recipe: Recipe, candidates: Candidates, indices: Buffer, counts: Buffer, boxes: Buffer, scores: Buffer, mxnet: bool
) -> None:
    images, width = scores.shape
    blocks = ceil_divide(width, BLOCK_BOXES)
    recipe.launch(proposal_write_kernel, images * blocks)(
        candidates, indices, counts, boxes, scores, width, blocks, IS_MXNET=mxnet, BLOCK=BLOCK_BOXES
    )


@jit
def proposal_write_kernel(
    candidates: Candidates,
    indices_ptr: tl.tensor,  # (N, width): the kept candidates, padded with -1
    counts_ptr: tl.tensor,  # (N,)
    boxes_ptr: tl.tensor,  # (N, width, 4), or for MXNet (N, width, 5) with the image's index first
    scores_ptr: tl.tensor,  # (N, width)
    width: tl.tensor,
    blocks: tl.tensor,
    IS_MXNET: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program writes `BLOCK` proposals of one image. A short list is padded with zeros, or for MXNet repeated."""
    pdl_wait()
    image = (tl.program_id(0) // blocks).to(tl.int64)
    slots = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    mask, rows = slots < width, image * width + slots
    if IS_MXNET:
        slots %= tl.load(counts_ptr + image)
        tl.store(boxes_ptr + 5 * rows, image.to(tl.float32), mask)
    index = tl.load(indices_ptr + image * width + slots, mask, -1)
    sources = image * candidates.length + index
    box = load_box(candidates.boxes_ptr + 4 * sources, 1, index >= 0)
    store_box(boxes_ptr + (5 * rows + 1 if IS_MXNET else 4 * rows), box, mask)
    tl.store(scores_ptr + rows, tl.load(candidates.scores_ptr + sources, index >= 0, 0.0), mask)


@jit
def load_deltas(
    deltas: AnchorMap, image: tl.tensor, y: tl.tensor, x: tl.tensor, anchor: tl.tensor, mask: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    dx = load_values(deltas, image, y, x, 4 * anchor, mask)
    dy = load_values(deltas, image, y, x, 4 * anchor + 1, mask)
    dw = load_values(deltas, image, y, x, 4 * anchor + 2, mask)
    dh = load_values(deltas, image, y, x, 4 * anchor + 3, mask)
    return dx, dy, dw, dh


@jit
def load_image_info(info: StridedRows, image: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    return tl.load(info.ptr + image * info.image_stride + info.row_stride * COLUMN)


@jit
def decode_axis(
    start: tl.tensor, end: tl.tensor, shift: tl.tensor, log_scale: tl.tensor, OFFSET: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    extent = end - start + OFFSET
    centre = shift * extent + (start + 0.5 * (extent - OFFSET))
    half = 0.5 * (exp(log_scale) * extent - OFFSET)
    return centre - half, centre + half


@jit
def clip_box(box: Box, sizes: StridedRows, image: tl.tensor, OFFSET: tl.constexpr) -> Box:
    bottom, right = load_image_info(sizes, image, 0) - OFFSET, load_image_info(sizes, image, 1) - OFFSET
    return Box(_clip(box.x1, right), _clip(box.y1, bottom), _clip(box.x2, right), _clip(box.y2, bottom))


@jit
def at_most(value: tl.tensor, highest: tl.tensor) -> tl.tensor:
    """As on the CPU, NaN stays NaN. `tl.minimum` would return the other side."""
    return tl.where(value > highest, highest, value)


@jit
def _clip(value: tl.tensor, last: tl.tensor) -> tl.tensor:
    value = at_most(value, last)
    return tl.where(value < 0, 0.0, value)


@jit
def store_box(x1_ptr: tl.tensor, box: Box, mask: tl.tensor) -> None:
    tl.store(x1_ptr, box.x1, mask)
    tl.store(x1_ptr + 1, box.y1, mask)
    tl.store(x1_ptr + 2, box.x2, mask)
    tl.store(x1_ptr + 3, box.y2, mask)
