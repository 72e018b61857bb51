"""What NMS demands of sizes that are unknown while tracing."""

from collections.abc import Iterator

from regionops.frameworks.demands import Demand, Shape, shaped
from regionops.ops.checks import is_absent
from regionops.ops.nms.kernels import NmsOptions, SoftOptions


def nms(options: NmsOptions | SoftOptions, boxes: Shape, scores: Shape) -> Iterator[Demand]:
    yield shaped("boxes must have 4 columns", boxes, *["any"] * len(scores), 4)
    yield shaped("scores must have an entry for each box", scores, *boxes[:-1])


soft_nms = nms


def batched_nms(options: NmsOptions, boxes: Shape, scores: Shape, idxs: Shape) -> Iterator[Demand]:
    yield from nms(options, boxes, scores)
    yield shaped("idxs must have an entry for each box", idxs, *boxes[:-1])


def padded_nms(options: NmsOptions, boxes: Shape, scores: Shape, idxs: Shape, counts: Shape) -> Iterator[Demand]:
    yield from nms(options, boxes, scores) if is_absent(idxs) else batched_nms(options, boxes, scores, idxs)
    if not is_absent(counts):
        yield shaped("counts must have an entry for each image", counts, boxes[0])
