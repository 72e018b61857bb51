"""Proposals as stock operations around ONNX's `NonMaxSuppression`."""

from regionops.core.namespace import Array, Graph
from regionops.ops.nms.onnx import suppress
from regionops.ops.proposal.portable import candidates, picked
from regionops.ops.proposal.shapes import ProposalOptions, nms_options


def propose(options: ProposalOptions, graph: Graph, *arrays: Array) -> tuple[Array, Array, Array]:
    boxes, scores, levels, order = candidates(options, graph, *arrays)
    indices, counts = suppress(nms_options(options), graph, boxes, levels, order, options.post_nms_top_n)
    return *picked(graph, boxes, scores, indices), counts
