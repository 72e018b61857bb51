"""The boxes in the order of their visit, laid out for greedy NMS.

Thirty-two neighbours form a *word*, with a bit for each. A word's *state* is one int64, so that a single load sees a
consistent pair of halves: which boxes are settled, and which of those are kept.
"""

import math
from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.common.cuda.iou import area_of, load_box
from regionops.ops.nms.cuda.arrays import Rows, as_rows, entries
from regionops.ops.nms.shapes import NmsOptions
from regionops.runtime.cuda.language import jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Constant, Recipe, Scalar
from regionops.runtime.spec import ceil_divide

WORD = tl.constexpr(32)
FIELDS = tl.constexpr(5)

_WORDS_PER_PROGRAM = 4
_MARGIN = 2.0**-10
_TINY = tl.constexpr(2.0**-100)
_NAN_BITS = tl.constexpr(0x7FF8 << 48)  # of a float64


class Queue(NamedTuple):
    table: Any
    """`(B, FIELDS, words * WORD)`: the four coordinates, then each box's *share*. An IoU can be above the threshold
    only if the area that two boxes have in common is above the sum of their shares."""
    labels: Any
    """`(B, words * WORD)` int64 labels that are equal where the classes are, if there are any."""
    states: Any
    """`(B, words)`."""
    words: Any
    has_labels: Any


class Admission(NamedTuple):
    """A box takes part if its index is below its image's count, and its mark above the bar. Both are optional."""

    counts: Buffer | None = None
    marks: Buffer | None = None
    bar: float = 0


def line_up(
    recipe: Recipe,
    options: NmsOptions,
    boxes: Buffer,
    classes: Buffer | None,
    order: Buffer,
    admission: Admission,
    indices: Buffer,
    counts: Buffer,
) -> Queue:
    """Make the queue, and set the results to "nothing kept"."""
    (images, length), width = order.shape, indices.shape[1]
    words = ceil_divide(length, WORD.value)
    table = recipe.allocate((images, FIELDS.value, words * WORD.value), boxes.dtype)
    states = recipe.allocate((images, words), "int64")
    labels = states if classes is None else recipe.allocate((images, words * WORD.value), "int64")
    queue = Queue(table, labels, states, words, Constant(classes is not None))

    # IoU > t is the same as shared > t / (1 + t) * (area_a + area_b). The margin is far above all rounding.
    threshold = min(max(options.iou_threshold, 0.0), 1.0)
    fraction = Scalar(threshold / (1 + threshold) * (1 - _MARGIN), boxes.dtype)
    least_share = Scalar(-math.inf if options.iou_threshold < 0 else 0.0, boxes.dtype)

    optional = [as_rows(order if array is None else array) for array in (classes, admission.counts, admission.marks)]
    bar = Scalar(admission.bar, (admission.marks or order).dtype)
    blocks = ceil_divide(max(length, width, 1), _WORDS_PER_PROGRAM * WORD.value)
    recipe.launch(fill_queue, images * blocks)(
        *(as_rows(boxes), *optional, bar, order, recipe.actual(length), fraction, least_share, queue),
        *(indices, recipe.actual(width), counts, blocks),
        OFFSET=options.pixel_offset,
        WITH_COUNTS=admission.counts is not None,
        WITH_MARKS=admission.marks is not None,
        WORDS=_WORDS_PER_PROGRAM,
    )
    return queue


@jit
def fill_queue(
    boxes: Rows,
    classes: Rows,
    given: Rows,
    marks: Rows,
    bar: tl.tensor,
    order: tl.tensor,
    length: tl.tensor,
    fraction: tl.tensor,
    least_share: tl.tensor,
    queue: Queue,
    indices: tl.tensor,
    width: tl.tensor,
    counts: tl.tensor,
    blocks: tl.tensor,
    OFFSET: tl.constexpr,
    WITH_COUNTS: tl.constexpr,
    WITH_MARKS: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    """A box that takes no part starts as settled and not kept."""
    pdl_wait()
    image, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    words, bits = block * WORDS + tl.arange(0, WORDS), tl.arange(0, WORD)[None, :]
    places = words[:, None] * WORD + bits
    takes_part = places < length
    sources = tl.load(order + image * length + places, takes_part, 0)
    if WITH_COUNTS:
        takes_part &= sources < tl.load(given.data + image * given.image_stride)
    if WITH_MARKS:
        takes_part &= tl.load(entries(marks, image, sources), takes_part, 0) > bar

    box = load_box(entries(boxes, image, sources), boxes.column_stride, takes_part)
    share = fraction * area_of(box, OFFSET)
    pitch = queue.words * WORD
    row, exists = queue.table + image * FIELDS * pitch + places, places < pitch
    tl.store(row, box.x1, exists)
    tl.store(row + pitch, box.y1, exists)
    tl.store(row + 2 * pitch, box.x2, exists)
    tl.store(row + 3 * pitch, box.y2, exists)
    # Near underflow, rounding could raise a share by more than the margin.
    tl.store(row + 4 * pitch, tl.where(share < _TINY, least_share, share), exists)
    if queue.has_labels:
        labels = _as_labels(tl.load(entries(classes, image, sources), takes_part, 0), places)
        tl.store(queue.labels + image * pitch + places, labels, exists)

    absent = tl.sum((~takes_part).to(tl.int32) << bits, 1)
    tl.store(queue.states + image * queue.words + words, state_of(absent, tl.zeros_like(absent)), words < queue.words)
    tl.store(indices + image * width + places, -1, places < width)
    tl.store(counts + image, 0, block == 0)


@jit
def _as_labels(classes: tl.tensor, places: tl.tensor) -> tl.tensor:
    """A float's label is its bits. -0 gets those of 0, and each NaN those of a NaN of its own."""
    if classes.dtype.is_floating():
        bits = classes.to(tl.float64).to(tl.int64, bitcast=True)
        labels = tl.where(classes == 0, 0, tl.where(classes == classes, bits, places.to(tl.int64) + _NAN_BITS))
    else:
        labels = classes.to(tl.int64)
    return labels


@jit
def state_of(settled: tl.tensor, kept: tl.tensor) -> tl.tensor:
    return settled.to(tl.int64) << 32 | kept.to(tl.uint32, bitcast=True).to(tl.int64)


@jit
def settled_in(state: tl.tensor) -> tl.tensor:
    return (state >> 32).to(tl.int32)


@jit
def kept_in(state: tl.tensor) -> tl.tensor:
    return state.to(tl.int32)


@jit
def pack(flags: tl.tensor) -> tl.tensor:
    """A word with these 32 flags for its bits."""
    return tl.sum(flags.to(tl.int32) << tl.arange(0, WORD), 0)


@jit
def unpack(word: tl.tensor) -> tl.tensor:
    return (word >> tl.arange(0, WORD) & 1) != 0
