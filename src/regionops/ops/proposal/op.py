"""The primitives of proposals, which have no gradients."""

from typing import TYPE_CHECKING, Any

from regionops.core.primitive import Primitive, lazy_backends
from regionops.ops.proposal import shapes
from regionops.ops.proposal.shapes import Inputs, MXNetInputs, MXNetOptions, MXNetOutputs, Outputs, ProposalOptions

if TYPE_CHECKING:
    from regionops.ops.proposal import cpu, cuda, onnx, portable
else:
    cpu, cuda, onnx, portable = lazy_backends(__package__)

_OPTIONS = "int? pre_nms_top_n, int post_nms_top_n, float iou_threshold, float min_size"

PROPOSAL = Primitive(
    schema=f"proposal(Tensor[] scores, Tensor[] deltas, Tensor[] anchors, Tensor image_sizes, {_OPTIONS}, float? "
    "score_threshold, float max_log_scale, int pixel_offset, str layout, str backend) -> (Tensor, Tensor, "
    "Tensor)",
    operator="proposal",
    types=(ProposalOptions, Inputs[Any], Outputs[Any]),
    infer=shapes.forward,
    cpu=lambda: cpu.forward.forward,
    cuda=lambda: cuda.forward.forward,
    portable=lambda: portable.forward,
    onnx=lambda: onnx.forward,
)
MXNET_PROPOSAL = Primitive(
    schema=f"mxnet_proposal(Tensor cls_prob, Tensor bbox_pred, Tensor im_info, {_OPTIONS}, float[] scales, float[] "
    "ratios, int stride, bool iou_loss, str backend) -> (Tensor, Tensor)",
    operator="MultiProposal",
    types=(MXNetOptions, MXNetInputs[Any], MXNetOutputs[Any]),
    infer=shapes.mxnet_forward,
    cpu=lambda: cpu.mxnet.mxnet_forward,
    cuda=lambda: cuda.mxnet.mxnet_forward,
    portable=lambda: portable.mxnet_forward,
)
