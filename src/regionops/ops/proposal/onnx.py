"""Proposals as stock operations around ONNX's `NonMaxSuppression`."""

from regionops.core.namespace import Array, Graph
from regionops.ops.nms.onnx import suppress
from regionops.ops.proposal.portable import decode_candidates, gather_kept
from regionops.ops.proposal.shapes import Inputs, Outputs, ProposalOptions, nms_options


def forward(options: ProposalOptions, graph: Graph, x: Inputs[Array]) -> Outputs[Array]:
    boxes, scores, levels, order = decode_candidates(options, graph, x)
    indices, counts = suppress(nms_options(options), graph, boxes, levels, order, options.post_nms_top_n)
    return Outputs(*gather_kept(graph, boxes, scores, indices), counts)
