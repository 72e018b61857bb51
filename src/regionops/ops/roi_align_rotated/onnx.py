"""ONNX has no rotated RoI align. With a fixed number of samples the portable path's loop is fixed too, and serves."""

from regionops.core.namespace import Array, Graph
from regionops.ops.roi_align_rotated import portable
from regionops.ops.roi_align_rotated.shapes import Inputs, Options, Outputs

_MAX_SAMPLES = 8  # the graph has about a hundred nodes for each of a bin's samples


def forward(options: Options, graph: Graph, x: Inputs[Array]) -> Outputs[Array]:
    if not 1 <= options.samples <= _MAX_SAMPLES:
        raise graph.refusal(f"sampling_ratio must be between 1 and {_MAX_SAMPLES}, got {options.sampling_ratio}")
    return portable.mean.forward(options, graph, x)
