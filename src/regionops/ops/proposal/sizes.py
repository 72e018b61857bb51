"""What proposals demand of sizes that are unknown while tracing."""

from collections.abc import Iterator

from regionops.frameworks.demands import Demand, Shape, shaped
from regionops.ops.checks import in_layout, map_sizes
from regionops.ops.proposal.kernels import PROPOSAL, MXNetOptions, ProposalOptions, levels_of


def propose(options: ProposalOptions, *shapes: Shape) -> Iterator[Demand]:
    images = shapes[0][0]
    for level, names in zip(levels_of(shapes[:-1]), levels_of(PROPOSAL.names(len(shapes))[:-1]), strict=True):
        _, anchors, height, width = map_sizes(level.scores, options.layout)
        deltas = in_layout(options.layout, images, 4 * anchors, height, width)
        yield shaped(f"{names.scores} must have the first level's images", level.scores, images, "any", "any", "any")
        yield shaped(f"{names.deltas} must have four channels for each of {names.scores}", level.deltas, *deltas)
        yield shaped(f"{names.anchors} must have shape (H, W, A, 4)", level.anchors, height, width, anchors, 4)
    yield shaped("image_sizes must have shape (N, 2)", shapes[-1], images, 2)


def propose_as_mxnet(options: MXNetOptions, cls_prob: Shape, bbox_pred: Shape, im_info: Shape) -> Iterator[Demand]:
    anchors = len(options.scales) * len(options.ratios)
    images, _, height, width = cls_prob
    yield shaped(f"cls_prob must have shape (N, {2 * anchors}, H, W)", cls_prob, "N", 2 * anchors, "H", "W")
    yield Demand("cls_prob must have at least one cell", cls_prob, [height * width > 0])
    yield shaped(f"bbox_pred must have shape (N, {4 * anchors}, H, W)", bbox_pred, images, 4 * anchors, height, width)
    yield shaped("im_info must have shape (N, 3)", im_info, images, 3)
