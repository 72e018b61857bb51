"""What both kinds of proposal do with their boxes: decode, clip, and write out those that NMS keeps."""

from typing import Any

import numpy as np

from regionops.runtime.cpu.arithmetic import at_least, at_most, exp
from regionops.runtime.cpu.jit import inlined, kernel
from regionops.runtime.cpu.memory import HostArray


@inlined
def decode_axis(start: Any, end: Any, shift: Any, log_scale: Any, offset: Any) -> tuple[Any, Any]:
    one_half = np.float32(0.5)
    extent = end - start + offset
    centre = shift * extent + (start + one_half * (extent - offset))
    half = one_half * (exp(log_scale) * extent - offset)
    return centre - half, centre + half


@inlined
def clip_axis(ends: tuple[Any, Any], last: Any) -> tuple[Any, Any]:
    return at_least(at_most(ends[0], last), 0), at_least(at_most(ends[1], last), 0)


@kernel
def write_proposals(
    boxes: HostArray,  # (N, candidates, 4)
    scores: HostArray,  # (N, candidates)
    indices: HostArray,  # (N, post_nms_top_n): the kept candidates, padded with -1
    counts: HostArray,  # (N,)
    repeats: bool,
    output_boxes: HostArray,  # (N, post_nms_top_n, 4)
    output_scores: HostArray,  # (N, post_nms_top_n)
) -> None:
    """One job takes whole images. A short list is padded with zeros, or `repeats` itself as in MXNet."""
    for image in range(len(indices)):
        for row in range(indices.shape[1]):
            index = indices[image, row % counts[image] if repeats and row >= counts[image] else row]
            output_scores[image, row] = scores[image, index] if index >= 0 else 0
            for column in range(4):
                output_boxes[image, row, column] = boxes[image, index, column] if index >= 0 else 0
