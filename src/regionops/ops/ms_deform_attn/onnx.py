"""Deformable attention in ONNX's standard operators."""

from regionops.core.namespace import Array, Graph
from regionops.ops.ms_deform_attn import portable
from regionops.ops.ms_deform_attn.shapes import Inputs, Options, Outputs


def forward(options: Options, graph: Graph, x: Inputs[Array]) -> Outputs[Array]:
    return portable.forward(options, graph, x)
