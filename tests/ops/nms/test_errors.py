"""NMS refuses bad input, and says what was wrong."""

import math

import numpy as np
import pytest
import torch

import regionops


def zeros(*shape, dtype=np.float32):
    return np.broadcast_to(np.zeros((), dtype), shape)


BOXES = {"boxes": zeros(5, 4), "scores": zeros(5), "iou_threshold": 0.5}
GOOD = {
    "nms": BOXES,
    "batched_nms": BOXES | {"idxs": zeros(5, dtype=int)},
    "padded_nms": {"boxes": zeros(2, 5, 4), "scores": zeros(2, 5), "iou_threshold": 0.5, "max_output": 3},
    "soft_nms": BOXES,
}

BAD = [
    ("nms", {"boxes": zeros(5, 5)}, ValueError, r"boxes must have shape \(n, 4\), got \(5, 5\)"),
    ("nms", {"boxes": zeros()}, ValueError, r"boxes must have shape \(n, 4\), got \(\)"),
    ("nms", {"boxes": [[0, 0, 1, 1]]}, TypeError, "boxes must be a NumPy, PyTorch, JAX or TensorFlow array"),
    ("nms", {"boxes": zeros(5, 4, dtype=complex)}, TypeError, "boxes must hold floats or integers, got complex128"),
    ("nms", {"scores": zeros(5, 1)}, ValueError, r"scores must have shape \(5,\), got \(5, 1\)"),
    ("nms", {"scores": torch.zeros(5)}, TypeError, "scores must be a NumPy array like boxes, got torch.Tensor"),
    ("nms", {"iou_threshold": math.nan}, ValueError, "iou_threshold must not be NaN"),
    ("nms", {"iou_threshold": "0.5"}, TypeError, "iou_threshold must be a constant number"),
    ("nms", {"score_threshold": math.nan}, ValueError, "score_threshold must not be NaN"),
    ("nms", {"max_output": -1}, ValueError, "max_output must be between 0 and 67108864, got -1"),
    ("nms", {"max_output": 2.5}, TypeError, "max_output must be an integer, got 2.5"),
    ("nms", {"pixel_offset": 2}, ValueError, "pixel_offset must be 0 or 1, got 2"),
    ("nms", {"backend": "fast"}, ValueError, "backend must be 'kernel' or 'portable'"),
    ("nms", {"boxes": zeros(2**27, 4), "scores": zeros(2**27)}, ValueError, "there may be at most 67108864 boxes"),
    ("batched_nms", {"idxs": zeros(4, dtype=int)}, ValueError, r"idxs must have shape \(5,\), got \(4,\)"),
    ("batched_nms", {"idxs": zeros(0, dtype=int)}, ValueError, r"idxs must have shape \(5,\), got \(0,\)"),
    ("batched_nms", {"idxs": zeros(5, dtype=complex)}, TypeError, "idxs must hold floats or integers"),
    ("padded_nms", {"boxes": zeros(5, 4)}, ValueError, r"boxes must have shape \(B, n, 4\)"),
    ("padded_nms", {"max_output": None}, TypeError, "max_output must be an integer, got None"),
    ("padded_nms", {"max_output": 2**40}, ValueError, "max_output must be between 0 and"),
    ("padded_nms", {"counts": zeros(3, dtype=int)}, ValueError, r"counts must have shape \(2,\), got \(3,\)"),
    ("padded_nms", {"counts": zeros(0, dtype=int)}, ValueError, "counts must be None if there are none"),
    ("padded_nms", {"counts": zeros(2)}, TypeError, "counts must hold integers, got float32"),
    ("nms", {"iou_threshold": 10**400}, ValueError, "iou_threshold must fit in a float"),
    ("padded_nms", {"idxs": zeros(5, dtype=int)}, ValueError, r"idxs must have shape \(2, 5\), got \(5,\)"),
    ("soft_nms", {"method": "naive"}, ValueError, "method must be 'linear' or 'gaussian', got 'naive'"),
    ("soft_nms", {"sigma": 0}, ValueError, "sigma must be between .*, got 0"),
    ("soft_nms", {"boxes": zeros(10**6, 4), "scores": zeros(10**6)}, ValueError, ".* max_output may be at most 68719"),
]


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"), BAD, ids=[f"{case[0]}-{min(case[1])}" for case in BAD]
)
def test_bad_input_is_refused(name, changes, error, message):
    function = getattr(regionops, name)
    with pytest.raises(error, match=f"^{name}: {message}"):
        function(**GOOD[name] | changes)


def test_devices_must_not_be_mixed():
    boxes, elsewhere = torch.zeros(2, 5, 4), torch.zeros(2, 5, device="meta")
    with pytest.raises(ValueError, match="padded_nms: scores must be on the device of boxes, cpu, got meta"):
        regionops.padded_nms(boxes, elsewhere, 0.5, 3)
